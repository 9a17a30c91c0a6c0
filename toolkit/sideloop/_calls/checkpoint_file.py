"""A JSON Lines file of rows that survives a kill. docs/batches.md describes the format.

One process has it at a time, and that process's batches share it. The lock is the system's own, on the file itself: it
holds under every name of the file, leaves nothing beside it, and ends with the process.
"""

from __future__ import annotations

import contextlib
import json
import os
import threading
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from io import FileIO
from pathlib import Path
from typing import Any

from sideloop_engine.errors import InvalidRequestError
from sideloop_engine.outputs import RequestOutput
from sideloop_engine.system.latch import Listeners

_FORMAT, _VERSION = "sideloop-batch", 2
_HEADER = json.dumps({"format": _FORMAT, "version": _VERSION}).encode() + b"\n"

_open_files: dict[tuple[int, int], CheckpointFile] = {}  # by device and inode
_opening = threading.RLock()


def _parse(line: bytes) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(record := json.loads(line), dict):
            return record
    return {}


def _checksum(record: Mapping[str, Any]) -> int:
    """Of its content and not its line, which an editor may have spaced in another way."""
    return zlib.crc32(json.dumps(record).encode())


def _is_sound(record: dict[str, Any]) -> bool:
    """It takes the checksum out. Only the rows of version 1 have none, and they have no limits either."""
    return record.pop("crc32") == _checksum(record) if "crc32" in record else "limits" not in record


def outputs_of(records: Iterable[dict[str, Any]]) -> Iterator[tuple[RequestOutput, dict[str, Any]]]:
    """Each row's output, with its record. A row that has been damaged is left out, and so is done again."""
    for record in records:
        try:
            output = RequestOutput.from_dict(record["output"])
        except (LookupError, TypeError, ValueError):
            continue
        yield output, record


class CheckpointFile:
    """Any thread may call any method."""

    @classmethod
    def open(cls, path: Path, user: object) -> CheckpointFile:
        """It stays open until each user has called `leave`. A new one is private, since it will hold prompts."""
        try:
            with _opening, contextlib.ExitStack() as unless_kept:
                file = unless_kept.enter_context(FileIO(path, "a+", opener=partial(os.open, mode=0o600)))
                status = os.fstat(file.fileno())
                if (identity := (status.st_dev, status.st_ino)) not in _open_files:
                    _open_files[identity] = cls(path, file, identity)
                    unless_kept.pop_all()
                _open_files[identity].users.add(user)
                return _open_files[identity]
        except OSError as error:
            raise InvalidRequestError(f"checkpoint={str(path)!r} cannot be used: {error.strerror}.") from error

    def __init__(self, path: Path, file: FileIO, identity: tuple[int, int]) -> None:
        self.path, self.file, self._identity = path, file, identity
        self.users: set[object] = set()
        self._claims: dict[str, object] = {}  # the user that is doing each unfinished row
        self.claim_ended = Listeners()
        self._spans: dict[str, list[tuple[int, int]]] = {}  # the offset and length of each of a key's records
        self.has_version_1_rows = False
        self._mutex = threading.Lock()  # for the claims and the file's position
        self._warned = self._torn = False
        self._lock()
        self._index()

    def _lock(self) -> None:
        import filelock

        try:
            is_ours = filelock.lock_descriptor(self.file.fileno(), blocking=False)
        except OSError as error:  # some network file systems take no locks
            warnings.warn(f"{self.path} cannot be locked: {error}. Use it from one process at a time.", stacklevel=1)
            return
        if not is_ours:
            raise InvalidRequestError(
                f"checkpoint={str(self.path)!r} is in use by a batch in another process. "
                "Wait for that batch or stop it, and run this one again to do what is left. Or choose another path."
            )

    def _index(self) -> None:
        self.file.seek(0)
        with open(self.file.fileno(), "rb", closefd=False) as lines:
            line = lines.readline(1024)
            if line != _HEADER and _HEADER.startswith(line):  # a new file, or one that was cut in its header
                self._write(_HEADER[len(line) :])
                return
            self._accept_header(line)
            end = len(line)
            for line in lines:
                record = _parse(line)
                if not record and not line.endswith(b"\n"):
                    self.file.truncate(end)  # a torn last line
                    return
                if isinstance(record.get("key"), str):
                    self._spans.setdefault(record["key"], []).append((end, len(line)))
                    self.has_version_1_rows |= "output" in record and "limits" not in record
                end += len(line)
            if not line.endswith(b"\n"):
                self._write(b"\n")

    def _accept_header(self, line: bytes) -> None:
        """Raise unless it is ours. Version 1 becomes version 2 by one digit, so a kill cannot leave it half changed."""
        header = _parse(line)
        if header.get("format") != _FORMAT:
            raise InvalidRequestError(f"{self.path} exists, and is not a sideloop checkpoint. Choose another path.")
        if header.get("version") == 1:
            with self.path.open("r+b") as in_place:  # our own descriptor can only append
                in_place.seek(line.index(b"1", line.index(b"version")))
                in_place.write(b"2")
        elif header.get("version") != _VERSION:
            raise InvalidRequestError(
                f"{self.path} has format version {header.get('version')!r}, and this release reads up to {_VERSION}. "
                "Upgrade sideloop, or choose another path."
            )

    def _write(self, rest: bytes) -> None:
        while rest:
            rest = rest[self.file.write(rest) :]

    def claim(self, key: str, user: object) -> bool:
        """False while another user has the row. The claims of one that has left do not count."""
        with self._mutex:
            if self._claims.get(key) not in self.users:
                self._claims[key] = user
            return self._claims[key] is user

    def release(self, key: str, user: object) -> None:
        with self._mutex:
            if self._claims.get(key) is user:
                del self._claims[key]
        self.claim_ended.notify()

    def read(self, key: str) -> list[dict[str, Any]]:
        """The key's records that are sound, the oldest first. A row has several if it was done under other limits."""
        lines = []
        with self._mutex, contextlib.suppress(OSError, ValueError):  # a cancel may have closed the file
            for offset, length in self._spans.get(key, ()):
                self.file.seek(offset)
                lines.append(self.file.read(length))
        return [record for record in map(_parse, lines) if record.get("key") == key and _is_sound(record)]

    def append(self, record: Mapping[str, Any]) -> None:
        line = json.dumps({**record, "crc32": _checksum(record)}).encode() + b"\n"
        try:
            with self._mutex:
                start, self._torn = b"\n" * self._torn, True  # after a failure, a row must start a line of its own
                self._write(start + line)
                self._torn = False
                self._spans.setdefault(record["key"], []).append((self.file.tell() - len(line), len(line)))
        except OSError as error:
            if not self._warned:
                self._warned = True
                warnings.warn(f"Rows are not being saved to {self.path}: {error}. The batch goes on.", stacklevel=1)

    def leave(self, user: object) -> None:
        import filelock

        with contextlib.suppress(OSError, ValueError):
            os.fsync(self.file.fileno())
        with _opening:
            self.users.discard(user)
            if not self.users and not self.file.closed:
                del _open_files[self._identity]
                with self._mutex, contextlib.suppress(OSError), self.file:
                    filelock.unlock_descriptor(self.file.fileno())  # a child that is just starting may hold a copy
        self.claim_ended.notify()


def _close_inherited() -> None:
    """A child's copy of the file would keep it locked after the parent is killed."""
    global _opening
    _opening = threading.RLock()
    while _open_files:
        _open_files.popitem()[1].file.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)
