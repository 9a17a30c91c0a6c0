"""From GGUF's blocks of quantized weights to codes, with no value changed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sideloop_kernels.cpu.codings import Coded, Coding

from ..bit_fields import FP4_COUNTS, bit_fields

Bytes = NDArray[np.uint8]
_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class BlockType(NamedTuple):
    coding: Coding
    layout: str  # of a block's fields, as NumPy writes a record
    read: Callable[..., tuple[Any, ...]]  # from those fields to a `Coded`'s

    def decode(self, rows: Bytes) -> Coded:
        blocks = rows.view(np.dtype(self.layout))
        fields = self.read(*(np.ascontiguousarray(blocks[name]) for name in blocks.dtype.names or ()))
        by_row: list[Any] = [field if field is None else field.reshape(len(rows), -1) for field in fields]
        return Coded(self.coding, *by_row)


def _five_bits(high: Bytes, low: Bytes) -> Bytes:
    return bit_fields(low, 4, 16) | np.unpackbits(high.reshape(-1), bitorder="little") * np.uint8(16)


def _with_multipliers(codes: Bytes, scale: NDArray[Any], minimum: NDArray[Any], packed: Bytes) -> tuple[Any, ...]:
    """The first four groups' 6-bit multipliers lie whole. The others' are made of the bits that this leaves."""
    words = packed.view(np.uint32)
    fields = [
        np.stack([own & 0x3F3F3F3F, words[..., 2] >> shift & 0x0F0F0F0F | own >> 2 & 0x30303030], -1).view(np.uint8)
        for own, shift in ((words[..., 0], 0), (words[..., 1], 4))
    ]
    return codes, scale, -minimum, *fields


def _q5_k(scale: NDArray[Any], minimum: NDArray[Any], packed: Bytes, high: Bytes, low: Bytes) -> tuple[Any, ...]:
    return _with_multipliers(bit_fields(low, 4, 32) | bit_fields(high, 1, 32) * np.uint8(16), scale, minimum, packed)


def _q6_k(low: Bytes, high: Bytes, multipliers: Bytes, scale: NDArray[Any]) -> tuple[Any, ...]:
    return bit_fields(low, 4, 64) | bit_fields(high, 2, 32) * np.uint8(16), scale, None, multipliers ^ 0x80


def _iq4_xs(scale: NDArray[Any], high: Bytes, low: Bytes, codes: Bytes) -> tuple[Any, ...]:
    return bit_fields(codes, 4, 16), scale, None, bit_fields(low, 4, 1) | bit_fields(high, 2, 1) << 4


def _nibbles(scale: NDArray[Any], codes: Bytes) -> tuple[Any, ...]:
    return bit_fields(codes, 4, 16), scale


def _k(count: int) -> Coding:
    return Coding(range(count), 256, offset="float16", multipliers=range(64))


BLOCK_TYPES = {
    "Q8_0": BlockType(Coding(range(-128, 128)), "f2,32u1", lambda scale, codes: (codes ^ 0x80, scale)),
    "Q4_0": BlockType(Coding(range(-8, 8)), "f2,16u1", _nibbles),
    "Q4_1": BlockType(
        Coding(range(16), offset="float16"),
        "f2,f2,16u1",
        lambda scale, offset, codes: (bit_fields(codes, 4, 16), scale, offset),
    ),
    "Q5_0": BlockType(Coding(range(-16, 16)), "f2,4u1,16u1", lambda scale, *codes: (_five_bits(*codes), scale)),
    "Q5_1": BlockType(
        Coding(range(32), offset="float16"),
        "f2,f2,4u1,16u1",
        lambda scale, offset, *codes: (_five_bits(*codes), scale, offset),
    ),
    "Q4_K": BlockType(
        _k(16), "f2,f2,12u1,128u1", lambda *fields: _with_multipliers(bit_fields(fields[3], 4, 32), *fields[:3])
    ),
    "Q5_K": BlockType(_k(32), "f2,f2,12u1,32u1,128u1", _q5_k),
    "Q6_K": BlockType(Coding(range(-32, 32), 256, multipliers=range(-128, 128), group=16), "128u1,64u1,16u1,f2", _q6_k),
    "IQ4_NL": BlockType(Coding(_NONLINEAR), "f2,16u1", _nibbles),
    "IQ4_XS": BlockType(Coding(_NONLINEAR, 256, multipliers=range(-32, 32)), "f2,2u1,4u1,128u1", _iq4_xs),
    "MXFP4": BlockType(Coding(FP4_COUNTS, scale="exponent"), "u1,16u1", _nibbles),
}
