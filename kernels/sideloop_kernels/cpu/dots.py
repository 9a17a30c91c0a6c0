"""Sums of four products of bytes in each lane, in the best instructions that a target has. All are exact."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from .codings import Coding
from .emitting import declared, emit_variable
from .pointers import I32
from .target import Target
from .vectors import LANES, WORDS, constant

_I8, _I16 = ir.IntType(8), ir.IntType(16)
_HALVES = ir.VectorType(_I16, 16)


def _call(b: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return b.call(declared(b, signature, f"llvm.{name}"), arguments)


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


def _pairs(b: Any, unsigned: Any, signed: Any) -> Any:
    halves = _call(b, "x86.avx2.pmadd.ub.sw", _HALVES, _as(b, _I8, unsigned), _as(b, _I8, signed))
    return _as(b, I32, halves)


def _add_halves(b: Any, total: Any, halves: Any) -> Any:
    return b.add(total, _call(b, "x86.avx2.pmadd.wd", total.type, _as(b, _I16, halves), _HALVES([1] * 16)))


def _avx2(b: Any, total: Any, weights: Any, sizes: Any, signs: Any) -> Any:
    # The instruction wants one side unsigned, so the weights take x's signs. To invert their bits, unlike to negate
    # them, leaves the multipliers free, and the sum's start makes up the difference. 2 * 128 * 127 does not saturate.
    return _add_halves(b, total, _pairs(b, sizes, b.xor(weights, signs)))


def _dotprod(b: Any, total: Any, weights: Any, x: Any) -> Any:
    return _call(b, "aarch64.neon.sdot.v4i32.v16i8", total.type, total, _as(b, _I8, weights), _as(b, _I8, x))


def _signed_byte(b: Any, words: Any, index: int) -> Any:
    return b.ashr(b.shl(words, constant(24 - 8 * index, WORDS)), constant(24, WORDS))


def _plain(b: Any, total: Any, weights: Any, x: Any) -> Any:
    for index in range(4):
        total = b.add(total, b.mul(_signed_byte(b, weights, index), _signed_byte(b, x, index)))
    return total


_INSTRUCTIONS: dict[str, tuple[int, Callable[..., Any]]] = {
    "avx512vnni": (16, _vnni),
    "avxvnni": (8, _vnni),
    "avx2": (8, _avx2),
    "dotprod": (4, _dotprod),
    "plain": (16, _plain),
}
_SHUFFLES = {
    "avx512vnni": (16, "x86.avx512.pshuf.b.512"),
    "avx2": (8, "x86.avx2.pshuf.b"),
    "aarch64": (4, "aarch64.neon.tbl1.v16i8"),
}


def narrow_run(target: Target, coding: Coding) -> int:
    """AVX2 takes a second instruction to widen its sums. With small weights, so many can first add up in 16 bits."""
    reach = max(coding.values) - min(coding.values)
    room = (2**15 - 1) // (2 * 127 * reach) if target.byte_product == "avx2" and reach < 128 else 0
    return min(coding.group // 4, 2 ** (room.bit_length() - 1)) if room else 0


class DotProduct:
    """Emits the sum over a coding's group, a word at a time. The weights carry the target's zero."""

    def __init__(self, b: Any, target: Target, coding: Coding, start: Callable[[], Any]) -> None:
        self._b, self._target, self._start, self._added = b, target, start, 0
        self._run, self._total, self._halves = (
            narrow_run(target, coding),
            *(emit_variable(b, WORDS) for _ in "ab"),
        )
        self._is_one_run = self._run == coding.group // 4
        # Undefined, or the last group's sums would seem to be in use, and would keep their registers.
        b.store(WORDS(ir.Undefined), self._halves)
        b.store(WORDS(ir.Undefined), self._total)

    def add(self, weights: Any, *x: Any) -> None:
        """`x` is its bytes, or their sizes and their signs if the target splits them."""
        b, earlier = self._b, self._added
        self._added += 1
        if self._added == (self._run or 1) and not self._is_one_run:  # no sooner, or it would hold a register
            b.store(self._start(), self._total)
        if not self._run:
            instruction = _INSTRUCTIONS[self._target.byte_product]
            b.store(_by_register(b, *instruction, b.load(self._total), weights, *x), self._total)
            return
        halves = _by_register(b, 8, _pairs, weights, *x)
        if earlier % self._run:
            halves = _as(b, I32, b.add(_as(b, _I16, b.load(self._halves)), _as(b, _I16, halves)))
        if self._added % self._run == 0 and not self._is_one_run:
            b.store(_by_register(b, 8, _add_halves, b.load(self._total), halves), self._total)
            halves = WORDS(ir.Undefined)
        b.store(halves, self._halves)

    def total(self) -> Any:
        b = self._b
        return (
            _by_register(b, 8, _add_halves, self._start(), b.load(self._halves))
            if self._is_one_run
            else b.load(self._total)
        )


def emit_lookup(b: Any, target: Target, table: list[int], codes: Any) -> Any:
    """Replace each byte, which is below 16, by its entry."""

    def shuffle(b: Any, words: Any) -> Any:
        places = _as(b, _I8, words)
        entries = places.type([entry % 256 for entry in table] * (places.type.count // len(table)))
        if name:
            return _as(b, I32, _call(b, name, places.type, entries, places))
        for lane in range(places.type.count):
            entry = b.extract_element(entries, b.extract_element(places, I32(lane)))
            places = b.insert_element(places, entry, I32(lane))
        return _as(b, I32, places)

    lanes, name = next((way for key, way in _SHUFFLES.items() if key in (*target.features, target.machine)), (4, ""))
    return _by_register(b, lanes, shuffle, codes)
