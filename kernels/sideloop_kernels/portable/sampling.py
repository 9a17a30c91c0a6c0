"""The rules of `cpu/sampling.py` for a whole batch, on the logits' own device. Nothing here waits for that device."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_LARGEST_LOGIT = 1e38


def upload(values: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A copy from ordinary memory would wait for all the work that the GPU has queued."""
    staged = torch.tensor(values, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
    return staged.to(device, non_blocking=device.type == "cuda")


def uniform(seed: int, completion_index: int, position: int) -> float:
    """The CPU kernel's random number, so that a seed means the same on every runner."""
    state, mask = 0, 2**64 - 1
    for word in (seed, completion_index, position):
        state = ((state ^ word) + 0x9E3779B97F4A7C15) & mask
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 & mask
        state = (state ^ state >> 27) * 0x94D049BB133111EB & mask
        state ^= state >> 31
    return (state >> 11) / 2.0**53


def keep_only(row: Tensor, tokens: Sequence[int]) -> None:
    allowed = upload(tokens, torch.int64, row.device)
    kept = row[allowed]
    row.fill_(-math.inf).index_copy_(0, allowed, kept)


def apply_masks(logits: Tensor, masks: Sequence[tuple[int, bytes]]) -> None:
    """Each entry is a row and its mask, which has a bit for each token, from the lowest."""
    device = logits.device
    packed = torch.frombuffer(bytearray().join(mask for _, mask in masks), dtype=torch.uint8).view(len(masks), -1, 1)
    packed = packed.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else packed.to(device)
    bits = packed & upload([1 << bit for bit in range(8)], torch.uint8, device)
    rows = upload([row for row, _ in masks], torch.int64, device)
    logits.index_copy_(0, rows, logits[rows].masked_fill(bits.flatten(1)[:, : logits.shape[1]] == 0, -math.inf))


def add_biases(logits: Tensor, biases: Sequence[tuple[int, int, float]]) -> None:
    """Each entry is a row, a token and its bias."""
    places = upload([row * logits.shape[1] + token for row, token, _ in biases], torch.int64, logits.device)
    amounts = upload([min(bias, _LARGEST_LOGIT) for *_, bias in biases], torch.float32, logits.device)
    flat = logits.view(-1)
    flat.index_copy_(0, places, (flat[places] + amounts).clamp(max=_LARGEST_LOGIT))


def penalize(
    logits: Tensor, places: Sequence[int], counts: Sequence[int], penalties: Sequence[Sequence[float]]
) -> None:
    """`places` are distinct flat indices of used tokens, and `counts` their uses in the output.

    `penalties` has each row's repetition, frequency and presence penalty.
    """
    index, count = upload(places, torch.int64, logits.device), upload(counts, torch.float32, logits.device)
    repetition, frequency, presence = upload(penalties, torch.float32, logits.device)[index // logits.shape[1]].T
    repetition = repetition.clamp(1 / _LARGEST_LOGIT, _LARGEST_LOGIT)
    flat = logits.view(-1)
    before = flat[index]
    after = torch.where(before > 0, before / repetition, before * repetition)
    after = (after - frequency * count - presence * count.clamp(max=1)).clamp(-_LARGEST_LOGIT, _LARGEST_LOGIT)
    flat.index_copy_(0, index, torch.where(before > -math.inf, after, before))


def choose(logits: Tensor, settings: Sequence[tuple[float, int, float, float, float]]) -> Tensor:
    """A token for each row, from its temperature, top-k, top-p, min-p and random number."""
    peak, greedy = logits.max(-1, keepdim=True)
    if not any(temperature for temperature, *_ in settings):
        return greedy[:, 0]
    width = logits.shape[1]
    table = [(t and min(max(1 / t, 1e-30), 1e30), k or width, p, max(m, 1e-35), u) for t, k, p, m, u in settings]
    sharpness, top_k, top_p, floor, chance = upload(table, torch.float32, logits.device).T[..., None]
    weights = ((logits - peak) * sharpness).exp().nan_to_num(0.0)
    if any(k or p < 1 for _, k, p, *_ in settings):
        depth = max(k or (width if p < 1 else 1) for _, k, p, *_ in settings)
        ranked = weights.topk(depth).values
        kth = ranked.gather(1, top_k.long().clamp(max=depth) - 1)
        floor = torch.where(top_k < width, floor.maximum(kth), floor)
        needed = top_p * weights.where(weights >= floor, 0).sum(-1, keepdim=True)
        last = (ranked.cumsum(-1) < needed).sum(-1, keepdim=True).clamp(max=depth - 1)
        floor = torch.where(top_p < 1, floor.maximum(ranked.gather(1, last)), floor)
    kept = weights >= floor
    # A parallel sum is not monotonic to the last bit, so a token that was filtered out must not mark a step.
    reached = weights.where(kept, 0).cumsum(-1).where(kept, -1)
    total = reached.amax(-1, keepdim=True)
    drawn = ((reached > chance * total) | (reached == total)).to(torch.uint8).argmax(-1, keepdim=True)
    return torch.where(sharpness > 0, drawn, greedy)[:, 0]


def score(logits: Tensor, tokens: Tensor, count: int) -> Tensor:
    """For each row: its token's logprob and rank, the `count` likeliest tokens, and their logprobs."""
    logprobs, tokens = logits.log_softmax(-1), tokens[:, None]
    own = logits.gather(1, tokens)
    earlier = torch.arange(logits.shape[1], device=logits.device) < tokens
    rank = 1 + ((logits > own) | ((logits == own) & earlier)).sum(-1, keepdim=True)
    top = logprobs.topk(count)
    return torch.cat([logprobs.gather(1, tokens), rank.float(), top.indices.float(), top.values], 1)
