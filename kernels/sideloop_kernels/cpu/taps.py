"""Reading, adding to and replacing the residual stream between blocks, for only the rows that ask."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .jit import Native, helper
from .pointers import Floats, Ints, address_of, as_doubles, as_floats, read
from .program import TAPS, ForwardPass, Phase, phase_arguments, stride_of
from .rowwise import Addend


class Tap(NamedTuple):
    """Consecutive rows of one sequence."""

    first_row: int
    end_row: int
    vectors: Ints  # [layers] or none: the address of what to add to each row, or 0
    outs: Ints  # [layers] or none: where the rows from `first_read` on go, or 0
    first_read: int
    pools: int  # each out is one float64 row, to which they are added in order
    final_states: Floats  # or none. In place of the last layer's output, for rows past those of the tokens


class _Tapping(NamedTuple):
    """A block's output is (x + delta * delta_scale) * sum_scale, which the next norm will add up."""

    x: Floats
    x_stride: int
    delta: Floats
    delta_stride: int
    delta_scale: float
    sum_scale: float
    size: int
    layer: int
    is_last: int


@helper
def _tap_row(a: _Tapping, tap: Tap, row: int) -> None:
    x, delta = a.x + row * a.x_stride, a.delta + row * a.delta_stride
    delta_scale, sum_scale = np.float32(a.delta_scale), np.float32(a.sum_scale)
    if address_of(tap.final_states) and a.is_last:
        for i in range(a.size):
            x[i], delta[i] = tap.final_states[(row - tap.first_row) * a.size + i] / sum_scale, np.float32(0)
    if address_of(tap.vectors) and tap.vectors[a.layer]:
        vector = as_floats(tap.vectors[a.layer])
        for i in range(a.size):
            x[i] = x[i] + vector[i] / sum_scale
    if address_of(tap.outs) and tap.outs[a.layer] and row >= tap.first_read:
        total, out = as_doubles(tap.outs[a.layer]), as_floats(tap.outs[a.layer]) + (row - tap.first_read) * a.size
        for i in range(a.size):
            value = (x[i] + delta[i] * delta_scale) * sum_scale
            if tap.pools:
                total[i] = total[i] + value
            else:
                out[i] = value


@Native
def tap_kernel(arguments: int, forward: int, first: int, end: int, part: int, scratch: int) -> None:
    a = read(_Tapping, arguments, 0)
    for index in range(first, end):
        tap = read(Tap, read(ForwardPass, forward, 0).taps, index)
        for row in range(tap.first_row, tap.end_row):
            _tap_row(a, tap, row)


def tap(x: NDArray[np.float32], owed: Addend, size: int, layer: int, *, is_last: bool) -> Phase:
    arguments = phase_arguments(
        _Tapping,
        x=x,
        x_stride=stride_of(x),
        delta=owed.rows,
        delta_stride=stride_of(owed.rows),
        delta_scale=owed.scale,
        sum_scale=owed.sum_scale,
        size=size,
        layer=layer,
        is_last=is_last,
    )
    return Phase(tap_kernel, arguments, TAPS, items_per_task=8)
