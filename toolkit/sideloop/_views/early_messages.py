"""Getting a view's messages while a cell runs.

A kernel queues widget messages behind the running cell. ipykernel 7 reads them on a thread of its own first, to sort
them by subshell, and there we take ours out. That needs nothing of the front end. A subshell would need JupyterLab's
help, could not serve a page that has just been reloaded, and runs the `post_execute` hooks, which would show and close
the figure that the running cell is still drawing. Other kernels keep their usual order.
"""

from __future__ import annotations

import contextvars
import functools
import logging
import operator
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from .._bridge.threads import Thread, current_shell

_logger = logging.getLogger("sideloop")
_RESTORING = "jupyter.widget.control"  # over which a page that has just loaded asks for every widget's state
_KERNEL_MEMBERS = ("shell_channel_thread.io_loop", "shell_channel_thread_main", "shell_stream.on_recv")
_listeners: dict[str, Callable[[Any], None]] = {}  # by comm id


def listen(comm_id: str, listener: Callable[[Any], None]) -> None:
    """Where the kernel allows, a widget's custom messages go to `listener`, and no longer to the widget."""
    kernel = getattr(current_shell(), "kernel", None)
    if _has_reading_thread(kernel):
        _listeners[comm_id] = listener
        _sorter(kernel)


def _has_reading_thread(kernel: Any) -> bool:
    """With all that `_Sorter` needs of it, none of which is public."""
    try:
        return all(operator.attrgetter(*_KERNEL_MEMBERS)(kernel))
    except AttributeError:
        return False


def forget(comm_id: str) -> None:
    _listeners.pop(comm_id, None)


class _Sorter:
    """`_sort` runs on the kernel's reading thread, which must not wait. So the jobs have a thread of their own."""

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self._restoring: set[str] = set()
        self._jobs: SimpleQueue[Callable[[], object]] = SimpleQueue()
        Thread("view-messages", self._work)
        loop = kernel.shell_channel_thread.io_loop
        contextvars.Context().run(loop.add_callback, kernel.shell_stream.on_recv, self._sort, copy=False)

    def _sort(self, frames: list[Any]) -> Any:
        try:
            job = self._job_for(frames)
        except Exception:  # the kernel reports a bad message in its own way
            job = None
        if job is None:
            return self._kernel.shell_channel_thread_main(frames)
        return self._jobs.put(job)

    def _job_for(self, frames: list[Any]) -> Callable[[], object] | None:
        session, comms = self._kernel.session, self._kernel.comm_manager
        _, parts = session.feed_identities(frames, copy=False)
        kind = session.unpack(parts[1].bytes)["msg_type"]
        if kind not in ("comm_open", "comm_msg", "comm_close"):
            return None
        content = session.unpack(parts[4].bytes)
        comm_id = content["comm_id"]
        listener = _listeners.get(comm_id) if content["data"].get("method") == "custom" else None
        if not (listener or comm_id in self._restoring or content.get("target_name") == _RESTORING):
            return None
        message = session.deserialize(parts, copy=False)  # which checks the signature, and refuses a replay
        if listener:
            return functools.partial(listener, content["data"]["content"])
        if kind == "comm_msg":
            return lambda: _deliver(comms.get_comm(comm_id), message)
        self._restoring ^= {comm_id}
        return functools.partial(getattr(comms, kind), None, None, message)

    def _work(self) -> None:
        while True:
            try:
                self._jobs.get()()
            except Exception:
                _logger.exception("A message to a view was lost.")


def _deliver(comm: Any, message: Any) -> None:
    """`handle_msg` is the last resort, since it also runs the hooks."""
    getattr(comm, "_msg_callback", comm.handle_msg)(message)


_sorter = functools.cache(_Sorter)
