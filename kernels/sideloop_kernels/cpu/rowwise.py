"""Norms, activations and caps, a row at a time. Rows are padded with zeros to whole vectors."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .jit import Native
from .pointers import Floats, address_of, read
from .program import KEPT_ROWS, ROWS, SAMPLES, ForwardPass, Phase, phase_arguments, stride_of
from .vectors import LANES, lane_sum, load, maximum, minimum, soft_cap, splat, store, times_sigmoid, whole_vectors

_ROWS_PER_TASK = 4


def _padded(values: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.pad(values, (0, whole_vectors(len(values)) - len(values)))


class _Norm(NamedTuple):
    x: Floats
    x_stride: int
    delta: Floats
    delta_stride: int
    delta_scale: float  # 0 leaves it out
    sum_scale: float
    gain: Floats  # none leaves the norm out
    size: int
    epsilon: float
    over: int
    out: Floats
    out_stride: int


@Native
def norm_kernel(arguments: int, forward: int, first: int, end: int, part: int, scratch: int) -> None:
    a = read(_Norm, arguments, 0)
    for item in range(first, end):
        row = read(ForwardPass, forward, 0).kept_rows[item] if a.over == KEPT_ROWS else item
        x, delta, out = a.x + row * a.x_stride, a.delta + row * a.delta_stride, a.out + item * a.out_stride
        squares = splat(0.0)
        for i in range(0, a.size, LANES):
            value = load(x + i)
            if a.delta_scale:
                value = (value + load(delta + i) * splat(a.delta_scale)) * splat(a.sum_scale)
                store(x + i, value)
            squares = squares + value * value
        scale = splat(1 / math.sqrt(lane_sum(squares) / a.size + a.epsilon))
        for i in range(0, a.size, LANES):
            store(out + i, load(x + i) * scale * load(a.gain + i) if address_of(a.gain) else load(x + i))


class Addend(NamedTuple):
    """x = (x + rows * scale) * sum_scale"""

    rows: NDArray[np.float32]
    scale: float = 1.0
    sum_scale: float = 1.0


def add_and_norm(
    x: NDArray[np.float32],
    addend: Addend | None,
    gain: NDArray[np.float32] | None,
    epsilon: float,
    out: NDArray[np.float32],
    over: int = ROWS,
) -> Phase:
    """Add to x. Then out = rms_norm(x) * gain, or without a gain, x. Over the kept rows, `out` gathers them."""
    delta, delta_scale, sum_scale = addend or Addend(x, 0)
    arguments = phase_arguments(
        _Norm,
        x=x,
        x_stride=stride_of(x),
        delta=delta,
        delta_stride=stride_of(delta),
        delta_scale=delta_scale,
        sum_scale=sum_scale,
        gain=0 if gain is None else _padded(gain),
        size=x.shape[1] if gain is None else len(gain),
        epsilon=epsilon,
        over=over,
        out=out,
        out_stride=stride_of(out),
    )
    return Phase(norm_kernel, arguments, over, _ROWS_PER_TASK)


class _LayerNorm(NamedTuple):
    x: Floats
    x_stride: int
    delta: Floats
    delta_stride: int
    gain: Floats
    bias: Floats
    size: int
    epsilon: float
    out: Floats
    out_stride: int


@Native
def layer_norm_kernel(arguments: int, forward: int, first: int, end: int, part: int, scratch: int) -> None:
    a = read(_LayerNorm, arguments, 0)
    whole = a.size // LANES * LANES
    for row in range(first, end):
        x, delta, out = a.x + row * a.x_stride, a.delta + row * a.delta_stride, a.out + row * a.out_stride
        total, squares = splat(0.0), splat(0.0)
        for i in range(0, a.size, LANES):
            value = load(x + i) + load(delta + i)
            store(x + i, value)
            total = total + value
        mean = lane_sum(total) / a.size
        for i in range(0, whole, LANES):
            value = load(x + i) - splat(mean)
            squares = squares + value * value
        rest = 0.0
        for i in range(whole, a.size):  # one by one, since the padding is no longer zero once it is centred
            rest += (x[i] - mean) * (x[i] - mean)
        scale = splat(1 / math.sqrt((lane_sum(squares) + rest) / a.size + a.epsilon))
        for i in range(0, a.size, LANES):
            store(out + i, (load(x + i) - splat(mean)) * scale * load(a.gain + i) + load(a.bias + i))


def add_and_layer_norm(
    x: NDArray[np.float32],
    delta: NDArray[np.float32],
    gain: NDArray[np.float32],
    bias: NDArray[np.float32],
    epsilon: float,
    out: NDArray[np.float32],
) -> Phase:
    """Add `delta` to x. Then out = (x - its mean) / its deviation * gain + bias."""
    arguments = phase_arguments(
        _LayerNorm,
        x=x,
        x_stride=stride_of(x),
        delta=delta,
        delta_stride=stride_of(delta),
        gain=_padded(gain),
        bias=_padded(bias),
        size=len(gain),
        epsilon=epsilon,
        out=out,
        out_stride=stride_of(out),
    )
    return Phase(layer_norm_kernel, arguments, ROWS, _ROWS_PER_TASK)


class _Activate(NamedTuple):
    gates: Floats
    gates_stride: int
    ups: Floats  # or none
    ups_stride: int
    size: int
    slope: float
    cubic: float
    shift: float
    limit: float
    out: Floats
    out_stride: int


@Native
def activate_kernel(arguments: int, forward: int, first: int, end: int, part: int, scratch: int) -> None:
    a = read(_Activate, arguments, 0)
    for row in range(first, end):
        gates, ups, out = a.gates + row * a.gates_stride, a.ups + row * a.ups_stride, a.out + row * a.out_stride
        for i in range(0, a.size, LANES):
            gate = minimum(splat(a.limit), load(gates + i))
            value = times_sigmoid(gate, gate * (splat(a.slope) + splat(a.cubic) * gate * gate))
            if address_of(a.ups):
                up = maximum(splat(-a.limit), minimum(splat(a.limit), load(ups + i))) + splat(a.shift)
                value = value * up
            store(out + i, value)


def activate(
    gates: NDArray[np.float32],
    ups: NDArray[np.float32] | None,
    out: NDArray[np.float32],
    over: int = ROWS,
    *,
    slope: float = 1.0,
    cubic: float = 0.0,
    shift: float = 0.0,
    limit: float = math.inf,
) -> Phase:
    """`reference.activate`, over the columns of `gates`. By default it is SwiGLU, and without `ups`, SiLU."""
    arguments = phase_arguments(
        _Activate,
        gates=gates,
        gates_stride=stride_of(gates),
        ups=0 if ups is None else ups,
        ups_stride=0 if ups is None else stride_of(ups),
        size=gates.shape[1],
        slope=slope,
        cubic=cubic,
        shift=shift,
        limit=limit,
        out=out,
        out_stride=stride_of(out),
    )
    return Phase(activate_kernel, arguments, over, _ROWS_PER_TASK)


class _Cap(NamedTuple):
    logits: Floats
    stride: int
    cap: float


@Native
def cap_kernel(arguments: int, forward: int, index: int, end_index: int, part: int, scratch: int) -> None:
    a = read(_Cap, arguments, 0)
    soft_cap(a.logits + index * a.stride, a.stride, a.cap)


def cap_logits(logits: NDArray[np.float32], cap: float) -> Phase:
    return Phase(cap_kernel, phase_arguments(_Cap, logits=logits, stride=stride_of(logits), cap=cap), SAMPLES, 1)
