"""The stream that users get, and how it and its result show in a notebook."""

from __future__ import annotations

from typing import Any

from sideloop_engine.outputs import RequestOutput

from .._bridge.stream import MailboxStream, mailbox_of
from .._views.showing import in_kernel, widget
from .._views.stream_scene import StreamScene
from .branches import find_branch


class Stream(MailboxStream):
    """A running request. Iterating gives the first completion's new text, and awaiting gives the result.

    Any thread and any loop may use it. Dropping it cancels the request.
    """

    def show(self) -> None:
        """Show the reply live from the cell's own thread, and return at its end. Outside Jupyter, print it."""
        StreamScene({"": self}, find_branch).show()
        self.result()

    def _ipython_display_(self) -> None:
        StreamScene({"": self}, find_branch).display(self)

    def _for_history_(self) -> Stream:
        mailbox = mailbox_of(self)
        return self if mailbox.ending.is_set() else _PassiveStream(mailbox)

    def _display_(self) -> Any:
        return widget(StreamScene({"": self}, find_branch))


class _PassiveStream(Stream):
    """Another reader of a request, whose being held or dropped has no effect on it."""

    def __del__(self) -> None:
        pass


def _display_tokens(output: RequestOutput) -> None:
    if not (in_kernel() and output.logprobs):
        raise NotImplementedError  # so IPython asks for `_repr_html_`
    StreamScene({"": output}, find_branch).display(None)


RequestOutput._ipython_display_ = _display_tokens  # type: ignore[attr-defined]  # the engine knows no notebook
