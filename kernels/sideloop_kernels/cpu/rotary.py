"""From projections to the cache: q/k norm, rotary positions, and the write of keys and values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .attention import Heads, LayerCache
from .jit import Native, helper
from .panels import store_float16
from .pointers import Floats, address_of, as_floats, as_halves, read
from .program import ROWS, ForwardPass, Phase, phase_arguments
from .vectors import LANES, load, store, whole_vectors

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
    query_stride: int
    key_offset: int
    value_offset: int
    has_keys: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    angles: Floats
    half: int  # of the rotated values of a head, if any
    gains: Floats  # [norms, head_size]
    norms: int
    epsilon: float
    growth: float
    growth_period: int
    cache: int
    windowed: int
    item_bytes: int
    block_bytes: int
    block_size: int


@helper
def _norm(a: _Rotate, x: Floats, kind: int) -> None:
    """`kind` counts through queries, keys and values."""
    if kind < a.norms:
        squares, gain = 0.0, a.gains + kind * a.head_size
        for i in range(a.head_size):
            squares += x[i] * x[i]
        scale = np.float32(1 / math.sqrt(squares / a.head_size + a.epsilon))
        for i in range(a.head_size):
            x[i] = x[i] * scale * gain[i]


@helper
def _rotate(x: Floats, cos: Floats, half: int) -> None:
    upper, sin, whole = x + half, cos + half, half // LANES * LANES
    for i in range(0, whole, LANES):
        low, high, cosines, sines = load(x + i), load(upper + i), load(cos + i), load(sin + i)
        store(x + i, low * cosines - high * sines)
        store(upper + i, high * cosines + low * sines)
    for i in range(whole, half):
        x[i], upper[i] = x[i] * cos[i] - upper[i] * sin[i], upper[i] * cos[i] + x[i] * sin[i]


@helper
def _put(a: _Rotate, x: Floats, address: int, stride: int, scratch: int) -> None:
    if a.item_bytes == 4:
        for i in range(a.head_size):
            as_floats(address)[i * stride] = x[i]
        return
    is_direct = stride == 1 and a.head_size % LANES == 0
    halves = as_halves(address if is_direct else scratch)  # which may hold x, since halves are written behind it
    for i in range(0, a.head_size, LANES):
        store_float16(halves + i, load(x + i))
    if not is_direct:
        for i in range(a.head_size):
            as_halves(address)[i * stride] = halves[i]


@Native
def rotate_kernel(arguments: int, forward: int, first: int, end: int, kv_head: int, scratch: int) -> None:
    a, rows = read(_Rotate, arguments, 0), read(ForwardPass, forward, 0)
    size, group = a.head_size, a.num_heads // a.num_kv_heads
    for row in range(first, end):
        qkv, cos = a.qkv + row * a.stride, a.angles + 2 * row * a.half
        for head in range(kv_head * group, (kv_head + 1) * group):
            query = qkv + head * a.query_stride
            _norm(a, query, 0)
            _rotate(query, cos, a.half)
            if a.growth:
                factor = np.float32(1 + a.growth * math.log(1 + rows.positions[row] // a.growth_period))
                for i in range(size):
                    query[i] *= factor
        if not a.has_keys:
            continue
        block, slot = (rows.window_blocks if a.windowed else rows.blocks)[row], rows.positions[row] % a.block_size
        key, value = qkv + (a.key_offset + kv_head * size), qkv + (a.value_offset + kv_head * size)
        keys = a.cache + block * a.block_bytes + 2 * kv_head * size * a.block_size * a.item_bytes
        normed = as_floats(scratch)
        for i in range(0, size, LANES):  # first, since the value may be the key as it is now
            store(normed + i, load(value + i))
        _norm(a, normed, 2)
        _put(a, normed, keys + (a.block_size + slot) * size * a.item_bytes, 1, scratch)
        _norm(a, key, 1)
        _rotate(key, cos, a.half)
        _put(a, key, keys + slot * a.item_bytes, a.block_size, scratch)


def rotate_and_store(
    qkv: NDArray[np.float32],
    heads: Heads,
    row_angles: NDArray[np.float32],
    gains: Sequence[NDArray[np.float32]],
    epsilon: float,
    cache: LayerCache,
    query_growth: tuple[float, int] | None = None,
) -> Phase:
    """Norm and rotate queries and keys in place, and write keys and values to the cache.

    Queries, keys and values are normed, in that order, for as far as there are `gains`. With a `query_growth` of (rate,
    period), queries are then scaled by 1 + rate * log(1 + position // period).
    """
    growth, growth_period = query_growth or (0, 1)
    arguments = phase_arguments(
        _Rotate,
        qkv=qkv,
        stride=qkv.shape[1],
        query_stride=heads.query_stride,
        key_offset=heads.key_offset,
        value_offset=heads.value_offset,
        has_keys=heads.projected > 1,
        num_heads=heads.count,
        num_kv_heads=heads.kv_count,
        head_size=heads.size,
        angles=row_angles,
        half=row_angles.shape[1] // 2,
        gains=np.array(gains, np.float32),
        norms=len(gains),
        epsilon=epsilon,
        growth=growth,
        growth_period=growth_period,
        **cache.fields(heads),
    )
    scratch = whole_vectors(heads.size)
    return Phase(rotate_kernel, arguments, ROWS, _ROWS_PER_TASK, heads.kv_count, scratch, remembers=heads.projected > 1)
