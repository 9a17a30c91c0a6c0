"""A real Jupyter kernel to type into."""

import contextlib
import textwrap

from jupyter_client.manager import start_new_kernel

from support import DEADLINE


class Kernel:
    def __init__(self, manager, client):
        self.manager, self.client = manager, client
        self.messages = []

    def start(self, code):
        return self.client.execute(textwrap.dedent(code), stop_on_error=False)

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

    def run(self, code):
        cell = self.start(code)
        assert self.finish(cell) is None, self.of(cell, "error")
        return self.printed(cell).strip()


@contextlib.contextmanager
def running_kernel():
    manager, client = start_new_kernel()
    try:
        yield Kernel(manager, client)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
