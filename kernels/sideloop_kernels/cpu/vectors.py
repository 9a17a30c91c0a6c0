"""A vector of 16 floats for kernels. LLVM maps it to the host's registers: one AVX-512, two AVX2, four NEON."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from .codings import LANES as LANES
from .emitting import declared
from .jit import helper, overloads, primitive
from .pointers import I32

FLOATS, WORDS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(I32, LANES)
ROUNDER = 1.5 * 2**23  # adding this leaves the nearest integer in the low mantissa bits


def whole_vectors(count: int) -> int:
    """Round up to a multiple of the lane count."""
    return (count + LANES - 1) // LANES * LANES


padded = helper(whole_vectors)


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("sideloop.Vector")


VECTOR = VectorType()


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, FLOATS)


def constant(value: float, kind: Any = FLOATS) -> Any:
    return kind([value] * LANES)


def emit_load(b: Any, pointer: Any, kind: Any = FLOATS) -> Any:
    return b.load(b.bitcast(pointer, kind.as_pointer()), align=2)


def emit_store(b: Any, pointer: Any, value: Any) -> None:
    b.store(value, b.bitcast(pointer, FLOATS.as_pointer()), align=4)


def emit_splat(b: Any, scalar: Any) -> Any:
    empty = ir.VectorType(scalar.type, LANES)(None)
    return b.shuffle_vector(b.insert_element(empty, scalar, I32(0)), empty, WORDS(None))


def emit_multiply_add(b: Any, x: Any, y: Any, addend: Any) -> Any:
    # Fused wherever the host can; `llvm.fma` would become a slow library call where it cannot.
    signature = ir.FunctionType(FLOATS, [FLOATS] * 3)
    return b.call(declared(b, signature, f"llvm.fmuladd.v{LANES}f32"), [x, y, addend])


def _emit_maximum(b: Any, x: Any, y: Any) -> Any:
    return b.select(b.fcmp_ordered(">", x, y), x, y)


def _emit_exp(b: Any, x: Any) -> Any:
    """exp(x) = 2**n * exp(r). Below -70 it is exactly 0, which keeps slow denormals out of later products."""
    clamped = b.select(b.fcmp_ordered(">", x, constant(88.0)), constant(88.0), x)
    rounder = constant(ROUNDER)
    shifted = emit_multiply_add(b, clamped, constant(1 / math.log(2)), rounder)
    n = b.fsub(shifted, rounder)
    log2_high = 355 / 512  # few bits, so that n * log2_high is exact
    r = emit_multiply_add(b, n, constant(-log2_high), clamped)
    r = emit_multiply_add(b, n, constant(log2_high - math.log(2)), r)
    series = constant(1 / math.factorial(7))
    for power in reversed(range(7)):
        series = emit_multiply_add(b, series, r, constant(1 / math.factorial(power)))
    scale = b.shl(b.add(b.bitcast(shifted, WORDS), constant(127, WORDS)), constant(23, WORDS))
    return b.select(b.fcmp_ordered("<", x, constant(-70.0)), constant(0.0), b.fmul(series, b.bitcast(scale, FLOATS)))


def _emit_fold(b: Any, vector: Any, combine: Callable[..., Any]) -> Any:
    for distance in (8, 4, 2, 1):
        partner = b.shuffle_vector(vector, vector, WORDS([lane ^ distance for lane in range(LANES)]))
        vector = combine(b, vector, partner)
    return b.extract_element(vector, I32(0))


def _call(emit: Callable[..., Any]) -> Callable[..., Any]:
    return lambda context, b, signature, args: emit(b, *args)


@primitive
def load(_: Any, pointer: Any) -> Any:
    return VECTOR(pointer), _call(emit_load)


@primitive
def store(_: Any, pointer: Any, vector: Any) -> Any:
    return types.void(pointer, VECTOR), _call(emit_store)


@primitive
def store_low_bytes(_: Any, pointer: Any, vector: Any) -> Any:
    """Write the lowest byte of each lane's bits, 16 bytes in all."""

    def emit(b: Any, pointer: Any, vector: Any) -> None:
        narrow = b.trunc(b.bitcast(vector, WORDS), ir.VectorType(ir.IntType(8), LANES))
        b.store(narrow, b.bitcast(pointer, narrow.type.as_pointer()), align=4)

    return types.void(pointer, VECTOR), _call(emit)


