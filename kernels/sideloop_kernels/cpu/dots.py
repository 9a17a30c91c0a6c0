"""Sums of four products of bytes in each lane, in the best instructions that a target has. All are exact."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from .pointers import I32
from .target import Target
from .vectors import LANES, WORDS, constant

_I8, _I16 = ir.IntType(8), ir.IntType(16)


def _call(b: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return b.call(cgutils.get_or_insert_function(b.module, signature, f"llvm.{name}"), arguments)


def _as(b: Any, element: Any, vector: Any) -> Any:
    return b.bitcast(vector, ir.VectorType(element, vector.type.count * vector.type.element.width // element.width))


def _shuffle(b: Any, first: Any, second: Any, lanes: range) -> Any:
    return b.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(list(lanes)))


def _by_register(b: Any, lanes: int, emit: Callable[..., Any], *vectors: Any) -> Any:
    """Apply an instruction that takes `lanes` words to whole vectors."""
    parts = [emit(b, *(_shuffle(b, v, v, range(i, i + lanes)) for v in vectors)) for i in range(0, LANES, lanes)]
    while len(parts) > 1:
        parts = [_shuffle(b, x, y, range(2 * x.type.count)) for x, y in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def _vnni(b: Any, total: Any, weights: Any, x: Any) -> Any:
    return _call(b, f"x86.avx512.vpdpbusd.{32 * total.type.count}", total.type, total, weights, x)


def _avx2(b: Any, total: Any, weights: Any, x: Any) -> Any:
    # The instruction wants one side unsigned, so x takes the weights' signs. 2 * 127 * 127 does not saturate.
    weights, x, halves = _as(b, _I8, weights), _as(b, _I8, x), ir.VectorType(_I16, 16)
    sizes = _call(b, "abs.v32i8", weights.type, weights, ir.IntType(1)(0))
    pairs = _call(b, "x86.avx2.pmadd.ub.sw", halves, sizes, _call(b, "x86.avx2.psign.b", x.type, x, weights))
    return b.add(total, _call(b, "x86.avx2.pmadd.wd", total.type, pairs, halves([1] * 16)))


def _dotprod(b: Any, total: Any, weights: Any, x: Any) -> Any:
    return _call(b, "aarch64.neon.sdot.v4i32.v16i8", total.type, total, _as(b, _I8, weights), _as(b, _I8, x))


def signed_byte(b: Any, words: Any, index: int) -> Any:
    return b.ashr(b.shl(words, constant(24 - 8 * index, WORDS)), constant(24, WORDS))


def _plain(b: Any, total: Any, weights: Any, x: Any) -> Any:
    for index in range(4):
        total = b.add(total, b.mul(signed_byte(b, weights, index), signed_byte(b, x, index)))
    return total


_INSTRUCTIONS = {
    "avx512vnni": (16, _vnni),
    "avxvnni": (8, _vnni),
    "avx2": (8, _avx2),
    "dotprod": (4, _dotprod),
    "plain": (16, _plain),
}


def emit_dot(b: Any, target: Target, total: Any, weights: Any, x: Any) -> Any:
    """total + the dot product of each word's four bytes. `weights` carry the target's offset."""
    return _by_register(b, *_INSTRUCTIONS[target.byte_product], total, weights, x)
