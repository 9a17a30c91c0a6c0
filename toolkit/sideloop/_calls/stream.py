"""The stream that users get."""

from __future__ import annotations

from .._bridge.stream import MailboxStream


class Stream(MailboxStream):
    """A running request. Iterating gives the first completion's new text, and awaiting gives the result.

    Any thread and any loop may use it. Dropping it cancels the request.
    """

    def show(self) -> None:
        """Show the reply live from the cell's own thread, and return at its end. Outside Jupyter, print it."""
        from .._views.live import show

        show({"": self}, block=True)
        self.result()

    def _ipython_display_(self) -> None:
        from .._views.live import show

        show({"": self}, block=False)
