"""How a panel, which is 16 output columns of a matrix, lies in memory. For weights in codes, see `codings`.

| Storage | Cache lines of 16 lanes |
|---|---|
| float32 | one for each depth |
| float16 | one for two depths, the first in its first half |
| bfloat16 | one for two depths, side by side in each lane's word |
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types

from .emitting import emit_variable_holding
from .jit import primitive
from .pointers import BYTES, I64, PointerType
from .target import HOST, Target
from .vectors import FLOATS, LANES, WORDS, constant, emit_load

FLOAT32, BFLOAT16, FLOAT16 = FLOAT_STORAGES = range(3)
FLOAT16_ROWS = 4  # not for matrices: float16 with a stride from each depth to the next, as the KV cache has it
LINE_BYTES = 64
HALVES = ir.VectorType(ir.IntType(16), LANES)


class _HalfType(ir.Type):  # type: ignore[misc]
    """LLVM's `half`, only ever the target of a bit cast."""

    def _to_string(self) -> str:
        return "half"


def cases(b: Any, value: Any, options: Sequence[int]) -> Iterator[int]:
    """Emit a switch. The body of the caller's loop emits each case."""
    after = b.append_basic_block()
    switch = b.switch(value, after)
    for option in options:
        block = b.append_basic_block()
        switch.add_case(I64(option), block)
        b.position_at_end(block)
        yield option
        b.branch(after)
    b.position_at_end(after)


def widen_float16(b: Any, target: Target, halves: Any) -> Any:
    if target.widens_float16:
        return b.fpext(b.bitcast(halves, ir.VectorType(_HalfType(), LANES)), FLOATS)
    # Without the instruction LLVM calls a routine that the JIT lacks, so move the fields and rebias by hand.
    bits = b.and_(b.shl(b.sext(halves, WORDS), constant(13, WORDS)), constant(~0x70000000, WORDS))
    return b.fmul(b.bitcast(bits, FLOATS), constant(2.0**112))


@primitive
def store_float16(_: Any, pointer: Any, vector: Any) -> Any:
    """Write the nearest finite float16 of each lane, or a NaN."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        values, largest = args[1], constant(65504.0)
        values = b.select(b.fcmp_ordered(">", values, largest), largest, values)
        values = b.select(b.fcmp_ordered("<", values, b.fneg(largest)), b.fneg(largest), values)
        if HOST.widens_float16:
            halves = b.bitcast(b.fptrunc(values, ir.VectorType(_HalfType(), LANES)), HALVES)
        else:
            halves = b.trunc(_narrow_by_hand(b, values), HALVES)
        b.store(halves, b.bitcast(args[0], HALVES.as_pointer()), align=2)

    return types.void(pointer, vector), emit


def _narrow_by_hand(b: Any, values: Any) -> Any:
    words = partial(constant, kind=WORDS)
    bits = b.bitcast(values, WORDS)
    size, least = b.and_(bits, words(2**31 - 1)), words(113)  # float16's least exponent, with float32's bias
    exponent = b.lshr(size, words(23))
    exponent = b.select(b.icmp_signed(">", exponent, least), exponent, least)
    # Its last bit is worth as much as the float16's, so adding it rounds, and leaves the mantissa in the low bits.
    rounder = b.bitcast(b.shl(b.add(exponent, words(13)), words(23)), FLOATS)
    mantissa = b.and_(b.bitcast(b.fadd(b.bitcast(size, FLOATS), rounder), WORDS), words(0xFFF))
    sign = b.and_(b.lshr(bits, words(16)), words(0x8000))
    finite = b.or_(sign, b.add(b.shl(b.sub(exponent, least), words(10)), mantissa))
    return b.select(b.fcmp_unordered("uno", values, values), words(0x7E00), finite)


def emit_floats(b: Any, target: Target, storage: int, line: Any, odd: int) -> Any:
    """The weights of a line's first or second depth, as float32."""
    if storage == FLOAT32:
        return emit_load(b, line)
    if storage in (FLOAT16, FLOAT16_ROWS):
        return widen_float16(b, target, emit_load(b, b.gep(line, [I64(odd * LINE_BYTES // 2)]), HALVES))
    words = emit_load(b, line, WORDS)
    return b.bitcast(b.and_(words, constant(-65536, WORDS)) if odd else b.shl(words, constant(16, WORDS)), FLOATS)


@primitive
def panel_element(_: Any, storage: Any, panel: Any, depth: Any, lane: Any) -> Any:
    """One number of a panel of floats, as a float32."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        storage, panel, depth, lane = args
        panel, result = b.bitcast(panel, BYTES), emit_variable_holding(b, FLOATS(None))
        for stored in cases(b, storage, FLOAT_STORAGES):
            per_line = 1 if stored == FLOAT32 else 2
            line = b.gep(panel, [b.mul(b.udiv(depth, I64(per_line)), I64(LINE_BYTES))])
            for odd in cases(b, b.urem(depth, I64(per_line)), range(per_line)):
                b.store(emit_floats(b, HOST, stored, line, odd), result)
        return b.extract_element(b.load(result), lane)

    return types.float32(types.int64, PointerType(types.float32), types.int64, types.int64), emit
