"""A batch's progress, first results and failures."""

from __future__ import annotations

import contextlib
import heapq
import itertools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from html import escape
from typing import Any, NamedTuple

from sideloop_engine.outputs import Classification
from sideloop_engine.system.latch import Listeners
from sideloop_engine.text.messages import text_of

from .._bridge.threads import current_shell
from . import markup
from .scene import UNFINISHED, Scene, stop_button
from .showing import display, in_kernel

_ROWS_SHOWN = 5
_ROWS_TO_JUDGE = 10  # the first rows end late, since many start together
_PROMPTS_KEPT = 200  # rows end out of order, so the first results need not be those of the first prompts


class BatchDisplay:
    """What a batch keeps only to be shown. Its feeding thread notes prompts, and its collecting thread results."""

    def __init__(self) -> None:
        self.prompts: dict[int, str] = {}
        self.num_computed = 0  # not found in a checkpoint, which would make the rest look quicker than it is
        self.seconds = 0.0  # until the latest of those
        self._started_at = time.monotonic()
        self._view: Any = None
        self._cell_run = 0

    def note_prompt(self, position: int, prompt: object) -> None:
        if position < _PROMPTS_KEPT:
            last = prompt[-1] if isinstance(prompt, list) and prompt else None
            with contextlib.suppress(Exception):  # the row itself reports a malformed message
                text = text_of(last["content"]) if isinstance(last, Mapping) else prompt
                self.prompts[position] = markup.shortened(text) if isinstance(text, str) else ""

    def note_computed(self) -> None:
        self.seconds = time.monotonic() - self._started_at
        self.num_computed += 1

    def show_progress(self, scene: BatchScene) -> None:
        if in_kernel():
            with contextlib.suppress(Exception):  # the caller must get the batch, which is running by now
                self._view, self._cell_run = display(scene), current_shell().execution_count

    def show_all(self, scene: BatchScene) -> None:
        """In place of the progress, if that is in the same cell."""
        view, self._view = self._view, None
        if view is not None and view.comm is not None and self._cell_run == current_shell().execution_count:
            view.change_scene(scene)
        else:
            display(scene)


class BatchProgress(NamedTuple):
    """The collections are the batch's own, and only grow."""

    is_done: bool
    is_cancelled: bool
    total: int | None
    completed: Sequence[tuple[int, Any]]
    errors: dict[int, Exception]
    failure: Exception | None  # of the input, or of the handle
    notes: BatchDisplay

    def summary(self) -> str:
        count, failed, seconds = len(self.completed), len(self.errors), self.notes.seconds
        parts = [f"{count:,} row{'s' * (count != 1)}" if self.total is None else f"{count:,} of {self.total:,} rows"]
        parts += [f"{failed:,} failed"] * bool(failed)
        if self.failure or (self.is_cancelled and count != self.total):
            parts.append("stopped")
        elif self.is_done:
            parts.append(f"done in {_duration(seconds)}" if seconds else "done")
        elif seconds and self.notes.num_computed >= min(_ROWS_TO_JUDGE, (self.total or math.inf) / 2):
            pace = self.notes.num_computed / seconds
            parts.append(f"{pace:,.1f} rows/s" if pace >= 1 else f"{1 / pace:,.1f} s a row")
            if self.total is not None:
                parts.append(f"about {_duration((self.total - count) / pace)} left")
        return " · ".join(parts)


def _duration(seconds: float) -> str:
    minutes, seconds = divmod(max(1, round(seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {seconds} s" if minutes else f"{seconds} s"


def _bar(progress: BatchProgress) -> str:
    """Plain boxes, since a notebook that is not trusted drops `<progress>`."""
    if not progress.total:
        return ""
    count, failed = len(progress.completed), len(progress.errors)
    parts = "".join(
        f'<div style="width:{100 * max(0, rows) / progress.total:.1f}%;background:{colour}"></div>'
        for rows, colour in ((count - failed, "#3c8cff"), (failed, "#ff7800"))
    )
    style = "display:flex;flex:0 1 16em;height:8px;border-radius:4px;overflow:hidden;background:rgba(128,128,128,.25)"
    return f'<div style="{style}">{parts}</div>'


def _result(outcome: Any) -> str:
    if isinstance(outcome, Classification):
        return f"{outcome.label} ({outcome.probs[outcome.label]:.0%})"
    return str(outcome.text or ", ".join(f"{call.name}({call.arguments})" for call in outcome.tool_calls))


def _error(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


class BatchScene(Scene):
    def __init__(
        self, progress: Callable[[], BatchProgress], cancel: Callable[[], None], ended: Listeners, *, shows_rows: bool
    ) -> None:
        self._progress, self._cancel, self._ended, self._shows_rows = progress, cancel, ended, shows_rows

    def html(self, *, live: bool) -> str:
        progress = self._progress()
        button = stop_button() if live and not progress.is_done else ""
        line = f"{button}{_bar(progress)}<span>{escape(progress.summary())}</span>"
        html = f'<div style="display:flex;flex-wrap:wrap;align-items:center;gap:.3em 1em;min-height:30px">{line}</div>'
        errors = progress.errors.copy()
        if self._shows_rows:
            good = (row for row in progress.completed if row[0] not in errors)
            first = heapq.nsmallest(_ROWS_SHOWN, itertools.islice(good, _PROMPTS_KEPT), key=lambda row: row[0])
            rows = [(str(row), progress.notes.prompts.get(row, ""), _result(outcome)) for row, outcome in first]
            html += markup.table_html(("Row", "Prompt", "Result"), [markup.cells(row) for row in rows], 1)
        failed = [markup.cells((str(row), _error(errors[row]))) for row in heapq.nsmallest(_ROWS_SHOWN, errors)]
        html += markup.table_html(("Row", "Failure"), failed, 1)
        if len(errors) > _ROWS_SHOWN:
            html += markup.faint(f"The other {len(errors) - _ROWS_SHOWN:,} are in .errors.")
        if not live and not progress.is_done:
            html += UNFINISHED
        return html + (markup.error_html(progress.failure) if progress.failure else "")

    def text(self) -> str:
        return f"Batch: {self._progress().summary()}"

    def version(self) -> object:
        progress = self._progress()
        return len(progress.completed), progress.is_cancelled, self._shows_rows

    def is_over(self) -> bool:
        return self._progress().is_done

    def sources(self) -> list[Listeners]:
        return [self._ended]

    def act(self, message: Any) -> None:
        self._cancel()
