"""Register tiles: the one matrix product behind linear layers, attention scores and attention outputs.

Each output adds its terms in order of depth, in a lane of its own, so every tile shape gives the same bits.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types

from .codings import GROUP, Coding
from .decoding import QUADS, GroupReader, Unpacked, form_of, group_bytes
from .dots import DotProduct, narrow_run
from .emitting import emit_loop, emit_variable, emit_variable_holding, members
from .jit import primitive
from .panels import FLOAT16_ROWS, FLOAT32, LINE_BYTES, cases, emit_floats
from .pointers import BYTES, I64, PointerType, emit_prefetch
from .records import RowReader
from .target import HOST, Shape, Target
from .vectors import emit_load, emit_multiply_add, emit_splat, emit_store

UNPACKED_FETCHES = 2  # for each group of each panel
PIECE_WORDS = 4


class Operands(NamedTuple):
    """out[r, :] = start[r, :] + x[r, :depth] @ panels. Strides count floats, except the panels', in bytes."""

    depth: Any
    x: Any  # for coded panels, the records of `quantize`, and then the stride is from block to block
    x_stride: Any
    panels: Any
    line_stride: Any  # for unpacked panels, from one's source to the next's, which is what `ahead` goes by
    panel_stride: Any
    ahead: Any  # while at a panel's line i, fetch the bytes this far from its start, plus i times the next
    ahead_stride: Any
    start: Any
    start_stride: Any
    out: Any
    out_stride: Any
    column_stride: Any  # from one panel's columns of `start` and `out` to the next's


def _coding_of(form: Coding | Unpacked) -> Coding:
    return form.coding if isinstance(form, Unpacked) else form


def shape_for(target: Target, storage: int) -> Shape:
    return target.byte_tile(_coding_of(form)) if (form := form_of(storage)) else target.float_tile


