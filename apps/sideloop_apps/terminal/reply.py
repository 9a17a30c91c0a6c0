"""A reply on the screen, as it is written."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import time
from collections.abc import Iterator

from rich.console import Console, Group
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

import sideloop

from .markdown import GrowingMarkdown
from .text import printable

_FRAME_SECONDS = 0.08


def open_console(*, stderr: bool = False) -> Console:
    """One that reads nothing into the strings that it prints."""
    return Console(markup=False, emoji=False, highlight=False, stderr=stderr)


def show_reply(console: Console, stream: sideloop.Stream, *, verbatim: bool) -> sideloop.RequestOutput:
    """Return at the reply's end. Ctrl-C brings that about, with a finish_reason of "abort"."""
    with _cancelling_on_interrupt(stream), _without_echo():
        show_prompt_progress(console, stream)
        (_show_verbatim if verbatim else _show_markdown)(console, _frames(stream))
    return stream.result()


def show_prompt_progress(console: Console, stream: sideloop.Stream) -> None:
    """Return at the first token, or at the end if there is none, and leave nothing on the screen."""
    spinner = Spinner("dots")
    with Live(spinner, console=console, auto_refresh=False, transient=True, redirect_stdout=False) as live:
        while not ((output := stream.snapshot()).token_ids or output.finished):
            if (progress := stream.prompt_progress) and progress.is_long:
                spinner.update(text=Text(str(progress), style="dim"))
            live.refresh()
            time.sleep(_FRAME_SECONDS)


def _frames(stream: sideloop.Stream) -> Iterator[tuple[str, str]]:
    """The new thinking and the new answer, at a steady pace, so that drawing leaves the cores to the model."""
    thought = answered = 0
    while True:
        output = stream.snapshot()
        thinking, answer = (output.reasoning or "")[thought:], output.text[answered:]
        thought, answered = thought + len(thinking), answered + len(answer)
        yield thinking, answer
        if output.finished:
            return
        time.sleep(_FRAME_SECONDS)


def _show_verbatim(console: Console, frames: Iterator[tuple[str, str]]) -> None:
    gap = ""
    for thinking, answer in frames:
        if thinking:
            console.out(printable(thinking), style="dim", end="")
            gap = "\n\n"
        if answer:
            console.file.write(gap + printable(answer))  # rich would expand the tabs
            console.file.flush()
            gap = ""
    console.line(2)


def _show_markdown(console: Console, frames: Iterator[tuple[str, str]]) -> None:
    thoughts, answers = GrowingMarkdown(console, "dim"), GrowingMarkdown(console)
    current: GrowingMarkdown | None = None
    with Live(Spinner("dots"), console=console, auto_refresh=False, transient=True) as live:

        def draw(finished: list[Text], preview: list[Text]) -> None:
            live.update(Group(*preview[-max(1, console.height - 2) :]), refresh=not finished)
            if finished:
                console.print(Group(*finished))  # this draws the preview too

        for thinking, answer in frames:
            if thinking:
                current = thoughts
                draw(thoughts.add(thinking), thoughts.preview())
            if answer:
                current = answers
                draw(thoughts.finish() + answers.add(answer), answers.preview())
            if current is None:
                live.refresh()
        live.update(Group(), refresh=True)
    console.print(Group(*thoughts.finish(), *answers.finish()))


@contextlib.contextmanager
def _cancelling_on_interrupt(stream: sideloop.Stream) -> Iterator[None]:
    """A KeyboardInterrupt could land in the middle of a frame, and lose rows or repeat them."""
    previous = signal.signal(signal.SIGINT, lambda *_: stream.cancel())
    try:
        with stream:
            yield
    finally:
        signal.signal(signal.SIGINT, previous)


@contextlib.contextmanager
def _without_echo() -> Iterator[None]:
    """An echoed key would move the cursor, from which each frame counts its way back."""
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":  # there, a console echoes only while it is read
            import termios

            with contextlib.suppress(OSError, termios.error):
                terminal = sys.stdout.fileno()
                if os.tcgetpgrp(terminal) == os.getpgrp():  # a background job would be stopped for trying
                    modes = termios.tcgetattr(terminal)
                    stack.callback(termios.tcsetattr, terminal, termios.TCSANOW, list(modes))
                    modes[3] = modes[3] & ~termios.ECHO | termios.NOFLSH  # or Ctrl-C discards half a frame
                    termios.tcsetattr(terminal, termios.TCSANOW, modes)
        yield
