"""Compiling kernels, and keeping the machine code on disk."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import llvmlite.binding
import numba
from numba.core.caching import FunctionCache
from numba.extending import intrinsic, overload

Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels see raw pointers only, so they need no reference counts, and they never raise.
_OPTIONS = {"_nrt": False, "error_model": "numpy"}


def helper(function: Function) -> Function:
    """Make a function callable from kernels."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function))


def primitive(definition: Callable[..., Any], *, constants: bool = False) -> Callable[..., Any]:
    """Make a function that emits LLVM IR callable from kernels. With `constants`, it sees their values."""
    return cast(Callable[..., Any], intrinsic(prefer_literal=constants)(definition))


def overloads(symbol: Callable[..., Any]) -> Callable[[Function], Function]:
    """Extend an operator to our own types. The decorated function maps Numba types to an implementation, or None."""
    return cast(Callable[[Function], Function], overload(symbol, strict=False))


def host_cpu() -> str:
    return str(numba.config.CPU_NAME or llvmlite.binding.get_host_cpu_name())


def host_features() -> str:
    """The instruction-set extensions that Numba compiles for, as LLVM's comma-separated flags."""
    chosen = numba.config.CPU_FEATURES
    return str(numba.core.codegen.get_host_cpu_features() if chosen is None else chosen)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:10]


@functools.cache
def _source_digest() -> str:
    return _digest(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))))


@functools.cache
def _host_digest() -> str:
    return _digest(f"{sys.version} {numba.__version__} {host_cpu()} {host_features()}".encode())


class Native:
    """A function of 64-bit integers, compiled to a C function on first use."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        self._prefix = f"{function.__module__.rpartition('.')[2]}.{function.__name__}_"
        # Numba names cache files after the function, and notices edits to that function's file alone.
        # With the digests in the name, an edit to any kernel file or a new host misses the cache.
        function.__qualname__ = f"{function.__name__}_{_source_digest()}_{_host_digest()}"

    @property
    def address(self) -> int:
        return int(self._compiled.address)

    def releasing_gil(self) -> Callable[..., None]:
        """The function as ctypes calls it, which is without the GIL."""
        return cast(Callable[..., None], self._compiled.ctypes)

    def needs_compiling(self) -> bool:
        return "_compiled" not in vars(self) and not self._cache_files(f"{_source_digest()}_{_host_digest()}")

    def _cache_files(self, digests: str = "") -> list[Path]:
        try:
            return list(Path(FunctionCache(self._function).cache_path).glob(f"{self._prefix}{digests}*.nb[ic]"))
        except (RuntimeError, OSError):  # no writable folder
            return []

    @functools.cached_property
    def _compiled(self) -> Any:
        signature = numba.void(*[numba.int64] * self._function.__code__.co_argcount)
        _remove([path for path in self._cache_files() if _source_digest() not in path.name])
        for _ in range(2):
            try:
                return numba.cfunc(signature, cache=True, **_OPTIONS)(self._function)
            except numba.core.errors.NumbaError:
                raise
            except Exception:  # a damaged cache file, or nowhere to write one
                _remove(self._cache_files())
        return numba.cfunc(signature, **_OPTIONS)(self._function)


def _remove(paths: list[Path]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            path.unlink()
