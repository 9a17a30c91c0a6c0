"""Reading a coded panel, 32 depths at a time: bytes to multiply, and the floats that scale their sums."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils, types

from .codings import GROUP, Coding
from .dots import emit_lookup
from .jit import primitive
from .panels import BYTES, HALVES, LINE_BYTES, widen_float16
from .pointers import I32, I64, PointerType
from .target import HOST, Target
from .vectors import FLOATS, LANES, WORDS, constant, emit_load, emit_store

QUADS = GROUP // 4  # lines of bytes in a group
_OCTETS, _OCTET_WORDS = ir.VectorType(ir.IntType(8), LANES), ir.VectorType(I32, LANES // 4)


class Unpacked(NamedTuple):
    """A coding's groups as `unpack` leaves them: a line for each factor, and then the lines of bytes."""

    coding: Coding


_numbered: dict[int, Coding | Unpacked] = {}


def storage_number(form: Coding | Unpacked) -> int:
    """What kernels know it by. Only a plain constant leaves them fit to cache."""
    number = 2**32 + zlib.crc32(repr(form).encode())
    _numbered[number] = form
    return number


def form_of(storage: int) -> Coding | Unpacked | None:
    """None for floats."""
    return _numbered.get(storage)


def num_factors(coding: Coding) -> int:
    """A group's scale, and then its offset or its second half's scale."""
    return 1 + bool(coding.offset or coding.group < GROUP)


def group_bytes(form: Coding | Unpacked) -> int:
    """In a panel, with its share of a header."""
    if isinstance(form, Unpacked):
        return (num_factors(form.coding) + QUADS) * LINE_BYTES
    return form.span_bytes * LANES * GROUP // form.span


def _at(b: Any, pointer: Any, index: Any, stride: int) -> Any:
    return b.gep(pointer, [b.mul(index, I64(stride))])


def _unfold(b: Any, planes: Any, kind: Any, bits: int, item: Any) -> Any:
    """Undo `codings._fold`, for one item."""

    def field(plane: Any, shift: Any, width: int) -> Any:
        words = emit_load(b, _at(b, planes, plane, 4 * kind.count), kind)
        count = b.insert_element(kind(None), b.trunc(shift, I32), I32(0))
        moved = b.lshr(words, b.shuffle_vector(count, count, kind(None)))
        return b.and_(moved, kind([(2**width - 1) * 0x01010101] * kind.count))

    if bits == 8:
        return emit_load(b, _at(b, planes, item, 4 * kind.count), kind)
    low = field(b.and_(item, I64(3)), b.and_(item, I64(4)), 4)
    if not (extra := bits - 4):
        return low
    turn = b.urem(item, I64(extra))
    return b.or_(low, b.shl(field(b.add(turn, I64(4)), b.sub(item, turn), extra), kind([4] * kind.count)))


class GroupReader:
    """Emits the reading of one group of a panel."""

    def __init__(self, b: Any, target: Target, form: Coding | Unpacked, panel: Any, group: Any) -> None:
        self._b, self._target, self._form = b, target, form
        if isinstance(form, Unpacked):
            self._header = _at(b, panel, group, group_bytes(form))
            self._codes = b.gep(self._header, [I64(num_factors(form.coding) * LINE_BYTES)])
            return
        per_span = I64(form.span // GROUP)
        self._header, self._place = (
            _at(b, panel, b.udiv(group, per_span), form.span_bytes * LANES),
            b.urem(group, per_span),
        )
        codes = b.gep(self._header, [I64(sum(form.field_bytes) * LANES)])
        self._codes = _at(b, codes, self._place, form.bits * LINE_BYTES)

    def quad(self, index: int) -> Any:
        """Four depths in each lane's word. Each byte is its value plus the target's zero for this coding."""
        b, form = self._b, self._form
        if isinstance(form, Unpacked):
            return _unfold(b, self._codes, WORDS, 8, I64(index))
        codes = _unfold(b, self._codes, WORDS, form.bits, I64(index))
        if isinstance(form.values, range):
            return codes
        return emit_lookup(b, self._target, [value + self._target.zero(form) for value in form.values], codes)

    def factors(self) -> list[Any]:
        b, form = self._b, self._form
        if isinstance(form, Unpacked):
            return [emit_load(b, b.gep(self._header, [I64(i * LINE_BYTES)])) for i in range(num_factors(form.coding))]
        starts = itertools.accumulate(form.field_bytes[:-1], initial=0)
        scales, offsets, multipliers, offset_multipliers = (b.gep(self._header, [I64(i * LANES)]) for i in starts)
        scale, halves = self._float(scales, form.scale), GROUP // form.group
        places = [b.add(b.mul(self._place, I64(halves)), I64(half)) for half in range(halves)]
        factors = [self._multiplied(form, scale, multipliers, place) for place in places]
        if form.offset == "zero":
            factors.append(b.fmul(b.sitofp(emit_load(b, offsets, _OCTETS), FLOATS), b.fneg(scale)))
        elif form.offset:
            factors.append(self._multiplied(form, self._float(offsets, form.offset), offset_multipliers, self._place))
        return factors

    def _float(self, field: Any, kind: str) -> Any:
        b = self._b
        if kind == "float32":
            return emit_load(b, field)
        if kind == "float16":
            return widen_float16(b, self._target, emit_load(b, field, HALVES))
        if kind == "bfloat16":
            return b.bitcast(b.shl(b.zext(emit_load(b, field, HALVES), WORDS), constant(16, WORDS)), FLOATS)
        exponents, one = b.zext(emit_load(b, field, _OCTETS), WORDS), constant(1, WORDS)
        normal, subnormal = (
            b.shl(b.sub(exponents, one), constant(23, WORDS)),
            b.shl(b.add(exponents, one), constant(21, WORDS)),
        )
        return b.bitcast(b.select(b.icmp_signed(">", exponents, one), normal, subnormal), FLOATS)

    def _multiplied(self, coding: Coding, factor: Any, multipliers: Any, place: Any) -> Any:
        if coding.multipliers is None:
            return factor
        b, bits = self._b, len(coding.multipliers).bit_length() - 1
        places = b.zext(b.bitcast(_unfold(b, multipliers, _OCTET_WORDS, bits, place), _OCTETS), WORDS)
        return b.fmul(factor, b.sitofp(b.add(places, constant(coding.multipliers.start, WORDS)), FLOATS))


def _unpack(_: Any, storage: Any, panel: Any, depth: Any, out: Any) -> Any:
    """Write the `Unpacked` form of `depth` depths, from the start of a span. `storage` is a constant."""
    coding = form_of(storage.literal_value)
    assert isinstance(coding, Coding)

    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        panel, out = b.bitcast(args[1], BYTES), b.bitcast(args[3], BYTES)
        with cgutils.for_range(b, b.udiv(args[2], I64(GROUP))) as loop:
            reader = GroupReader(b, HOST, coding, panel, loop.index)
            lines = [*reader.factors(), *(b.bitcast(reader.quad(index), FLOATS) for index in range(QUADS))]
            for index, line in enumerate(lines):
                emit_store(b, b.gep(_at(b, out, loop.index, len(lines) * LINE_BYTES), [I64(index * LINE_BYTES)]), line)

    floats = PointerType(types.float32)
    return types.void(storage, floats, types.int64, floats), emit


unpack: Callable[..., None] = primitive(_unpack, constants=True)
