"""One batch's use of a checkpoint: naming its rows, finding those that are done, and claiming the others."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sideloop_engine.outputs import RequestOutput
from sideloop_engine.protocol.plain import as_json
from sideloop_engine.system.latch import Latch

from .._bridge.waiting import wait
from .checkpoint_file import CheckpointFile

_WITHOUT_EFFECT = ("cache_salt", "priority", "request_id", "timeout")


def _plain(value: Any) -> Any:
    with contextlib.suppress(TypeError):
        return as_json(value)
    return list(value) if isinstance(value, range) else repr(value)


class SavedRows:
    """Opened on the caller's thread, after which one thread names, claims and finds rows, and another saves them."""

    def __init__(self, path: str | os.PathLike[str], model_fingerprint: str) -> None:
        self._model = model_fingerprint
        self._occurrences: Counter[str] = Counter()
        self.path = Path(os.path.realpath(os.path.expanduser(path)))
        self._file = CheckpointFile.open(self.path, self)

    def next_key(self, prompt: object, settings: Mapping[str, Any]) -> str:
        """Name a row. Stored files depend on this recipe, so it must not change within a format version.

        It uses the prompt as given, because some templates write today's date into the tokens.
        """
        effective = {name: value for name, value in settings.items() if name not in _WITHOUT_EFFECT}
        identity = json.dumps([self._model, prompt, effective], sort_keys=True, default=_plain)
        digest = hashlib.sha256(identity.encode()).hexdigest()[:32]
        self._occurrences[digest] += 1  # equal rows are separate samples
        return f"{digest}-{self._occurrences[digest]}"

    def claim(self, key: str, cancelled: Latch[bool]) -> bool:
        """Wait until no other batch is doing this row, and keep others off it until `release`. False on a cancel."""
        wait(lambda: cancelled.is_set() or self._file.claim(key, self), [cancelled.listeners, self._file.claim_ended])
        return not cancelled.is_set()

    def release(self, key: str) -> None:
        self._file.release(key, self)

    def find(self, key: str) -> RequestOutput | None:
        # A row that has been damaged is simply done again.
        with contextlib.suppress(OSError, LookupError, TypeError, ValueError):
            return RequestOutput.from_dict(self._file.read(key)["output"])
        return None

    def save(self, key: str, position: int, output: RequestOutput) -> None:
        self._file.append({"key": key, "position": position, "output": output.to_dict()})

    def close(self) -> None:
        self._file.leave(self)
