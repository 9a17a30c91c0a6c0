"""Showing streams in a cell as they grow.

The text is an ordinary display that is updated in place, so it is saved with the notebook and needs no widgets.
Only the Stop button is a widget, and it goes when the streams end.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ipywidgets
from IPython import display as ipython_display

from .._bridge.stream import MailboxStream, mailbox_of
from .._bridge.threads import current_shell, start_for_caller
from .._bridge.waiting import wait
from . import markup

_logger = logging.getLogger("sideloop")
_UPDATE_SECONDS = 0.1
_UPDATES_PER_SECOND = 100  # for all views together; Jupyter drops messages above 1,000 a second
_followed: set[object] = set()
_display: Any = ipython_display.display

Draw = Callable[[], object]


def stream_html(stream: MailboxStream) -> str:
    output, error = mailbox_of(stream).output(), mailbox_of(stream).error()
    failure = markup.plain_html(f"{type(error).__name__}: {error}") if error else ""
    if output.finished and not error:
        return markup.output_html(output)
    return markup.reply_html(output.text, output.reasoning) + (failure or markup.faint(output.summary()))


def follow(streams: Sequence[MailboxStream], draw: Draw) -> None:
    """Call `draw` now and then while the streams grow, and once when all have ended. An interrupt cancels them."""
    mailboxes, token, drawn = [mailbox_of(stream) for stream in streams], object(), None

    def all_ended() -> bool:
        return all(mailbox.ending.is_set() for mailbox in mailboxes)

    def try_to_draw() -> None:
        try:
            draw()
        except Exception:  # generation goes on
            _logger.debug("A view could not be updated.", exc_info=True)

    _followed.add(token)
    try:
        sources = [mailbox.ending.listeners for mailbox in mailboxes]
        while not wait(all_ended, sources, max(_UPDATE_SECONDS, len(_followed) / _UPDATES_PER_SECOND)):
            if drawn != (drawn := [mailbox.view()[0][0].num_tokens for mailbox in mailboxes]):
                try_to_draw()
    finally:
        _followed.discard(token)
        for stream in streams:
            stream.cancel()
        try_to_draw()


def in_background(job: Callable[[], None]) -> None:
    start_for_caller("view", job)


def _bundle(columns: Mapping[str, MailboxStream]) -> dict[str, str]:
    if list(columns) == [""]:
        return {"text/html": stream_html(columns[""]), "text/plain": columns[""].text}
    cells = "".join(
        f'<div style="flex:1 1 14em;min-width:0"><b>{markup.plain_html(label)}</b>{stream_html(stream)}</div>'
        for label, stream in columns.items()
    )
    return {
        "text/html": f'<div style="display:flex;flex-wrap:wrap;gap:2em">{cells}</div>',
        "text/plain": "\n\n".join(f"{label}:\n{stream.text}" for label, stream in columns.items()),
    }


def show(columns: Mapping[str, MailboxStream], *, block: bool) -> None:
    """Display streams side by side, under their labels. Without a kernel, print them."""
    streams = list(columns.values())
    if not hasattr(current_shell(), "kernel"):
        _print(columns)
        return
    if all(mailbox_of(stream).ending.is_set() for stream in streams):
        _display(_bundle(columns), raw=True)
        return
    if block:  # no button, since clicks are held back while a cell runs
        text = _display(_bundle(columns), raw=True, display_id=True)
        follow(streams, lambda: text.update(_bundle(columns), raw=True))
        return

    # Above the text, where it stays still.
    button = ipywidgets.Button(description="Stop", icon="stop", layout={"width": "6.5em"})
    for stream in streams:
        button.on_click(lambda _, stream=stream: stream.cancel())
    controls = _display(button, display_id=True)
    text = _display(_bundle(columns), raw=True, display_id=True)

    def run() -> None:
        follow(streams, lambda: text.update(_bundle(columns), raw=True))
        with contextlib.suppress(Exception):
            controls.update({"text/plain": ""}, raw=True)
            for widget in (button.layout, button.style, button):
                widget.close()

    in_background(run)


def _print(columns: Mapping[str, MailboxStream]) -> None:
    for label, stream in columns.items():
        if label:
            print(f"{label}:")
        printed = 0
        for text in stream.texts():
            print(text[printed:], end="", flush=True)
            printed = len(text)
        print()
