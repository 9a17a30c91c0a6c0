"""Choosing each token's experts, and adding up what they give. Nothing here tells the host which they are."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import torch
import triton
import triton.language as tl
from torch import Tensor

from .tiling import LAUNCH_OPTIONS, power_of_two

_COLUMNS = 1024


@dataclass(frozen=True)
class Choices:
    experts: Tensor  # [tokens * chosen], each token's from its best down
    weights: Tensor  # [tokens, chosen], float32
    count: int  # of experts in all

    @cached_property
    def grouped(self) -> tuple[Tensor, Tensor]:
        """The choices in the order of their experts, and where each expert's start: [count + 1]."""
        experts, places = self.experts.sort()
        return places, torch.searchsorted(experts, torch.arange(self.count + 1, device=experts.device))


@triton.jit
def route_kernel(
    experts: tl.tensor,
    weights: tl.tensor,
    scores: tl.tensor,
    stride: tl.tensor,
    scales: tl.tensor,  # or None
    RENORMALISED: tl.constexpr,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHOSEN: tl.constexpr,
) -> None:
    row, numbers = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    x = tl.load(scores + row * stride + numbers, mask=numbers < COUNT, other=float("-inf")).to(tl.float32)
    shares = tl.exp(x - tl.max(x, 0))
    # A choice is an address, so even scores that are not finite must give distinct and real experts.
    left = tl.where(numbers < COUNT, tl.where(x > -1e38, x, -1e38), float("-inf"))
    ranks = tl.full([WIDTH], CHOSEN, tl.int32)
    for rank in range(CHOSEN):
        is_best = numbers == tl.argmax(left, 0)
        ranks, left = tl.where(is_best, rank, ranks), tl.where(is_best, float("-inf"), left)
    taken = ranks < CHOSEN
    shares /= tl.sum(tl.where(taken, shares, 0.0) if RENORMALISED else shares, 0)
    if scales is not None:
        shares *= tl.load(scales + numbers, mask=taken, other=0.0)
    tl.store(experts + row * CHOSEN + ranks, numbers, mask=taken)
    tl.store(weights + row * CHOSEN + ranks, shares, mask=taken)


def route(scores: Tensor, chosen: int, renormalised: bool, scales: Tensor | None = None) -> Choices:
    """From `scores` [tokens, experts], whose rows are contiguous."""
    tokens, count = scores.shape
    experts = scores.new_empty(tokens * chosen, dtype=torch.int64)
    weights = scores.new_empty(tokens, chosen, dtype=torch.float32)
    with torch.cuda.device_of(scores):
        route_kernel[(tokens,)](
            *(experts, weights, scores, scores.stride(0), scales, renormalised, count, power_of_two(count), chosen),
            num_warps=1,
            **LAUNCH_OPTIONS,
        )
    return Choices(experts, weights, count)


@triton.jit
def combine_kernel(
    output: tl.tensor,
    results: tl.tensor,
    stride: tl.tensor,
    weights: tl.tensor,
    size: tl.tensor,
    CHOSEN: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([COLUMNS], tl.float32)
    for rank in tl.static_range(CHOSEN):
        result = tl.load(results + (row * CHOSEN + rank) * stride + columns, mask=columns < size, other=0.0)
        total += result.to(tl.float32) * tl.load(weights + row * CHOSEN + rank)
    tl.store(output + row * size + columns, total.to(output.dtype.element_ty), mask=columns < size)


def combine(results: Tensor, choices: Choices) -> Tensor:
    """The weighted sum of each token's `results` [tokens * chosen, size], in a fixed order."""
    (tokens, chosen), size = choices.weights.shape, results.shape[1]
    output = results.new_empty(tokens, size)
    with torch.cuda.device_of(results):
        combine_kernel[tokens, math.ceil(size / _COLUMNS)](
            output, results, results.stride(0), choices.weights, size, chosen, _COLUMNS, **LAUNCH_OPTIONS
        )
    return output
