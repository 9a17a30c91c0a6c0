"""Kernels that work along one row at a time: RMS norm and SwiGLU. They round where transformers' Llama does."""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from .tiling import LAUNCH_OPTIONS, power_of_two

_SWIGLU_COLUMNS = 1024
_NORM_COLUMNS_PER_WARP = 512


@triton.jit
def apply_gain(unit: tl.tensor, gain: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The end of an RMS norm, which rounds to the model's dtype before and after the gain."""
    return (unit.to(dtype).to(tl.float32) * gain.to(tl.float32)).to(dtype)


@triton.jit
def add_and_norm_kernel(
    output: tl.tensor,
    residual: tl.tensor,
    residual_row_stride: tl.tensor,
    residual_column_stride: tl.tensor,
    delta: tl.tensor,  # or None
    delta_row_stride: tl.tensor,
    delta_column_stride: tl.tensor,
    delta_scale: tl.tensor,
    gain: tl.tensor,  # or None
    epsilon: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, WIDTH).to(tl.int64)
    inside = columns < SIZE
    places = residual + row * residual_row_stride + columns * residual_column_stride
    x = tl.load(places, mask=inside, other=0.0)
    if delta is not None:
        change = tl.load(delta + row * delta_row_stride + columns * delta_column_stride, mask=inside, other=0.0)
        x = (x.to(tl.float32) + change.to(tl.float32) * delta_scale).to(x.dtype)
        tl.debug_barrier()  # several warps may each load an element that one of them then overwrites
        tl.store(places, x, mask=inside)
    if gain is not None:
        wide = x.to(tl.float32)
        unit = wide * tl.rsqrt(tl.sum(wide * wide, 0) / SIZE + epsilon)
        x = apply_gain(unit, tl.load(gain + columns, mask=inside, other=0.0), output.dtype.element_ty)
    tl.store(output + row * SIZE + columns, x.to(output.dtype.element_ty), mask=inside)


def add_and_norm(
    residual: Tensor,
    delta: Tensor | None,
    gain: Tensor | None,
    epsilon: float,
    delta_scale: float = 1.0,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Add `delta` to `residual` [rows, hidden] in place. Return the sum's RMS norm times `gain`, or else the sum."""
    count, size = residual.shape
    output = residual.new_empty(count, size, dtype=dtype)
    width = power_of_two(size)
    with torch.cuda.device_of(residual):
        add_and_norm_kernel[(count,)](
            output,
            residual,
            *residual.stride(),
            delta,
            *((0, 0) if delta is None else delta.stride()),
            float(delta_scale),
            None if gain is None else gain.contiguous(),
            float(epsilon),
            size,
            width,
            num_warps=max(1, min(16, width // _NORM_COLUMNS_PER_WARP)),
            **LAUNCH_OPTIONS,
        )
    return output


@triton.jit
def swiglu_kernel(
    output: tl.tensor,
    gate: tl.tensor,
    gate_row_stride: tl.tensor,
    gate_column_stride: tl.tensor,
    up: tl.tensor,
    up_row_stride: tl.tensor,
    up_column_stride: tl.tensor,
    size: tl.tensor,
    SLOPE: tl.constexpr,
    CUBIC: tl.constexpr,
    SHIFT: tl.constexpr,
    LIMIT: tl.constexpr,  # or None
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < size
    x = tl.load(gate + row * gate_row_stride + columns * gate_column_stride, mask=inside, other=0.0).to(tl.float32)
    y = tl.load(up + row * up_row_stride + columns * up_column_stride, mask=inside, other=0.0).to(tl.float32)
    if LIMIT is not None:
        x, y = tl.where(x > LIMIT, LIMIT, x), tl.where(y > LIMIT, LIMIT, tl.where(y < -LIMIT, -LIMIT, y))
    activated = (x / (1.0 + tl.exp(-x * (SLOPE + CUBIC * x * x)))).to(output.dtype.element_ty).to(tl.float32)
    tl.store(output + row * size + columns, (activated * (y + SHIFT)).to(output.dtype.element_ty), mask=inside)


def swiglu(
    gate: Tensor, up: Tensor, slope: float = 1.0, cubic: float = 0.0, shift: float = 0.0, limit: float = math.inf
) -> Tensor:
    """`silu(gate) * up`, each [rows, size]. The settings make it any of `reference.activate`'s units."""
    unit = float(slope), float(cubic), float(shift), float(limit) if limit < math.inf else None
    count, size = gate.shape
    output = gate.new_empty(count, size)
    with torch.cuda.device_of(gate):
        swiglu_kernel[count, math.ceil(size / _SWIGLU_COLUMNS)](
            output, gate, *gate.stride(), up, *up.stride(), size, *unit, _SWIGLU_COLUMNS, **LAUNCH_OPTIONS
        )
    return output
