"""Weights as small codes: one description for every quantized format, and the bytes of its panels.

    weight = scale * multiplier * values[code] + offset * offset_multiplier

A span of weights shares its scale and offset, and a group within it shares the multipliers. A panel holds its spans
in order. Each is a header, with every field's 16 lanes side by side, and then the codes of each 32 depths, four
depths to a lane's word. Eight such lines, or eight multipliers, are folded into as many planes as they have bits.
"""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

LANES = 16
GROUP = 32  # depths that a tile multiplies in integers
# NumPy has no bfloat16, so uint16 carries its bits. An exponent e is 2 ** (e - 128), and a zero z adds -z * scale.
FIELD_TYPES = {"float16": "f2", "bfloat16": "u2", "float32": "f4", "exponent": "u1", "zero": "i1"}


class Coding(NamedTuple):
    values: range | tuple[int, ...]  # 16, 32, 64 or 256 of them, all of which fit a signed byte. A table has 16
    span: int = GROUP
    scale: str = "float16"
    offset: Literal["float16", "zero"] | None = None
    multipliers: range | None = None  # eight of 6 bits, or any number of 8 bits
    group: int = GROUP  # or half of that, with multipliers and no offset

    @property
    def bits(self) -> int:
        return _bits(self.values)

    @property
    def field_bytes(self) -> tuple[int, int, int, int]:
        """For one lane: the scale, the offset, the multipliers and the offset's multipliers."""
        scale, offset = (np.dtype(FIELD_TYPES[kind]).itemsize if kind else 0 for kind in (self.scale, self.offset))
        multipliers = self.span // self.group * _bits(self.multipliers) // 8 if self.multipliers else 0
        return scale, offset, multipliers, multipliers if offset else 0

    @property
    def span_bytes(self) -> int:
        """For one lane."""
        return sum(self.field_bytes) + self.span * self.bits // 8


def _bits(values: range | tuple[int, ...]) -> int:
    return (len(values) - 1).bit_length()


INT8 = Coding(range(-128, 128), scale="bfloat16")


class Coded(NamedTuple):
    """Rows of a matrix. Codes and multipliers are places in the coding's lists."""

    coding: Coding
    codes: NDArray[np.uint8]  # [rows, inputs]
    scales: NDArray[Any]  # [rows, spans]
    offsets: NDArray[Any] | None = None
    multipliers: NDArray[np.uint8] | None = None  # [rows, inputs / group]
    offset_multipliers: NDArray[np.uint8] | None = None

    def floats(self) -> NDArray[np.float32]:
        coding, rows = self.coding, len(self.codes)

        def for_each_group(field: NDArray[Any], multipliers: NDArray[np.uint8] | None) -> NDArray[Any]:
            if coding.multipliers is None or multipliers is None:
                return field[..., None, None]
            own = multipliers.reshape(*field.shape, -1, 1) + np.float32(coding.multipliers.start)
            return np.asarray(field[..., None, None] * own)

        scales = widen(self.scales, coding.scale)
        values = np.array(coding.values, np.float32)[self.codes].reshape(*scales.shape, -1, coding.group)
        values *= for_each_group(scales, self.multipliers)
        if self.offsets is not None:
            offsets = self.offsets.astype(np.float32) * (-scales if coding.offset == "zero" else 1)
            values += for_each_group(offsets, self.offset_multipliers)
        return values.reshape(rows, -1)

    def panels(self, signed_bytes: bool) -> NDArray[np.uint8]:
        """[panels, spans, bytes]. Codes of 8 bits are stored as their values if the target wants `signed_bytes`."""
        coding, spans, count = self.coding, self.scales.shape[1], -(-len(self.codes) // LANES)

        def in_lanes(field: NDArray[Any], items: int) -> NDArray[Any]:
            """[items, panels, runs of so many items, lanes]"""
            if missing := -len(field) % LANES:
                field = np.pad(field, ((0, missing), (0, 0)))
            return np.ascontiguousarray(field.reshape(count, LANES, -1, items).transpose(3, 0, 2, 1))

        fields = [in_lanes(field, 1) for field in (self.scales, self.offsets) if field is not None]
        for field in (self.multipliers, self.offset_multipliers):
            if field is not None and coding.multipliers:
                fields.append(_fold(in_lanes(field, coding.span // coding.group), _bits(coding.multipliers)))
        fields.append(_fold(in_lanes(np.ascontiguousarray(self.codes).view(np.uint32), GROUP // 4), coding.bits))
        if coding.bits == 8 and signed_bytes:
            fields[-1] = fields[-1] ^ np.uint32(0x80808080)
        parts = [np.ascontiguousarray(field.transpose(1, 2, 0, 3)).view(np.uint8) for field in fields]
        return np.concatenate([part.reshape(count, spans, -1) for part in parts], axis=2)


def widen(field: NDArray[Any], kind: str) -> NDArray[np.float32]:
    if kind == "exponent":
        return np.ldexp(np.float32(1), field.astype(np.int32) - 128)
    return (field.astype(np.uint32) << 16).view(np.float32) if kind == "bfloat16" else field.astype(np.float32)


def _fold(items: NDArray[Any], bits: int) -> NDArray[Any]:
    """In each byte, plane k has the low halves of items k and k + 4. The other bits take turns in further planes."""
    if bits == 8:
        return items
    octets, extra = items.view(np.uint32), bits - 4
    low = octets & np.uint32(0x0F0F0F0F) if extra else octets
    planes = [low[:4] | low[4:] << 4]
    if extra:
        high = (octets >> 4 & np.uint32(0x03030303)).reshape(-1, extra, *octets.shape[1:])
        planes.append(np.bitwise_or.reduce([each << turn * extra for turn, each in enumerate(high)]))
    return np.concatenate(planes).view(items.dtype)
