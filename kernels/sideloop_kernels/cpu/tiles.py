"""Register tiles: the one matrix product behind linear layers, attention scores and attention outputs.

A panel is 16 output columns, stored as [depth, 16]. Each output adds its terms in order of depth, in a lane
of its own, so every tile shape gives the same bits.
"""

from __future__ import annotations

import platform
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils, types

from .jit import host_features, primitive
from .pointers import I32, I64, PointerType
from .vectors import FLOATS, LANES, WORDS, constant, emit_load, emit_multiply_add, emit_splat, emit_store

# How a panel's numbers are stored. A bfloat16 panel is [depth / 2, 16] words, each with two consecutive depths.
FLOAT32, BFLOAT16, FLOAT16 = range(3)
MAX_ROWS = 6  # twelve AVX2 accumulators, which leaves four registers for operands
_PREFETCH_BYTES = 1536  # ahead, over all of a tile's panels
_BYTES = ir.IntType(8).as_pointer()
_HALVES = ir.VectorType(ir.IntType(16), LANES)


class _HalfType(ir.Type):  # type: ignore[misc]
    """LLVM's `half`, only ever the target of a bit cast."""

    def _to_string(self) -> str:
        return "half"


class _Operands(NamedTuple):
    """out[r, :] = start[r, :] + x[r, :depth] @ panels. Strides count floats, except the panels', in bytes."""

    rows: Any
    depth: Any
    x: Any
    x_stride: Any
    panels: Any
    depth_stride: Any
    panel_stride: Any
    start: Any
    start_stride: Any
    out: Any
    out_stride: Any


def _widen_float16(b: Any, halves: Any) -> Any:
    if platform.machine().lower() in ("arm64", "aarch64") or "+f16c" in host_features():
        return b.fpext(b.bitcast(halves, ir.VectorType(_HalfType(), LANES)), FLOATS)
    # Without the instruction LLVM calls a routine that the JIT lacks, so move the fields and rebias by hand.
    bits = b.and_(b.shl(b.sext(halves, WORDS), constant(13, WORDS)), constant(~0x70000000, WORDS))
    return b.fmul(b.bitcast(bits, FLOATS), constant(2.0**112))


def _emit_weights(b: Any, storage: int, pointer: Any, odd: int) -> Any:
    if storage == FLOAT32:
        return emit_load(b, pointer)
    if storage == FLOAT16:
        return _widen_float16(b, emit_load(b, pointer, _HALVES))
    words = emit_load(b, pointer, WORDS)
    return b.bitcast(b.and_(words, constant(-65536, WORDS)) if odd else b.shl(words, constant(16, WORDS)), FLOATS)


def _emit_prefetch(b: Any, pointer: Any, streams: int) -> None:
    signature = ir.FunctionType(ir.VoidType(), [_BYTES, I32, I32, I32])
    prefetch = cgutils.get_or_insert_function(b.module, signature, "llvm.prefetch.p0")
    b.call(prefetch, [b.gep(pointer, [I64(_PREFETCH_BYTES // streams)]), I32(0), I32(3), I32(1)])


def _emit_tile(b: Any, op: _Operands, storage: int, rows: int, panels: Sequence[int]) -> None:
    def cell(base: Any, stride: Any, row: int, panel: int) -> Any:
        return b.gep(base, [b.add(b.mul(I64(row), stride), I64(panel * LANES))])

    sums = {
        (row, panel): cgutils.alloca_once_value(b, emit_load(b, cell(op.start, op.start_stride, row, panel)))
        for row in range(rows)
        for panel in panels
    }
    per_line = 1 if storage == FLOAT32 else 2  # depths in a cache line
    with cgutils.for_range(b, b.udiv(op.depth, I64(per_line))) as loop:
        first = b.mul(loop.index, I64(per_line))
        for odd in range(per_line):
            k = b.add(first, I64(odd))
            offset = b.mul(first if storage == BFLOAT16 else k, op.depth_stride)
            for panel in panels:
                pointer = b.gep(op.panels, [b.add(offset, b.mul(I64(panel), op.panel_stride))])
                if not odd:
                    _emit_prefetch(b, pointer, len(panels))
                weights = _emit_weights(b, storage, pointer, odd)
                for row in range(rows):
                    x = emit_splat(b, b.load(b.gep(cell(op.x, op.x_stride, row, 0), [k])))
                    b.store(emit_multiply_add(b, x, weights, b.load(sums[row, panel])), sums[row, panel])
    for (row, panel), total in sums.items():
        emit_store(b, cell(op.out, op.out_stride, row, panel), b.load(total))


def _cases(b: Any, value: Any, options: Sequence[int]) -> Iterator[int]:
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


_FLOAT_POINTER = PointerType(types.float32)
_STRIDED = (_FLOAT_POINTER, types.int64)


def _panel_multiplier(storages: Sequence[int], panels: int, max_rows: int = MAX_ROWS) -> Callable[..., Any]:
    @primitive
    def multiply(_: Any, storage: Any, rows: Any, depth: Any, x: Any, weights: Any, start: Any, out: Any) -> Any:
        """`x`, `start` and `out` are (pointer, row stride), and `weights` is (panels, depth stride, panel stride)."""

        def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
            op = _Operands(*args[1:3], *(field for group in args[3:] for field in cgutils.unpack_tuple(b, group)))
            op = op._replace(panels=b.bitcast(op.panels, _BYTES))
            for stored in _cases(b, args[0], storages):
                for count in _cases(b, op.rows, range(1, max_rows + 1)):
                    # With few rows, only several panels at once give enough independent sums to hide latency.
                    width = panels if count <= 2 else 1
                    for first in range(0, panels, width):
                        _emit_tile(b, op, stored, count, range(first, first + width))

        strided, panel_layout = types.Tuple(_STRIDED), types.Tuple((*_STRIDED, types.int64))
        return types.void(types.int64, types.int64, types.int64, strided, panel_layout, strided, strided), emit

    return multiply


multiply_pair = _panel_multiplier((FLOAT32, BFLOAT16, FLOAT16), panels=2)
multiply_row_by_two_pairs = _panel_multiplier((FLOAT32, BFLOAT16, FLOAT16), panels=4, max_rows=1)
multiply_panel = _panel_multiplier((FLOAT32,), panels=1)


@primitive
def panel_element(_: Any, storage: Any, panel: Any, depth: Any, lane: Any) -> Any:
    """One number of a contiguous panel, as a float32."""

    def emit(context: Any, b: Any, signature: Any, args: Any) -> Any:
        storage, panel, depth, lane = args
        result = cgutils.alloca_once_value(b, FLOATS(None))

        def fetch(stored: int, row: Any, odd: int) -> None:
            offset = b.mul(row, I64(LANES * (4 if stored == FLOAT32 else 2)))
            b.store(_emit_weights(b, stored, b.gep(b.bitcast(panel, _BYTES), [offset]), odd), result)

        for stored in _cases(b, storage, (FLOAT32, BFLOAT16, FLOAT16)):
            if stored == BFLOAT16:
                for odd in _cases(b, b.and_(depth, I64(1)), (0, 1)):
                    fetch(stored, b.sub(depth, I64(odd)), odd)
            else:
                fetch(stored, depth, 0)
        return b.extract_element(b.load(result), lane)

    return types.float32(types.int64, _FLOAT_POINTER, types.int64, types.int64), emit
