"""Closing a cell's views when it runs again or is deleted.

Nothing is cancelled here, and no result is lost. The view lets go, and IPython's output history gets what the subject's
`_for_history_()` returns: something with the same results that keeps no work running, or None if there are no results.
So a stream stops only if nobody else holds it.
"""

from __future__ import annotations

import weakref
from typing import Any

from .._bridge.call_site import running_cell_id
from .._bridge.history import replace_output
from .._bridge.threads import current_shell

_views: dict[str, list[tuple[weakref.ref[Any], weakref.ref[Any] | None]]] = {}  # with their subjects, by cell id


def _request_metadata() -> dict[str, Any]:
    return current_shell().parent_header.get("metadata") or {}


def on_rerun(view: Any, subject: object) -> None:
    if cell_id := running_cell_id():
        _views.setdefault(cell_id, []).append((weakref.ref(view), None if subject is None else weakref.ref(subject)))
        events = current_shell().events
        if _before_cell not in events.callbacks["pre_run_cell"]:
            events.register("pre_run_cell", _before_cell)


def _before_cell(info: Any) -> None:
    if not info.store_history:  # a cell within a cell, as `%%capture` runs one
        return
    metadata = _request_metadata()
    for cell_id in [running_cell_id() or "", *metadata.get("deletedCells", ())]:
        for view_reference, subject_reference in _views.pop(cell_id, ()):
            if (view := view_reference()) is not None:
                if subject_reference and (subject := subject_reference()) is not None:
                    replace_output(current_shell(), subject, subject._for_history_())
                view.dismiss()
