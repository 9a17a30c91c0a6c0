"""A batch's finished rows, in a JSON Lines file that survives a kill. docs/batches.md describes the format."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import warnings
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sideloop_engine.errors import InvalidRequestError
from sideloop_engine.outputs import RequestOutput
from sideloop_engine.protocol.plain import as_json

_FORMAT, _VERSION = "sideloop-batch", 1
_HEADER = json.dumps({"format": _FORMAT, "version": _VERSION}).encode() + b"\n"
_WITHOUT_EFFECT = ("priority", "request_id", "timeout")


def _parse(line: bytes) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(record := json.loads(line), dict):
            return record
    return {}


def _plain(value: Any) -> Any:
    with contextlib.suppress(TypeError):
        return as_json(value)
    return list(value) if isinstance(value, range) else repr(value)


class SavedRows:
    """Opened on the caller's thread, after which one thread calls `next_key` and `find`, and another `save`."""

    def __init__(self, path: str | os.PathLike[str], model_fingerprint: str) -> None:
        self._path, self._model = Path(path).expanduser().absolute(), model_fingerprint
        self._offsets: dict[str, int] = {}
        self._occurrences: Counter[str] = Counter()
        self._warned = self._torn = False
        try:
            self._index()
            self._writer = self._path.open("ab", buffering=0)
        except OSError as error:
            raise InvalidRequestError(f"checkpoint={str(self._path)!r} cannot be used: {error.strerror}.") from error

    def _index(self) -> None:
        with self._path.open("a+b") as file:
            file.seek(0)
            line = file.readline(1024)
            if line != _HEADER and _HEADER.startswith(line):  # a new file, or one that was cut in its header
                file.write(_HEADER[len(line) :])
                return
            self._check_header(_parse(line))
            end = len(line)
            for line in file:
                record = _parse(line)
                if not record and not line.endswith(b"\n"):
                    file.truncate(end)  # a torn last line
                    return
                if isinstance(record.get("key"), str):
                    self._offsets[record["key"]] = end
                end += len(line)
            if not line.endswith(b"\n"):
                file.write(b"\n")

    def _check_header(self, header: Mapping[str, Any]) -> None:
        if header.get("format") != _FORMAT:
            raise InvalidRequestError(f"{self._path} exists, and is not a sideloop checkpoint. Choose another path.")
        if header.get("version") != _VERSION:
            raise InvalidRequestError(
                f"{self._path} has format version {header.get('version')!r}, and this release reads {_VERSION}. "
                "Upgrade sideloop, or choose another path."
            )

    def next_key(self, prompt: object, settings: Mapping[str, Any]) -> str:
        """Name a row. Stored files depend on this recipe, so it must not change within a format version.

        It uses the prompt as given, because some templates write today's date into the tokens.
        """
        effective = {name: value for name, value in settings.items() if name not in _WITHOUT_EFFECT}
        identity = json.dumps([self._model, prompt, effective], sort_keys=True, default=_plain)
        digest = hashlib.sha256(identity.encode()).hexdigest()[:32]
        self._occurrences[digest] += 1  # equal rows are separate samples
        return f"{digest}-{self._occurrences[digest]}"

    def find(self, key: str) -> RequestOutput | None:
        if key in self._offsets:
            # A row that has been damaged is simply done again.
            with contextlib.suppress(OSError, LookupError, TypeError, ValueError), self._path.open("rb") as file:
                file.seek(self._offsets[key])
                return RequestOutput.from_dict(_parse(file.readline())["output"])
        return None

    def save(self, key: str, position: int, output: RequestOutput) -> None:
        record = json.dumps({"key": key, "position": position, "output": output.to_dict()})
        rest = b"\n" * self._torn + record.encode() + b"\n"
        try:
            while rest:
                rest = rest[self._writer.write(rest) :]
            self._torn = False
        except OSError as error:
            self._torn = True  # the next row must start a line of its own
            if not self._warned:
                self._warned = True
                warnings.warn(f"Rows are not being saved to {self._path}: {error}. The batch goes on.", stacklevel=1)

    def close(self) -> None:
        with contextlib.suppress(OSError), self._writer:
            os.fsync(self._writer.fileno())
