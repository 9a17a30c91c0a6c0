"""Choosing each sequence's next token from its logits.

The order is: raw logprobs, allowed and banned tokens, bias, penalties, temperature, min-p, top-k, top-p, draw.
Nothing is sorted. Each filter raises a floor on the tokens' weights, so tokens that tie stay or go together.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .jit import Native, helper
from .pointers import Doubles, Floats, Ints, as_floats, read
from .program import CARRIES, SAMPLES, ForwardPass, Phase, phase_arguments
from .vectors import LANES, exponentiate, lane_max, lane_sum, largest, load, padded, splat, where_at_least

NOT_FINITE, NONE_ALLOWED = -1, -2  # reported in place of a token
_LARGEST_LOGIT = 1e38


class SampleRecord(NamedTuple):
    """How to choose one token, and where to put it."""

    temperature: float  # 0 is greedy
    top_k: int  # 0 is off
    top_p: float
    min_p: float
    seed: int
    completion_index: int
    position: int
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    history: Ints  # the prompt and then the output; empty without penalties
    history_length: int
    prompt_length: int
    allowed: Ints  # empty allows all
    num_allowed: int
    biased: Ints  # a bias of -inf bans a token
    biases: Doubles
    num_biased: int
    mask: Ints  # a bit for each token, from the lowest; 1 allows it
    mask_words: int  # 0 allows all
    forced: int  # the token to report on, or -1 to choose one
    num_logprobs: int  # -1 for none
    logprobs_temperature: float
    out_ids: Ints  # the token, its rank, then the `num_logprobs` likeliest tokens
    out_logprobs: Doubles  # the token's, then those of the likeliest


class _Sampler(NamedTuple):
    logits: Floats
    stride: int
    vocab_size: int


@helper
def _all_finite(logits: Floats, width: int) -> bool:
    poison = splat(0.0)
    for i in range(0, width, LANES):
        poison = poison + load(logits + i) * splat(0.0)
    return not math.isnan(lane_sum(poison))


@helper
def _adjust(s: SampleRecord, raw: Floats, width: int, logits: Floats, counts: Floats) -> None:
    for i in range(width):
        logits[i] = -math.inf if s.num_allowed else raw[i]
    for i in range(s.num_allowed):
        logits[s.allowed[i]] = raw[s.allowed[i]]
    for word in range(s.mask_words):
        bits = s.mask[word]
        if bits != -1:
            for i in range(min(64, width - 64 * word)):
                logits[64 * word + i] = logits[64 * word + i] if bits >> i & 1 else -math.inf
    for i in range(s.num_biased):
        logits[s.biased[i]] = min(logits[s.biased[i]] + s.biases[i], _LARGEST_LOGIT)
    for i in range(s.history_length):
        counts[s.history[i]] = 0
    for i in range(s.prompt_length, s.history_length):
        counts[s.history[i]] += 1
    for i in range(s.history_length):
        token = s.history[i]
        count, logit = counts[token], np.float64(logits[token])
        if count >= 0 and logit > -math.inf:
            logit = logit / s.repetition_penalty if logit > 0 else logit * s.repetition_penalty
            logit -= s.frequency_penalty * count + s.presence_penalty * min(count, 1)
            logits[token] = min(max(logit, -_LARGEST_LOGIT), _LARGEST_LOGIT)
            counts[token] = -1  # done


@helper
def _measure(weights: Floats, width: int, floor: float, by_count: bool) -> float:
    """The number, or the sum, of the weights that reach `floor`."""
    total = splat(0.0)
    for i in range(0, width, LANES):
        weight = load(weights + i)
        total = total + where_at_least(weight, splat(floor), splat(1.0) if by_count else weight)
    result: float = lane_sum(total)
    return result


@helper
def _raise_floor(weights: Floats, width: int, floor: float, needed: float, by_count: bool) -> float:
    """The highest floor that keeps `needed` of the weights, found by bisecting its bits. Weights are at most 1."""
    low, high = np.int64(np.float32(floor).view(np.int32)), np.int64(np.float32(1).view(np.int32))
    while low < high:
        middle = (low + high + 1) // 2
        if _measure(weights, width, np.int32(middle).view(np.float32), by_count) >= needed:  # type: ignore[arg-type]
            low = middle
        else:
            high = middle - 1
    return np.int32(low).view(np.float32)  # type: ignore[return-value]


@helper
def _uniform(seed: int, completion_index: int, position: int) -> float:
    """A number in [0, 1) that depends on these three alone: each is mixed in with SplitMix64's finalizer."""
    state = np.uint64(0)
    for word in (seed, completion_index, position):
        state = (state ^ np.uint64(word)) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state ^= state >> np.uint64(31)
    return float(state >> np.uint64(11)) / 2.0**53


