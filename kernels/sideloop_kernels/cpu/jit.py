"""Compiling kernels, and keeping the machine code on disk."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import llvmlite.binding
import numba
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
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


class _LoadingContext:
    """Numba's own first imports all that it could compile, SciPy too, which takes longer than the rest of a start."""

    def refresh(self) -> None:
        rtsys.initialize(cpu_target.target_context)

    def __getattr__(self, name: str) -> Any:
        return getattr(cpu_target.target_context, name)


class _Code(NamedTuple):
    address: int
    owner: object
    was_on_disk: bool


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
        return self._compiled.address

    def releasing_gil(self) -> Callable[..., None]:
        """The function as ctypes calls it, which is without the GIL."""
        return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * self._function.__code__.co_argcount)(self.address)

    def needs_compiling(self) -> bool:
        return "_compiled" not in vars(self) and not self._cache_files(f"{_source_digest()}_{_host_digest()}")

    def cache_folder(self) -> Path | None:
        try:
            return Path(FunctionCache(self._function).cache_path)
        except (RuntimeError, OSError):  # none is writable
            return None

    def _cache_files(self, digests: str = "") -> list[Path]:
        return list(folder.glob(f"{self._prefix}{digests}*.nb[ic]")) if (folder := self.cache_folder()) else []

    @functools.cached_property
    def _compiled(self) -> _Code:
        signature = numba.void(*[numba.int64] * self._function.__code__.co_argcount)
        with contextlib.suppress(Exception), global_compiler_lock:  # compiling deals with whatever is wrong
            if found := FunctionCache(self._function).load_overload(signature, _LoadingContext()):
                return _Code(found.library.get_pointer_to_function(found.fndesc.llvm_cfunc_wrapper_name), found, True)
        function = self._compile(signature)
        return _Code(function.address, function, False)

    def _compile(self, signature: Any) -> Any:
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
