"""Running a notebook's load cell again, edited or not, gives the handle that it gave before."""

from __future__ import annotations

import os
import weakref
from collections import Counter
from collections.abc import Hashable
from pathlib import Path
from typing import Any

from sideloop_engine.protocol.options import LoadOptions

from ._bridge.call_site import current_call_site

handles: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
_calls: dict[int, Counter[Hashable]] = {}  # in the current run of a cell


def _stamps(source: object) -> Hashable:
    """Changes when a file or a folder's files do, so that a model saved again is loaded again."""
    try:
        folder = Path(os.path.expanduser(str(source))).resolve()
        paths = [folder] if folder.is_file() else folder.iterdir()
        return folder, frozenset((path.name, path.stat().st_mtime_ns) for path in paths)
    except (OSError, ValueError):
        return source


def call_identity(model: object, options: LoadOptions) -> Hashable | None:
    """What stays the same when a cell runs again, and differs for any other call. None outside IPython."""
    site = current_call_site()
    if site is None or not all(isinstance(part, str | os.PathLike | None) for part in (model, options.tokenizer)):
        return None
    if site.run not in _calls:
        _calls.clear()
    # An assignment is about to drop what its variable held, so even without a cell's id it is the same call.
    place = (site.cell_id, site.variable) if site.variable else site.place
    call = (place, _stamps(model), _stamps(options.tokenizer), _stamps(options.draft_model), options)
    counts = _calls.setdefault(site.run, Counter())
    counts[call] += 1
    return call, counts[call]


def forget(handle: object) -> None:
    """The handle no longer holds what its cell would load."""
    for identity in [identity for identity, known in handles.items() if known is handle]:
        handles.pop(identity, None)