@helper
def _draw(weights: Floats, width: int, floor: float, uniform: float) -> int:
    total = 0.0
    for i in range(0, width, LANES):
        total += lane_sum(where_at_least(load(weights + i), splat(floor), load(weights + i)))
    left, chosen = uniform * total, 0
    for i in range(0, width, LANES):
        if lane_max(load(weights + i)) >= floor:
            for token in range(i, i + LANES):
                if weights[token] >= floor:
                    left, chosen = left - weights[token], token
                    if left < 0:
                        return chosen
    return chosen  # rounding left a sliver, which goes to the last candidate


@helper
def _choose(s: SampleRecord, logits: Floats, width: int, weights: Floats) -> int:
    peak = largest(logits, width)
    if peak == -math.inf:
        return NONE_ALLOWED
    if s.temperature == 0:
        token = 0
        while logits[token] != peak:
            token += 1
        return token
    exponentiate(logits, width, peak, min(max(1 / s.temperature, 1e-30), 1e30), weights)
    floor = max(s.min_p, 1e-35)  # below any weight but zero
    if s.top_k:
        floor = _raise_floor(weights, width, floor, float(s.top_k), True)
    if s.top_p < 1:
        floor = _raise_floor(weights, width, floor, s.top_p * _measure(weights, width, floor, False), False)
    return _draw(weights, width, np.float32(floor), _uniform(s.seed, s.completion_index, s.position))  # type: ignore[arg-type]


@helper
def _report_logprobs(s: SampleRecord, raw: Floats, vocab_size: int, chosen: int, spare: Floats) -> None:
    width = padded(vocab_size)
    peak, sharpness = largest(raw, width), 1 / s.logprobs_temperature
    log_total = peak * sharpness + math.log(np.float64(exponentiate(raw, width, peak, sharpness, spare)))
    top, kept, rank = s.out_ids + 2, 0, 1
    for token in range(vocab_size):
        logit = raw[token]
        rank += logit > raw[chosen] or (logit == raw[chosen] and token < chosen)
        if kept < s.num_logprobs or (kept > 0 and logit > raw[top[kept - 1]]):
            kept = min(kept + 1, s.num_logprobs)
            place = kept - 1
            while place > 0 and raw[top[place - 1]] < logit:
                top[place] = top[place - 1]
                place -= 1
            top[place] = token
    s.out_ids[1], s.out_logprobs[0] = rank, raw[chosen] * sharpness - log_total
    for i in range(kept):
        s.out_logprobs[1 + i] = raw[top[i]] * sharpness - log_total


@Native
def sample_kernel(arguments: int, forward: int, index: int, end_index: int, part: int, scratch: int) -> None:
    a, s = read(_Sampler, arguments, 0), read(SampleRecord, read(ForwardPass, forward, 0).samples, index)
    raw, width = a.logits + index * a.stride, padded(a.vocab_size)
    if not _all_finite(raw, width):
        s.out_ids[0] = NOT_FINITE
        return
    for i in range(a.vocab_size, width):
        raw[i] = -math.inf
    logits, spare = raw, as_floats(scratch)
    if s.num_allowed or s.num_biased or s.history_length or s.mask_words:
        logits = spare + width
        _adjust(s, raw, width, logits, spare)
    token = s.forced if s.forced >= 0 else _choose(s, logits, width, spare)
    s.out_ids[0] = token
    if token >= 0 and s.num_logprobs >= 0:
        _report_logprobs(s, raw, a.vocab_size, token, spare)


def sample(logits: NDArray[np.float32], vocab_size: int) -> Phase:
    """Carry out each of the pass's `SampleRecord`s on its row of `logits`."""
    arguments = phase_arguments(_Sampler, logits=logits, stride=logits.shape[1], vocab_size=vocab_size)
    return Phase(sample_kernel, arguments, SAMPLES, 1, scratch_floats=2 * logits.shape[1])


class Carry(NamedTuple):
    """A token that an earlier pass of the same run has sampled, and a place where this pass needs it."""

    source: Ints
    target: Ints


@Native
def carry_kernel(arguments: int, forward: int, first: int, end: int, part: int, scratch: int) -> None:
    for index in range(first, end):
        c = read(Carry, read(ForwardPass, forward, 0).carries, index)
        c.target[0] = max(c.source[0], 0)  # after a failed sample, the results will be thrown away


def carry() -> Phase:
    return Phase(carry_kernel, Carry(Ints(0), Ints(0)), CARRIES, items_per_task=4096)