class _Tile:
    def __init__(self, b: Any, target: Target, op: Operands, rows: int, panels: Sequence[int]) -> None:
        self.b, self.target, self.op, self.rows, self.panels = b, target, op, range(rows), panels
        self.sums = {
            (row, panel): emit_variable_holding(b, emit_load(b, self._cell(op.start, op.start_stride, row, panel)))
            for row in self.rows
            for panel in panels
        }

    def _cell(self, base: Any, stride: Any, row: int, panel: int = 0) -> Any:
        return self.b.gep(
            base, [self.b.add(self.b.mul(I64(row), stride), self.b.mul(I64(panel), self.op.column_stride))]
        )

    def _x(self, row: int, index: Any) -> Any:
        return emit_splat(self.b, self.b.load(self.b.gep(self._cell(self.op.x, self.op.x_stride, row), [index])))

    def _panel(self, panel: int) -> Any:
        return self.b.gep(self.op.panels, [self.b.mul(I64(panel), self.op.panel_stride)])

    def _add(self, row: int, panel: int, x: Any, weights: Any) -> None:
        total = self.sums[row, panel]
        self.b.store(emit_multiply_add(self.b, x, weights, self.b.load(total)), total)

    def _prefetch(self, panel: int, offset: Any, stride: Any = None) -> None:
        b = self.b
        start = self._panel(panel) if stride is None else b.gep(self.op.panels, [b.mul(I64(panel), stride)])
        emit_prefetch(b, b.gep(start, [offset]))

    def _ahead(self, line: Any) -> Any:
        return self.b.add(self.op.ahead, self.b.mul(line, self.op.ahead_stride))

    @contextlib.contextmanager
    def _in_order(self, condition: Any) -> Iterator[None]:
        """A basic block that reuses no earlier load. Left alone, LLVM interleaves steps until the sums spill."""
        with self.b.if_then(condition, likely=True):
            self.b.fence("acquire", "singlethread")
            yield

    def add_floats(self, storage: int) -> None:
        b, per_line = self.b, 1 if storage in (FLOAT32, FLOAT16_ROWS) else 2
        with emit_loop(b, b.udiv(b.add(self.op.depth, I64(per_line - 1)), I64(per_line))) as index:
            lines = [b.gep(self._panel(panel), [b.mul(index, self.op.line_stride)]) for panel in self.panels]
            for panel in self.panels:
                self._prefetch(panel, self._ahead(index))
            for odd in range(per_line):
                depth = b.add(b.mul(index, I64(per_line)), I64(odd))
                with self._in_order(b.icmp_signed("<", depth, self.op.depth)) if odd else contextlib.nullcontext():
                    weights = [emit_floats(b, self.target, storage, line, odd) for line in lines]
                    for row in self.rows:
                        x = self._x(row, depth)
                        for panel, own in zip(self.panels, weights, strict=True):
                            self._add(row, panel, x, own)

    def add_codes(self, form: Coding | Unpacked) -> None:
        b, coding = self.b, _coding_of(form)
        step = 2 if narrow_run(self.target, coding) == 2 else 1  # so short a run then needs no registers of its own
        if self.target.byte_product == "avx2" and len(self.sums) > 2:
            self._keep_sums_in_memory()
        with emit_loop(b, b.udiv(self.op.depth, I64(GROUP))) as group:
            count = coding.group // 4
            rows = RowReader(b, self.target, coding, self.op.x, self.op.x_stride, group)
            readers = {panel: GroupReader(b, self.target, form, self._panel(panel), group) for panel in self.panels}
            fetch = self._fetcher(form, group)
            for half in range(QUADS // count):
                dots = {
                    (row, panel): DotProduct(b, self.target, coding, partial(rows.start, row, half))
                    for row, panel in self.sums
                }
                for first in range(half * count, (half + 1) * count, step):
                    quads = range(first, first + step)
                    rows.load_ahead(self.rows, first)
                    with self._apart(group, first):
                        fetch(quads)
                        weights = {(panel, i): reader.quad(i) for i in quads for panel, reader in readers.items()}
                        for row, quad in itertools.product(self.rows, quads):
                            if row and self.target.splits_signs(coding):
                                # Read again, as operands of the xor. That leaves their registers for more sums.
                                b.fence("acquire", "singlethread")
                                weights = {(panel, quad): reader.quad(quad) for panel, reader in readers.items()}
                            x = rows.quad(row, quad)
                            for panel in self.panels:
                                dots[row, panel].add(weights[panel, quad], *x)
                with self._apart(group, QUADS + half) if count < QUADS else contextlib.nullcontext():
                    for panel, reader in readers.items():
                        factors = reader.factors()
                        for row in self.rows:
                            self._add(row, panel, rows.scaled(row, dots[row, panel].total()), factors[half])
                            if coding.offset:
                                self._add(row, panel, rows.total(row), factors[1])

    def _keep_sums_in_memory(self) -> None:
        """By letting their addresses escape. LLVM would spill the integer sums instead, which are far busier."""
        for total in self.sums.values():
            self.b.asm(ir.FunctionType(ir.VoidType(), [total.type]), "", "r", [total], side_effect=True)

    def _apart(self, group: Any, step: int) -> contextlib.AbstractContextManager[None]:
        """Under a condition that always holds."""
        return self._in_order(self.b.icmp_signed("!=", self.op.depth, self.b.not_(self.b.add(group, I64(step)))))

    def _fetcher(self, form: Coding | Unpacked, group: Any) -> Callable[[range], None]:
        """Spreads a group's prefetches over its quads, in rising order, or the processor's own loses the stream."""
        b, stride = self.b, self.op.line_stride if isinstance(form, Unpacked) else None
        size = UNPACKED_FETCHES * LINE_BYTES if isinstance(form, Unpacked) else group_bytes(form)
        count = -(-size // LINE_BYTES)
        offset = emit_variable(b, I64)
        b.store(self._ahead(b.udiv(b.mul(group, I64(size)), I64(LINE_BYTES))), offset)

        def fetch(quads: range) -> None:
            for _ in (line for line in range(count) if line * QUADS // count in quads):
                for panel in self.panels:
                    self._prefetch(panel, b.load(offset), stride)
                b.store(b.add(b.load(offset), self.op.ahead_stride), offset)

        return fetch

    def finish(self) -> None:
        for (row, panel), total in self.sums.items():
            emit_store(self.b, self._cell(self.op.out, self.op.out_stride, row, panel), self.b.load(total))

    @contextlib.contextmanager
    def over_pieces(self) -> Iterator[None]:
        """Read `panels` as a table of `depth` pieces, each an address, a depth, a place in x and `ahead`."""
        b, whole = self.b, self.op
        with emit_loop(b, whole.depth) as index:
            piece = b.gep(b.bitcast(whole.panels, I64.as_pointer()), [b.mul(index, I64(PIECE_WORDS))])
            address, depth, place, ahead = (b.load(b.gep(piece, [I64(word)])) for word in range(PIECE_WORDS))
            panels, x = b.inttoptr(address, BYTES), b.gep(whole.x, [place])
            self.op = whole._replace(panels=panels, depth=depth, x=x, ahead=ahead)
            yield
        self.op = whole


def emit_tiles(
    b: Any, target: Target, op: Operands, storage: int, rows: int, panels: int, pieced: bool = False
) -> None:
    width = shape_for(target, storage).width(rows, panels)
    for first in range(0, panels, width):
        tile = _Tile(b, target, op, rows, range(first, first + width))
        with tile.over_pieces() if pieced else contextlib.nullcontext():
            tile.add_codes(form) if (form := form_of(storage)) else tile.add_floats(storage)
        tile.finish()


def max_rows(storage: int, panels: int = 1) -> int:
    """Four panels or more are only for tiles that take them all at once."""
    return shape_for(HOST, storage).most_rows(panels if panels >= 4 else 1)


MAX_ROWS = max_rows(FLOAT32)


def _multiplier(pieced: bool) -> Callable[..., Any]:
    def multiply(
        _: Any, storage: Any, panels: Any, rows: Any, depth: Any, x: Any, weights: Any, ahead: Any, start: Any, out: Any
    ) -> Any:
        """`storage` and `panels` are constants. The tuples hold the `Operands` in order, each with its strides."""
        stored, width = storage.literal_value, panels.literal_value

        def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
            op = Operands(args[3], *(field for group in args[4:] for field in members(b, group)))
            op = op._replace(panels=b.bitcast(op.panels, BYTES))
            for count in cases(b, args[2], range(1, max_rows(stored, width) + 1)):
                emit_tiles(b, HOST, op, stored, count, width, pieced)

        floats, integer = PointerType(types.float32), types.int64
        strided, layout = types.Tuple((floats, integer)), types.Tuple((floats, integer, integer))
        operands = (integer, integer, strided, layout, types.UniTuple(integer, 2), strided, layout)
        return types.void(storage, panels, *operands), emit

    return primitive(multiply, constants=True)


multiply, multiply_pieces = _multiplier(pieced=False), _multiplier(pieced=True)
