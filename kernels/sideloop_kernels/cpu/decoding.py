"""Reading a coded panel, 32 depths at a time: bytes to multiply, and the floats that scale their sums."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types

from .codings import GROUP, Coding
from .dots import emit_lookup
from .emitting import emit_loop, emit_variable
from .jit import primitive
from .panels import HALVES, LINE_BYTES, widen_float16
from .pointers import BYTES, I32, I64, PointerType
from .target import HOST, Target
from .vectors import FLOATS, LANES, WORDS, constant, emit_load, emit_store

QUADS = GROUP // 4  # lines of bytes in a group
_OCTETS, _PAIR_WORDS = ir.VectorType(ir.IntType(8), LANES), ir.VectorType(I32, LANES // 2)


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


def _unfold(b: Any, planes: Any, kind: Any, bits: int, item: int, plane_bytes: int = LINE_BYTES) -> Any:
    """Undo `codings._fold`, for one item. A `kind` that is wider than a plane gets the next item too."""

    def load(plane: int) -> Any:
        return emit_load(b, b.gep(planes, [I64(plane * plane_bytes)]), kind)

    def masked(words: Any, mask: int) -> Any:
        return b.and_(words, kind([mask * 0x01010101] * kind.count))

    if bits == 8:
        return load(item)
    if item < 4:
        low = masked(load(item), 15)
    else:  # as bytes, which Arm and GFNI shift with no need of a mask
        octets = ir.VectorType(ir.IntType(8), 4 * kind.count)
        low = b.bitcast(b.lshr(b.bitcast(load(item - 4), octets), octets([4] * octets.count)), kind)
    if not (extra := bits - 4):
        return low
    high, shift = load(4 + item % extra), 4 - item // extra * extra
    high = (b.shl if shift > 0 else b.lshr)(high, kind([abs(shift)] * kind.count))
    return b.or_(low, masked(high, 2**extra - 1 << 4))


class GroupReader:
    """Emits the reading of one group of a panel, in a loop that takes each span's groups in order."""

    def __init__(self, b: Any, target: Target, form: Coding | Unpacked, panel: Any, group: Any) -> None:
        self._b, self._target, self._form = b, target, form
        if isinstance(form, Unpacked):
            self._header = _at(b, panel, group, group_bytes(form))
            self._codes = b.gep(self._header, [I64(num_factors(form.coding) * LINE_BYTES)])
            return
        per_span = I64(form.span // GROUP)
        header, self._place = _at(b, panel, b.udiv(group, per_span), form.span_bytes * LANES), b.urem(group, per_span)
        *fields, codes = (b.gep(header, [I64(i * LANES)]) for i in itertools.accumulate(form.field_bytes, initial=0))
        self._codes = _at(b, codes, self._place, form.bits * LINE_BYTES)
        self._floats, self._multipliers = fields[:2], fields[2:]
        self._kinds = [form.scale, form.offset] if form.offset else [form.scale]
        self._open_span()

    def _open_span(self) -> None:
        """Multipliers take long to unfold, so a span's first group does them all, and leaves them on the stack."""
        b, form = self._b, self._form
        if isinstance(form, Coding) and form.multipliers:
            with b.if_then(b.icmp_signed("==", self._place, I64(0)), likely=False):
                self._keep_header(len(form.multipliers).bit_length() - 1)

    def _keep_header(self, bits: int) -> None:
        b = self._b
        for i, kind in enumerate(self._kinds):
            kept = emit_variable(b, FLOATS)
            emit_store(b, kept, self._float(self._floats[i], kind))
            self._floats[i], self._kinds[i] = kept, "float32"
            if bits < 8:
                places = emit_variable(b, _OCTETS, QUADS)
                for item in range(0, QUADS, 2):
                    pair = _unfold(b, self._multipliers[i], _PAIR_WORDS, bits, item, LANES)
                    b.store(pair, b.bitcast(b.gep(places, [I64(item)]), _PAIR_WORDS.as_pointer()), align=16)
                self._multipliers[i] = places

    def quad(self, index: int) -> Any:
        """Four depths in each lane's word. Each byte is its value plus the target's zero for this coding."""
        b, form = self._b, self._form
        if isinstance(form, Unpacked):
            return _unfold(b, self._codes, WORDS, 8, index)
        codes = _unfold(b, self._codes, WORDS, form.bits, index)
        if isinstance(form.values, range):
            return codes
        return emit_lookup(b, self._target, [value + self._target.zero(form) for value in form.values], codes)

    def factors(self) -> list[Any]:
        b, form = self._b, self._form
        if isinstance(form, Unpacked):
            return [emit_load(b, b.gep(self._header, [I64(i * LINE_BYTES)])) for i in range(num_factors(form.coding))]
        scale, halves = self._float(self._floats[0], self._kinds[0]), GROUP // form.group
        places = [b.add(b.mul(self._place, I64(halves)), I64(half)) for half in range(halves)]
        factors = [self._multiplied(form, scale, self._multipliers[0], place) for place in places]
        if form.offset == "zero":
            factors.append(b.fmul(b.sitofp(emit_load(b, self._floats[1], _OCTETS), FLOATS), b.fneg(scale)))
        elif form.offset:
            offset = self._float(self._floats[1], self._kinds[1])
            factors.append(self._multiplied(form, offset, self._multipliers[1], self._place))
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
        b = self._b
        places = b.zext(emit_load(b, _at(b, b.bitcast(multipliers, BYTES), place, LANES), _OCTETS), WORDS)
        return b.fmul(factor, b.sitofp(b.add(places, constant(coding.multipliers.start, WORDS)), FLOATS))


def _unpack(_: Any, storage: Any, panel: Any, depth: Any, out: Any) -> Any:
    """Write the `Unpacked` form of `depth` depths, from the start of a span. `storage` is a constant."""
    coding = form_of(storage.literal_value)
    assert isinstance(coding, Coding)

    def emit(context: Any, b: Any, signature: Any, args: Any) -> None:
        panel, out = b.bitcast(args[1], BYTES), b.bitcast(args[3], BYTES)
        with emit_loop(b, b.udiv(args[2], I64(GROUP))) as group:
            reader = GroupReader(b, HOST, coding, panel, group)
            lines = [*reader.factors(), *(b.bitcast(reader.quad(index), FLOATS) for index in range(QUADS))]
            for index, line in enumerate(lines):
                emit_store(b, b.gep(_at(b, out, group, len(lines) * LINE_BYTES), [I64(index * LINE_BYTES)]), line)

    floats = PointerType(types.float32)
    return types.void(storage, floats, types.int64, floats), emit


unpack: Callable[..., None] = primitive(_unpack, constants=True)
