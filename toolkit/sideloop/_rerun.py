"""Running a notebook's load cell again gives the handle that it gave before.

IPython keeps every displayed value and many tracebacks alive, so each run would otherwise add a whole model.
"""

from __future__ import annotations

import os
import weakref
from collections import Counter
from collections.abc import Hashable
from pathlib import Path
from typing import Any

from sideloop_engine.protocol.options import LoadOptions

from ._bridge.threads import current_shell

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
    shell = current_shell()
    if shell is None or not all(isinstance(part, str | os.PathLike | None) for part in (model, options.tokenizer)):
        return None
    run = shell.execution_count
    if run not in _calls:
        _calls.clear()
    call = (shell.history_manager.input_hist_raw[-1], _stamps(model), _stamps(options.tokenizer), options)
    counts = _calls.setdefault(run, Counter())
    counts[call] += 1
    return call, counts[call]


def forget(handle: object) -> None:
    """The handle no longer holds what its cell would load."""
    for identity in [identity for identity, known in handles.items() if known is handle]:
        handles.pop(identity, None)