@primitive
def splat(_: Any, scalar: Any) -> Any:
    return VECTOR(types.float32), _call(emit_splat)


@primitive
def exp(_: Any, vector: Any) -> Any:
    return VECTOR(VECTOR), _call(_emit_exp)


@primitive
def maximum(_: Any, x: Any, y: Any) -> Any:
    return VECTOR(VECTOR, VECTOR), _call(_emit_maximum)


@primitive
def minimum(_: Any, x: Any, y: Any) -> Any:
    """As with `maximum`, a NaN in `y` is kept."""
    return VECTOR(VECTOR, VECTOR), _call(lambda b, x, y: b.select(b.fcmp_ordered("<", x, y), x, y))


@primitive
def multiply_add(_: Any, x: Any, y: Any, addend: Any) -> Any:
    return VECTOR(VECTOR, VECTOR, VECTOR), _call(emit_multiply_add)


@primitive
def where_at_least(_: Any, x: Any, floor: Any, value: Any) -> Any:
    """`value` in the lanes where x >= floor, and 0 in the others."""

    def emit(b: Any, x: Any, floor: Any, value: Any) -> Any:
        return b.select(b.fcmp_ordered(">=", x, floor), value, constant(0.0))

    return VECTOR(VECTOR, VECTOR, VECTOR), _call(emit)


@primitive
def where_below(_: Any, x: Any, limit: Any, value: Any, otherwise: Any) -> Any:
    def emit(b: Any, x: Any, limit: Any, value: Any, otherwise: Any) -> Any:
        return b.select(b.fcmp_ordered("<", x, limit), value, otherwise)

    return VECTOR(VECTOR, VECTOR, VECTOR, VECTOR), _call(emit)


@primitive
def lane_sum(_: Any, vector: Any) -> Any:
    return types.float32(VECTOR), _call(lambda b, vector: _emit_fold(b, vector, ir.IRBuilder.fadd))


@primitive
def lane_max(_: Any, vector: Any) -> Any:
    return types.float32(VECTOR), _call(lambda b, vector: _emit_fold(b, vector, _emit_maximum))


def _define_operator(symbol: Callable[..., Any], emit: Callable[..., Any]) -> None:
    @primitive
    def apply(_: Any, x: Any, y: Any) -> Any:
        return VECTOR(VECTOR, VECTOR), _call(emit)

    def implementation(x: Any, y: Any) -> Any:
        return apply(x, y)

    # Cached kernels link helpers by name, so each operator needs its own.
    implementation.__qualname__ = f"vector_{symbol.__name__}"
    overloads(symbol)(lambda x, y: implementation if x == y == VECTOR else None)


_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)
_define_operator(operator.truediv, ir.IRBuilder.fdiv)


@helper
def largest(values: Any, count: int) -> Any:
    """The maximum of `count` floats, a whole number of vectors."""
    peak = load(values)
    for i in range(LANES, count, LANES):
        peak = maximum(load(values + i), peak)
    return lane_max(peak)


@helper
def exponentiate(values: Any, count: int, peak: float, scale: float, out: Any) -> Any:
    """Write exp((values - peak) * scale) to `out`, and return its sum."""
    total = splat(0.0)
    for i in range(0, count, LANES):
        weights = exp((load(values + i) - splat(peak)) * splat(scale))
        store(out + i, weights)
        total = total + weights
    return lane_sum(total)


@helper
def times_sigmoid(x: Any, gate: Any) -> Any:
    return x / (splat(1.0) + exp(splat(0.0) - gate))


@helper
def soft_cap(values: Any, count: int, cap: float) -> None:
    """values = cap * tanh(values / cap), for a whole number of vectors."""
    one, doubled = splat(1.0), splat(2 / cap)
    for i in range(0, count, LANES):
        grown = exp(load(values + i) * doubled)
        store(values + i, (grown - one) / (grown + one) * splat(cap))
