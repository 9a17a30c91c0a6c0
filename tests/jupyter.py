"""A real kernel to type into, as JupyterLab has it or as Colab does.

The "colab" host runs on the releases in colab-requirements.txt, from the folder that SIDELOOP_COLAB_PACKAGES names,
and gets Colab's form of metadata. Its kernel class is Colab's own if `google.colab` can be imported, for instance with
a checkout of googlecolab/colabtools on PYTHONPATH. Otherwise it is ipykernel's, from which that one derives.
"""

import contextlib
import importlib.util
import os
import sys
import textwrap
from pathlib import Path

import pytest
from jupyter_client.manager import start_new_kernel

from support import DEADLINE

HOSTS = ("jupyter", "colab")
COLAB_PACKAGES = Path(os.environ.get("SIDELOOP_COLAB_PACKAGES") or Path(sys.prefix, "colab"))
HAS_COLABS_KERNEL = bool(importlib.util.find_spec("google") and importlib.util.find_spec("google.colab"))


class Kernel:
    def __init__(self, manager, client, host):
        self.manager, self.client, self.host = manager, client, host
        self.messages = []

    def start(self, code, cell_id=None):
        """Without `cell_id`, it is sent as by a front end that does not name its cells."""
        metadata = {}
        if cell_id is not None:
            metadata = {"colab": {"cell_id": cell_id}} if self.host == "colab" else {"cellId": cell_id}
        content = {"code": textwrap.dedent(code), "silent": False, "stop_on_error": False}
        return self.send("execute_request", content, metadata)

    def send(self, kind, content, metadata=None):
        request = self.client.session.msg(kind, content, metadata=metadata)
        self.client.shell_channel.send(request)
        return request["header"]["msg_id"]

    def read_until(self, condition):
        while not any(map(condition, self.messages)):
            self.messages.append(self.client.get_iopub_msg(timeout=DEADLINE))

    def of(self, cell, kind):
        return [
            m["content"] for m in self.messages if m["parent_header"].get("msg_id") == cell and m["msg_type"] == kind
        ]

    def printed(self, cell):
        return "".join(content["text"] for content in self.of(cell, "stream"))

    def wait_for_text(self, cell, text):
        self.read_until(lambda _: text in self.printed(cell))

    def finish(self, cell):
        """Wait for a cell to end, and return the name of its error, if any."""
        self.read_until(lambda _: {"execution_state": "idle"} in self.of(cell, "status"))
        return next((error["ename"] for error in self.of(cell, "error")), None)

    def run(self, code, cell_id=None):
        cell = self.start(code, cell_id)
        assert self.finish(cell) is None, self.of(cell, "error")
        return self.printed(cell).strip()


def _as_in_colab():
    """Keywords of `start_new_kernel`."""
    if sys.version_info >= (3, 14):
        pytest.skip("Colab's IPython is older than this Python")
    assert (COLAB_PACKAGES / "ipykernel").exists(), f"{COLAB_PACKAGES} lacks Colab's packages: run `make test`"
    path = os.pathsep.join(filter(None, [str(COLAB_PACKAGES), os.environ.get("PYTHONPATH")]))
    own_class = ["--IPKernelApp.kernel_class=google.colab._kernel.Kernel", "--ext=google.colab"]
    return {
        "env": os.environ | {"PYTHONPATH": path, "COLAB_RELEASE_TAG": "test"},
        "extra_arguments": own_class if HAS_COLABS_KERNEL else [],
    }


@contextlib.contextmanager
def running_kernel(host="jupyter"):
    manager, client = start_new_kernel(**(_as_in_colab() if host == "colab" else {}))
    try:
        yield Kernel(manager, client, host)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
