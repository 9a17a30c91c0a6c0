"""From projections to the cache: q/k norm, rotary positions, and the write of keys and values."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .attention import Heads
from .jit import Native, helper
from .pointers import Floats, address_of, read
from .program import ROWS, ForwardPass, Phase, phase_arguments

_ROWS_PER_TASK = 16  # the keys of as many positions share a cache line


class _Angles(NamedTuple):
    frequencies: Floats
    half: int
    scale: float
    out: Floats


@Native
def angles_kernel(arguments: int, forward: int, first: int, end: int, part: int, scratch: int) -> None:
    a, rows = read(_Angles, arguments, 0), read(ForwardPass, forward, 0)
    for row in range(first, end):
        out = a.out + 2 * row * a.half
        for i in range(a.half):
            axis = rows.axes[i] if address_of(rows.axes) else 0
            position = rows.rope_positions[3 * row + axis] if address_of(rows.rope_positions) else rows.positions[row]
            angle = np.float32(position) * a.frequencies[i]  # rounded to float32, as in training
            out[i], out[a.half + i] = math.cos(angle) * a.scale, math.sin(angle) * a.scale


def angles(frequencies: NDArray[np.float32], scale: float, out: NDArray[np.float32]) -> Phase:
    """out[row] = the cosines, then the sines, of the row's position times each frequency."""
    arguments = phase_arguments(_Angles, frequencies=frequencies, half=len(frequencies), scale=scale, out=out)
    return Phase(angles_kernel, arguments, ROWS, _ROWS_PER_TASK)


class _Rotate(NamedTuple):
    qkv: Floats
    stride: int
    key_offset: int
    value_offset: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    angles: Floats
    half: int  # of the rotated values of a head, if any
    gains: Floats  # [2, head_size], for queries and for keys
    has_norm: int
    epsilon: float
    cache: Floats
    block_stride: int
    block_size: int


@helper
def _prepare_head(a: _Rotate, x: Floats, gain: Floats, cos: Floats) -> None:
    if a.has_norm:
        squares = 0.0
        for i in range(a.head_size):
            squares += x[i] * x[i]
        scale = np.float32(1 / math.sqrt(squares / a.head_size + a.epsilon))
        for i in range(a.head_size):
            x[i] = x[i] * scale * gain[i]
    upper, sin = x + a.half, cos + a.half
    for i in range(a.half):
        x[i], upper[i] = x[i] * cos[i] - upper[i] * sin[i], upper[i] * cos[i] + x[i] * sin[i]


@Native
def rotate_kernel(arguments: int, forward: int, first: int, end: int, kv_head: int, scratch: int) -> None:
    a, rows = read(_Rotate, arguments, 0), read(ForwardPass, forward, 0)
    size, group = a.head_size, a.num_heads // a.num_kv_heads
    for row in range(first, end):
        qkv, cos = a.qkv + row * a.stride, a.angles + 2 * row * a.half
        for head in range(kv_head * group, (kv_head + 1) * group):
            _prepare_head(a, qkv + head * size, a.gains, cos)
        slot = rows.positions[row] % a.block_size
        key, value = qkv + (a.key_offset + kv_head * size), qkv + (a.value_offset + kv_head * size)
        _prepare_head(a, key, a.gains + size, cos)
        keys = a.cache + (rows.blocks[row] * a.block_stride + 2 * kv_head * size * a.block_size)
        values = keys + size * a.block_size
        for i in range(size):
            keys[i * a.block_size + slot] = key[i]
        for i in range(size):
            values[slot * size + i] = value[i]


def rotate_and_store(
    qkv: NDArray[np.float32],
    heads: Heads,
    row_angles: NDArray[np.float32],
    gains: NDArray[np.float32] | None,
    epsilon: float,
    cache: NDArray[np.float32],
) -> Phase:
    """Norm and rotate queries and keys in place, then write keys and values to one layer's `cache`."""
    arguments = phase_arguments(
        _Rotate,
        qkv=qkv,
        stride=qkv.shape[1],
        key_offset=heads.key_offset,
        value_offset=heads.value_offset,
        num_heads=heads.count,
        num_kv_heads=heads.kv_count,
        head_size=heads.size,
        angles=row_angles,
        half=row_angles.shape[1] // 2,
        gains=0 if gains is None else gains,
        has_norm=gains is not None,
        epsilon=epsilon,
        cache=cache,
        block_stride=cache.strides[0] // 4,
        block_size=cache.shape[-1] // heads.size,
    )
    return Phase(rotate_kernel, arguments, ROWS, _ROWS_PER_TASK, heads.kv_count)
