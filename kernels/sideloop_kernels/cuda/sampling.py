"""The rules of `cpu/sampling.py`, with every setting read from memory, so that one CUDA graph serves all requests.

`records` is float64 [1 + rows, FIELDS], which holds addresses exactly. Its first value is the number of live rows.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .tiling import LAUNCH_OPTIONS, power_of_two

NOT_FINITE, NONE_ALLOWED = -1, -2  # in place of a token
_BLOCK, _WARPS = 4096, 16


class Record(NamedTuple):
    sharpness: float  # 1 / temperature, or 0 to take the likeliest
    top_k: int  # 0 is off
    top_p: float
    floor: float  # min-p, and above 0
    chance: float
    forced: int  # or -1
    mask: int  # the address of a bit for each token, or 0
    biased: int  # of int64 tokens
    biases: int  # of float64s
    num_biased: int
    history: int  # of int64 tokens
    history_length: int
    prompt_length: int
    carried: int  # the place in `sampled` of the history's last token, or -1
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float


FIELDS = len(Record._fields)
_FIELDS, _LARGEST = tl.constexpr(FIELDS), tl.constexpr(1e38)
_NOT_FINITE, _NONE_ALLOWED = tl.constexpr(NOT_FINITE), tl.constexpr(NONE_ALLOWED)
_SHARPNESS, _TOP_K, _TOP_P, _FLOOR, _CHANCE, _FORCED, _MASK, _BIASED, _BIASES = map(tl.constexpr, range(9))
_NUM_BIASED, _HISTORY, _LENGTH, _PROMPT, _CARRIED, _REPETITION, _FREQUENCY, _PRESENCE = map(tl.constexpr, range(9, 17))
_PAST_ONE = tl.constexpr(0x3F800001)  # the bits of the first float above 1. Positive floats sort as their bits do


@triton.jit
def _integer(field: tl.tensor) -> tl.tensor:
    return tl.load(field).to(tl.int32)


@triton.jit
def _real(field: tl.tensor) -> tl.tensor:
    return tl.load(field).to(tl.float32)


@triton.jit
def _address(field: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return tl.load(field).to(tl.int64).to(tl.pointer_type(dtype))


@triton.jit
def _history(record: tl.tensor, sampled: tl.tensor, places: tl.tensor) -> tl.tensor:
    length, carried = _integer(record + _LENGTH), _integer(record + _CARRIED)
    tokens = tl.load(_address(record + _HISTORY, tl.int64) + places, mask=places < length, other=0)
    last = tl.maximum(tl.load(sampled + tl.maximum(carried, 0)), 0)
    return tl.where((carried >= 0) & (places == length - 1), last, tokens)


@triton.jit
def _penalize(logits: tl.tensor, counts: tl.tensor, record: tl.tensor, sampled: tl.tensor, BLOCK: tl.constexpr) -> None:
    length, lanes = _integer(record + _LENGTH), tl.arange(0, BLOCK)
    for start in range(0, length, BLOCK):
        tl.store(counts + _history(record, sampled, start + lanes), 0, mask=start + lanes < length)
    tl.debug_barrier()
    for start in range(_integer(record + _PROMPT), length, BLOCK):
        tl.atomic_add(counts + _history(record, sampled, start + lanes), 1, mask=start + lanes < length, sem="relaxed")
    tl.debug_barrier()
    repetition = _real(record + _REPETITION)
    for start in range(0, length, BLOCK):
        tokens, live = _history(record, sampled, start + lanes), start + lanes < length
        count = tl.atomic_xchg(counts + tokens, -1, mask=live, sem="relaxed")  # only one use of a token gets it
        own = live & (count >= 0)
        before = tl.load(logits + tokens, mask=own, other=0.0)
        after = tl.where(before > 0, before / repetition, before * repetition)
        after -= _real(record + _FREQUENCY) * count + tl.where(count > 0, _real(record + _PRESENCE), 0.0)
        after = tl.minimum(tl.maximum(after, -_LARGEST), _LARGEST)
        tl.store(logits + tokens, after, mask=own & (tl.abs(before) < float("inf")))


@triton.jit
def adjust_kernel(
    logits: tl.tensor,
    scratch: tl.tensor,
    records: tl.tensor,
    sampled: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Masks, biases and penalties, in place. Whatever is NaN or too large stays so, for `choose_kernel` to report."""
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    if row >= _integer(records):
        return
    record = records + (row + 1) * _FIELDS
    logits += row * SIZE
    if tl.load(record + _MASK) != 0:
        for start in range(0, SIZE, BLOCK):
            tokens = start + lanes
            bits = tl.load(_address(record + _MASK, tl.int32) + tokens // 32, mask=tokens < SIZE, other=-1)
            banned = ((bits >> (tokens % 32)) & 1) == 0
            is_finite = tl.load(logits + tokens, mask=banned & (tokens < SIZE), other=float("inf")) < float("inf")
            tl.store(logits + tokens, float("-inf"), mask=is_finite)
    tl.debug_barrier()
    count = _integer(record + _NUM_BIASED)
    for first in range(0, count, BLOCK):
        live = first + lanes < count
        biased = tl.load(_address(record + _BIASED, tl.int64) + first + lanes, mask=live, other=0)
        biases = tl.load(_address(record + _BIASES, tl.float64) + first + lanes, mask=live, other=0.0)
        before = tl.load(logits + biased, mask=live, other=0.0)
        after = tl.minimum(before + biases.to(tl.float32), _LARGEST)
        tl.store(logits + biased, after, mask=live & (before < float("inf")))
    tl.debug_barrier()
    _penalize(logits, scratch + row * SIZE, record, sampled, BLOCK)


@triton.jit
def _weigh(x: tl.tensor, peak: tl.tensor, sharpness: tl.tensor) -> tl.tensor:
    return tl.exp((x - peak) * sharpness)


@triton.jit
def _candidates(
    logits: tl.tensor, listed: tl.tensor, places: tl.tensor, count: tl.tensor, peak: tl.tensor, sharpness: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    tokens = tl.load(listed + places, mask=places < count, other=0)
    return tokens, _weigh(tl.load(logits + tokens, mask=places < count, other=float("-inf")), peak, sharpness)


@triton.jit
def _measure(
    logits: tl.tensor,
    listed: tl.tensor,
    count: tl.tensor,
    peak: tl.tensor,
    sharpness: tl.tensor,
    floor: tl.tensor,
    BY_WEIGHT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The number, or the total weight, of the candidates that weigh at least `floor`."""
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, count, BLOCK):
        _, weights = _candidates(logits, listed, start + tl.arange(0, BLOCK), count, peak, sharpness)
        sums += tl.where(weights >= floor, weights if BY_WEIGHT else 1.0, 0.0)
    return tl.sum(sums, 0)


@triton.jit
def _raise_floor(
    logits: tl.tensor,
    listed: tl.tensor,
    count: tl.tensor,
    peak: tl.tensor,
    sharpness: tl.tensor,
    floor: tl.tensor,
    needed: tl.tensor,
    BY_WEIGHT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """As far as leaves the measure that is needed. It finds one bit at each turn, and sorts nothing."""
    low, high = floor.to(tl.int32, bitcast=True), tl.full([], _PAST_ONE, tl.int32)
    while high - low > 1:
        middle = (low + high) // 2
        trial = middle.to(tl.float32, bitcast=True)
        is_enough = _measure(logits, listed, count, peak, sharpness, trial, BY_WEIGHT, BLOCK) >= needed
        low, high = tl.where(is_enough, middle, low), tl.where(is_enough, high, middle)
    return low.to(tl.float32, bitcast=True)


@triton.jit
def _draw(
    logits: tl.tensor,
    listed: tl.tensor,
    record: tl.tensor,
    peak: tl.tensor,
    lane_peaks: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """One pass lists the few tokens that top-k or top-p may keep, in order, and the rest works on that list."""
    sharpness, floor, lanes = _real(record + _SHARPNESS), _real(record + _FLOOR), tl.arange(0, BLOCK)
    top_k, top_p = _integer(record + _TOP_K), _real(record + _TOP_P)
    cut = tl.maximum(floor, (1 - top_p) / SIZE)  # all the tokens below this weigh less than top-p leaves out
    if top_k > 0:  # the k-th best token is no worse than the best of the k-th best lane
        lane_weights, bits = _weigh(lane_peaks, peak, sharpness), tl.zeros([], tl.int32)
        for bit in range(29, 17, -1):
            trial = bits | (1 << bit)
            is_enough = tl.sum((lane_weights >= trial.to(tl.float32, bitcast=True)).to(tl.int32), 0) >= top_k
            bits = tl.where(is_enough, trial, bits)
        cut = tl.maximum(floor, bits.to(tl.float32, bitcast=True))

    count, sums = tl.zeros([], tl.int32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, SIZE, BLOCK):
        x = tl.load(logits + start + lanes, mask=start + lanes < SIZE, other=float("-inf"))
        weights = _weigh(x, peak, sharpness)
        kept = (weights >= cut).to(tl.int32)
        tl.store(listed + count + tl.cumsum(kept, 0) - 1, start + lanes, mask=kept > 0)
        count += tl.sum(kept, 0)
        sums += tl.where(weights >= floor, weights, 0.0)
    tl.debug_barrier()

    total = tl.sum(sums, 0)
    if top_k > 0:
        cut = _raise_floor(logits, listed, count, peak, sharpness, cut, top_k, False, BLOCK)
        total = _measure(logits, listed, count, peak, sharpness, cut, True, BLOCK)
    if top_p < 1:
        cut = _raise_floor(logits, listed, count, peak, sharpness, cut, top_p * total, True, BLOCK)
        total = _measure(logits, listed, count, peak, sharpness, cut, True, BLOCK)

    target, reached = _real(record + _CHANCE) * total, tl.zeros([], tl.float32)
    first, last = tl.full([], SIZE, tl.int32), tl.zeros([], tl.int32)
    for place in range(0, count, BLOCK):
        tokens, shares = _candidates(logits, listed, place + lanes, count, peak, sharpness)
        shares = tl.where(shares >= cut, shares, 0.0)
        is_past = (shares > 0) & (reached + tl.cumsum(shares, 0) > target)
        first = tl.minimum(first, tl.min(tl.where(is_past, tokens, SIZE), 0))
        last = tl.maximum(last, tl.max(tl.where(shares > 0, tokens, 0), 0))
        reached += tl.sum(shares, 0)
    return tl.minimum(first, last)  # the last, if rounding left the sum short of the target


@triton.jit
def choose_kernel(
    logits: tl.tensor,
    scratch: tl.tensor,
    records: tl.tensor,
    sampled: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    if row >= _integer(records):
        return
    record = records + (row + 1) * _FIELDS
    logits += row * SIZE
    peaks, places = tl.full([BLOCK], float("-inf"), tl.float32), tl.zeros([BLOCK], tl.int32)
    for start in range(0, SIZE, BLOCK):
        x = tl.load(logits + start + lanes, mask=start + lanes < SIZE, other=float("-inf"))
        x = tl.where(x == x, x, float("inf"))
        places, peaks = tl.where(x > peaks, start + lanes, places), tl.maximum(x, peaks)
    peak, forced = tl.max(peaks, 0), _integer(record + _FORCED)
    token = tl.where(forced < 0, tl.min(tl.where(peaks == peak, places, SIZE), 0), forced)
    if (_real(record + _SHARPNESS) > 0) & (forced < 0) & (tl.abs(peak) < float("inf")):
        token = _draw(logits, scratch + row * SIZE, record, peak, peaks, SIZE, BLOCK)
    token = tl.where(peak == float("inf"), _NOT_FINITE, tl.where(peak == float("-inf"), _NONE_ALLOWED, token))
    tl.store(sampled + row, token)


def sample(logits: Tensor, records: Tensor, sampled: Tensor) -> None:
    """Write a token for each live row of `logits` to `sampled`, which until then holds those of the step before."""
    count, size = logits.shape
    adjusted = logits.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    scratch = torch.empty_like(adjusted, dtype=torch.int32)
    # No fewer lanes than threads, since two threads that shared a lane could both apply its bias.
    block = min(_BLOCK, max(32 * _WARPS, power_of_two(size)))
    with torch.cuda.device_of(logits):
        for kernel in (adjust_kernel, choose_kernel):
            kernel[(count,)](adjusted, scratch, records, sampled, size, block, num_warps=_WARPS, **LAUNCH_OPTIONS)


@triton.jit(do_not_specialize=["count"])
def carry_kernel(
    output: tl.tensor, tokens: tl.tensor, sampled: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> None:
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    given = tl.load(tokens + rows, mask=rows < count, other=0)
    carried = tl.load(sampled - 1 - given, mask=given < 0, other=0)
    tl.store(output + rows, tl.maximum(tl.where(given < 0, carried, given), 0), mask=rows < count)


def carry(tokens: Tensor, sampled: Tensor) -> Tensor:
    """A negative token, ~i, stands for `sampled[i]`. One that could not be sampled becomes 0."""
    output = torch.empty_like(tokens)
    with torch.cuda.device_of(tokens):
        carry_kernel[(math.ceil(len(tokens) / 128),)](output, tokens, sampled, len(tokens), 128, **LAUNCH_OPTIONS)
    return output
