"""What kernels need to cooperate across threads: atomics, and calls through C function pointers."""

from __future__ import annotations

import platform
from typing import Any

from llvmlite import ir
from numba import types

from .emitting import declared, members
from .jit import primitive
from .pointers import I32, I64


@primitive
def atomic_load(_: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda context, b, signature, args: b.load_atomic(args[0], "acquire", 8)


@primitive
def atomic_add(_: Any, pointer: Any, amount: Any) -> Any:
    return types.int64(pointer, types.int64), lambda context, b, signature, args: b.atomic_rmw("add", *args, "acq_rel")


@primitive
def compare_and_swap(_: Any, pointer: Any, expected: Any, value: Any) -> Any:
    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        return b.extract_value(b.cmpxchg(*args, "acq_rel", "acquire"), 1)

    return types.boolean(pointer, types.int64, types.int64), emit


@primitive
def spin_hint(_: Any) -> Any:
    """Tell the core that this is a spin wait."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        machine = platform.machine().lower()
        if machine in ("x86_64", "amd64"):
            b.call(declared(b, ir.FunctionType(ir.VoidType(), []), "llvm.x86.sse2.pause"), [])
        elif machine in ("arm64", "aarch64"):
            signature = ir.FunctionType(ir.VoidType(), [I32])
            b.call(declared(b, signature, "llvm.aarch64.hint"), [I32(1)])

    return types.void(), emit


@primitive
def call(_: Any, address: Any, arguments: Any) -> Any:
    """Call the C function at `address` with a tuple of integers."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        values = members(b, args[1])
        b.call(b.inttoptr(args[0], ir.FunctionType(ir.VoidType(), [I64] * len(values)).as_pointer()), values)

    return types.void(types.int64, types.UniTuple(types.int64, len(arguments))), emit
