"""Kernels that work along one row at a time: RMS norm and SwiGLU. Rows are padded with zeros to whole vectors."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .jit import Native
from .pointers import Floats, read
from .program import KEPT_ROWS, ROWS, ForwardPass, Phase, phase_arguments
from .vectors import LANES, exp, lane_sum, load, splat, store, whole_vectors

_ROWS_PER_TASK = 4


class _Norm(NamedTuple):
    residual: Floats
    delta: Floats
    delta_scale: float  # 0 leaves it out
    gain: Floats
    size: int
    stride: int
    epsilon: float
    over: int
    out: Floats


@Native
def norm_kernel(arguments: int, forward: int, first: int, end: int, part: int, scratch: int) -> None:
    a = read(_Norm, arguments, 0)
    for item in range(first, end):
        row = read(ForwardPass, forward, 0).kept_rows[item] if a.over == KEPT_ROWS else item
        x, delta, out = a.residual + row * a.stride, a.delta + row * a.stride, a.out + item * a.stride
        squares = splat(0.0)
        for i in range(0, a.size, LANES):
            value = load(x + i) + load(delta + i) * splat(a.delta_scale) if a.delta_scale else load(x + i)
            store(x + i, value)
            squares = squares + value * value
        scale = splat(1 / math.sqrt(lane_sum(squares) / a.size + a.epsilon))
        for i in range(0, a.size, LANES):
            store(out + i, load(x + i) * scale * load(a.gain + i))


def add_and_norm(
    residual: NDArray[np.float32],
    delta: NDArray[np.float32],
    delta_scale: float,
    gain: NDArray[np.float32],
    epsilon: float,
    out: NDArray[np.float32],
    over: int = ROWS,
) -> Phase:
    """residual += delta * delta_scale; out = rms_norm(residual) * gain. Over the kept rows, `out` gathers them."""
    arguments = phase_arguments(
        _Norm,
        residual=residual,
        delta=delta,
        delta_scale=delta_scale,
        gain=np.pad(gain, (0, whole_vectors(len(gain)) - len(gain))),
        size=len(gain),
        stride=residual.shape[1],
        epsilon=epsilon,
        over=over,
        out=out,
    )
    return Phase(norm_kernel, arguments, over, _ROWS_PER_TASK)


class _SwiGLU(NamedTuple):
    gate_up: Floats
    gate_up_stride: int
    size: int
    out: Floats
    out_stride: int


@Native
def swiglu_kernel(arguments: int, forward: int, first: int, end: int, part: int, scratch: int) -> None:
    a = read(_SwiGLU, arguments, 0)
    for row in range(first, end):
        gates, out = a.gate_up + row * a.gate_up_stride, a.out + row * a.out_stride
        for i in range(0, a.size, LANES):
            gate, up = load(gates + i), load(gates + (a.size + i))
            store(out + i, gate / (splat(1.0) + exp(splat(0.0) - gate)) * up)


def swiglu(gate_up: NDArray[np.float32], size: int, out: NDArray[np.float32]) -> Phase:
    """out = silu(gate) * up, where each row of `gate_up` has `size` gates and then as many ups."""
    arguments = phase_arguments(
        _SwiGLU, gate_up=gate_up, gate_up_stride=gate_up.shape[1], size=size, out=out, out_stride=out.shape[1]
    )
    return Phase(swiglu_kernel, arguments, ROWS, _ROWS_PER_TASK)
