"""A kernel's machine code on disk. Numba writes and reads the files, and our checksum says if they may run."""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numba
import xxhash


class Code(NamedTuple):
    address: int
    owner: object
    was_on_disk: bool


def short_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:10]


@functools.cache
def _source_digest() -> str:
    return short_digest(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))))


class CacheEntry:
    """The files of one function, for one host."""

    def __init__(self, function: Callable[..., None], host_digest: str) -> None:
        module = function.__module__.rpartition(".")[2]
        # Numba names cache files after the function, and notices edits to that function's file alone.
        # With the digests in the name, an edit to any kernel file or a new host misses the cache.
        function.__qualname__ = f"{function.__name__}_{_source_digest()}_{host_digest}"
        self._function = function
        self._stem = f"{module}.{function.__qualname__}"
        self._any_version = f"{module}.{function.__name__}_*.nb[ics]"

    @functools.cached_property
    def folder(self) -> Path | None:
        """None if no folder is writable, or if Numba does not say which it uses. Nothing is cached then."""
        try:
            return Path(numba.njit(cache=True)(self._function).stats.cache_path)
        except (RuntimeError, OSError, AttributeError):
            return None

    def _files(self, pattern: str) -> list[Path]:
        return sorted(self.folder.glob(pattern)) if self.folder else []

    def _checksum(self) -> bytes:
        """Of Numba's index and its machine code."""
        contents = [path.read_bytes() for path in self._files(f"{self._stem}*.nb[ic]")]
        if not contents:
            raise FileNotFoundError(self._stem)
        return xxhash.xxh3_128_digest(b"".join(contents))

    def is_intact(self) -> bool:
        try:
            return self.folder is not None and (self.folder / f"{self._stem}.nbs").read_bytes() == self._checksum()
        except OSError:
            return False

    def seal(self) -> None:
        """Record the checksum of what Numba has just written, and remove what was compiled from other sources."""
        if self.folder is not None:
            with contextlib.suppress(OSError):
                (self.folder / f"{self._stem}.nbs").write_bytes(self._checksum())
        _remove([path for path in self._files(self._any_version) if _source_digest() not in path.name])

    def clear(self) -> bool:
        """Whether Numba can now compile into the cache, with nothing there that it would load instead."""
        return self.folder is not None and _remove(self._files(f"{self._stem}*.nb[ics]"))

    def load_quickly(self, signature: Any) -> Code | None:
        """None if that fails, and `numba.cfunc` must read the files.

        That first imports all that Numba could compile, SciPy too, which takes longer than the rest of a start. This
        is the one place that uses Numba's internals.
        """
        with contextlib.suppress(Exception):
            from numba.core.caching import FunctionCache
            from numba.core.compiler_lock import global_compiler_lock
            from numba.core.registry import cpu_target
            from numba.core.runtime import rtsys

            class LoadingContext:
                def refresh(self) -> None:
                    rtsys.initialize(cpu_target.target_context)

                def __getattr__(self, name: str) -> Any:
                    return getattr(cpu_target.target_context, name)

            with global_compiler_lock:
                if found := FunctionCache(self._function).load_overload(signature, LoadingContext()):
                    address = found.library.get_pointer_to_function(found.fndesc.llvm_cfunc_wrapper_name)
                    return Code(address, found, was_on_disk=True)
        return None


def _remove(paths: list[Path]) -> bool:
    """Whether all of them are gone."""
    are_gone = True
    for path in paths:
        try:
            path.unlink(missing_ok=True)
        except OSError:
            are_gone = False
    return are_gone
