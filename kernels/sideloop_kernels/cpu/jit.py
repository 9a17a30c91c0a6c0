"""Compiling kernels."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import llvmlite.binding
import numba
from numba.extending import intrinsic, overload

from .disk_cache import CacheEntry, Code, short_digest

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS = {"error_model": "numpy"}  # kernels never raise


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
    if numba.config.CPU_FEATURES is not None:
        return str(numba.config.CPU_FEATURES)
    try:
        features = llvmlite.binding.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot list them on this system
        return ""
    if not numba.config.ENABLE_AVX:
        features.update({name: False for name in features if name.startswith("avx")})
    return str(features.flatten())


@functools.cache
def _host_digest() -> str:
    return short_digest(f"{sys.version} {numba.__version__} {host_cpu()} {host_features()}".encode())


class Native:
    """A function of 64-bit integers, compiled to a C function on first use."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        self._cached = CacheEntry(function, _host_digest())

    @property
    def address(self) -> int:
        return self._compiled.address

    def releasing_gil(self) -> Callable[..., None]:
        """The function as ctypes calls it, which is without the GIL."""
        return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * self._function.__code__.co_argcount)(self.address)

    def needs_compiling(self) -> bool:
        return "_compiled" not in vars(self) and not self._cached.is_intact()

    def cache_folder(self) -> Path | None:
        return self._cached.folder

    @functools.cached_property
    def _compiled(self) -> Code:
        signature = numba.void(*[numba.int64] * self._function.__code__.co_argcount)
        is_intact = self._cached.is_intact()
        if is_intact and (code := self._cached.load_quickly(signature)):
            return code
        if is_intact or self._cached.clear():
            try:
                function = numba.cfunc(signature, cache=True, **_OPTIONS)(self._function)
            except numba.NumbaError:
                raise
            except Exception:  # such as a full disk
                self._cached.clear()
            else:
                if not function.cache_hits:
                    self._cached.seal()
                return Code(function.address, function, was_on_disk=bool(function.cache_hits))
        function = numba.cfunc(signature, **_OPTIONS)(self._function)
        return Code(function.address, function, was_on_disk=False)
