"""Which cells show a view, so that it can let go of its work when the last of them runs again or is deleted.

Nothing is cancelled here, and no result is lost. The view lets go, and IPython's output history gets what the subject's
`_for_history_()` returns: something with the same results that keeps no work running, or None if there are no results.
So a stream stops only if nobody else holds it.

A subject whose deleted cell may come back at any time has `_outlast_deletion_(let_go)`, and says itself when to let go.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from .._bridge.call_site import running_cell_id
from .._bridge.history import replace_output
from .._bridge.threads import current_shell

UNDO_SECONDS = 30.0  # how long a deleted or cut cell has to come back
_placements: weakref.WeakSet[Placement] = weakref.WeakSet()


class Placement:
    """The cells of one view. A page's reports arrive on any thread, and all else happens on the one that runs cells.

    `announce` gets the ids of the cells whose code displayed the view, whenever those change.
    """

    def __init__(self, announce: Callable[[list[str]], None]) -> None:
        self._announce = announce
        self._lock = threading.Lock()
        self._displayed_by: set[str] = set()
        self._cells: set[str] = set()  # which show it now. A pasted cell may, without ever having run
        self._all_cells: set[str] = set()  # which ever did
        self._has_reporting_page = False
        self._num_deletions = 0
        self._dismiss: weakref.WeakMethod[Callable[[], None]] | None = None
        self._subject: weakref.ref[Any] | None = None

    def add_running_cell(self, dismiss: Callable[[], None], subject: object) -> None:
        """The method `dismiss` is called when no cell is left. Neither it nor the subject is kept alive."""
        self._dismiss = weakref.WeakMethod(dismiss)
        self._subject = None if subject is None else weakref.ref(subject)
        if cell_id := running_cell_id():
            with self._lock:
                for cells in (self._displayed_by, self._cells, self._all_cells):
                    cells.add(cell_id)
            self._announce(sorted(self._displayed_by))
            _placements.add(self)
            events = current_shell().events
            if _before_cell not in events.callbacks["pre_run_cell"]:
                events.register("pre_run_cell", _before_cell)

    def report(self, cell_ids: Iterable[str]) -> None:
        """A page says which cells show the view now."""
        with self._lock:
            self._has_reporting_page = True
            self._change_cells(set(cell_ids))

    def before_cell(self, cell_id: str | None, deleted: Iterable[str]) -> None:
        with self._lock:
            if not self._has_reporting_page:  # which knows better: `deleted` also lists cells that were put back
                self._change_cells(self._cells.difference(deleted))
            if cell_id not in self._all_cells:
                return
            for cells in (self._displayed_by, self._cells, self._all_cells):
                cells.discard(cell_id)
        self._announce(sorted(self._displayed_by))
        if not self._cells:
            self._let_go()

    def _change_cells(self, cells: set[str]) -> None:
        if self._cells and not cells:
            self._num_deletions += 1
            loop = current_shell().kernel.io_loop
            loop.add_callback(loop.call_later, UNDO_SECONDS, _end_undo_time, weakref.ref(self), self._num_deletions)
        self._cells = cells
        self._all_cells |= cells

    def end_undo_time(self, deletion: int, *, is_final: bool) -> None:
        if self._cells or deletion != self._num_deletions:
            return
        subject = self._subject and self._subject()
        outlast = None if is_final else getattr(subject, "_outlast_deletion_", None)
        del subject
        if outlast:
            outlast(partial(_end_undo_time, weakref.ref(self), deletion, is_final=True))
        else:
            self._let_go()

    def _let_go(self) -> None:
        if self._dismiss is None or (dismiss := self._dismiss()) is None:
            return
        if self._subject and (subject := self._subject()) is not None:
            replace_output(current_shell(), subject, subject._for_history_())
            del subject  # or the view would see a stream go on that is about to stop
        dismiss()


def _end_undo_time(reference: weakref.ref[Placement], deletion: int, *, is_final: bool = False) -> None:
    if (placement := reference()) is not None:
        placement.end_undo_time(deletion, is_final=is_final)


def _before_cell(info: Any) -> None:
    if not info.store_history:  # a cell within a cell, as `%%capture` runs one
        return
    cell_id = running_cell_id()
    deleted = (current_shell().parent_header.get("metadata") or {}).get("deletedCells", ())
    for placement in list(_placements):
        placement.before_cell(cell_id, deleted)
