"""The cache's folder. Nothing in it is ever changed in place, and no failure here costs more than time.

A model's files share a key, the part of their names before the first dot, and are evicted together.
"""

from __future__ import annotations

import contextlib
import os
import re
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import platformdirs

from ...system.progress import notify
from .entry import Draft, Entry

MOST_BYTES = 20 * 2**30
WEIGHTS, DIGEST = "weights", "digest"
# The folder may hold other programs' files too.
_OUR_NAMES = re.compile(r"([0-9a-f]{24})\.(weights|digest|lock|[0-9a-f]{24}\.(summary|part))")
_PATIENCE_SECONDS = 60  # for another process that prepares the same model, since it may be suspended


class Stored(NamedTuple):
    key: str
    paths: list[Path]
    num_bytes: int
    last_used: float

    @property
    def is_only_digest(self) -> bool:
        """It is no prepared model, but a few bytes that remember the digest of a model's files."""
        return {path.suffix for path in self.paths} - {".lock"} == {f".{DIGEST}"}


class Store:
    def __init__(self) -> None:
        given = os.environ.get("SIDELOOP_CACHE")
        self.folder = Path(os.path.expanduser(given or platformdirs.user_cache_dir("sideloop", False))).absolute()

    def open(self, name: str) -> Entry | None:
        try:
            return Entry(self.folder / name)
        except (OSError, ValueError):
            return None

    def touch(self, name: str) -> None:
        with contextlib.suppress(OSError):
            os.utime(self.folder / name)

    def _paths(self, pattern: str) -> list[Path]:
        try:
            return list(self.folder.glob(pattern))
        except OSError:
            return []

    def models(self) -> list[Stored]:
        """The least recently used first."""
        groups: dict[str, dict[Path, os.stat_result]] = {}
        for path in self._paths("*.*"):
            with contextlib.suppress(OSError):
                if match := _OUR_NAMES.fullmatch(path.name):
                    status = path.stat()
                    groups.setdefault(match[1], {})[path] = status
        found = [
            Stored(key, list(own), sum(s.st_size for s in own.values()), max(s.st_mtime for s in own.values()))
            for key, own in groups.items()
        ]
        return sorted(found, key=lambda stored: stored.last_used)

    def limit(self) -> int:
        """What the cache holds counts as free, or it would shrink by growing."""
        existing = next(filter(os.path.isdir, (self.folder, *self.folder.parents)), None)
        free = shutil.disk_usage(existing).free if existing else 0
        return min(MOST_BYTES, (free + sum(model.num_bytes for model in self.models())) // 4)

    def remove(self, paths: list[Path]) -> int:
        """The bytes that went. Windows keeps a file that is mapped."""
        freed = 0
        for path in paths:
            with contextlib.suppress(OSError):
                size = path.stat().st_size
                if os.name == "nt":  # which removes no read-only file
                    path.chmod(0o600)
                path.unlink()
                freed += size
        return freed

    def write(self, name: str, draft: Draft, check_cancelled: Callable[[], None]) -> None:
        """Raises OSError."""
        key = name.partition(".")[0]
        partial = self.folder / f"{key}.{secrets.token_hex(12)}.part"
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        self._make_room(key, name, draft.size)
        try:
            # Read-only, since writing over a mapped entry would kill each process that uses it.
            with open(partial, "xb", opener=lambda path, flags: os.open(path, flags, 0o400)) as file:
                draft.write(file, check_cancelled)
            partial.replace(self.folder / name)
        finally:
            self.remove([partial])

    def _make_room(self, key: str, name: str, size: int) -> None:
        self.remove([self.folder / name])
        for model in self.models():
            if leftovers := [path for path in model.paths if path.suffix == ".part"]:
                with self._lock(model.key) as is_free:  # so its writer has died
                    self.remove(leftovers * is_free)
        models, limit = self.models(), self.limit()
        if size + sum(model.num_bytes for model in models if model.key == key) > limit:
            raise OSError(f"it would not fit the cache's limit of {limit / 1e9:,.1f} GB")
        excess = size + sum(model.num_bytes for model in models) - limit
        for model in models:
            if excess > 0 and model.key != key:
                excess -= self.remove(model.paths)

    @contextlib.contextmanager
    def _lock(self, key: str) -> Iterator[bool]:
        """Whether nobody else holds it. A lock only saves work: no entry's soundness rests on one."""
        import filelock

        with contextlib.ExitStack() as stack:
            try:
                self.folder.mkdir(0o700, parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(self.folder / f"{key}.lock", timeout=0))
                is_free = True
            except (OSError, NotImplementedError) as error:  # a folder that takes no locks has no holder
                is_free = not isinstance(error, filelock.Timeout)
            yield is_free

    @contextlib.contextmanager
    def taking_turns(self, key: str, model: str, check_cancelled: Callable[[], None]) -> Iterator[None]:
        """So that processes that start together pack a model once, and share its pages."""
        started, has_said = time.monotonic(), False
        while True:
            with self._lock(key) as is_free:
                if is_free or time.monotonic() - started > _PATIENCE_SECONDS:
                    self.remove(self._paths(f"{key}.*.part") * is_free)
                    yield
                    return
            if not has_said and (has_said := time.monotonic() - started > 5):
                notify(f"waiting for another process to prepare {model!r}.")
            check_cancelled()
            time.sleep(0.05)
