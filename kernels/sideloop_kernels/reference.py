"""What each kernel computes, in plain torch. These are the definitions that the tests hold the kernels to."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor


def embed(table: Tensor, tokens: Tensor) -> Tensor:
    return table[tokens].float()


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return x @ weight.float().T + bias


def rms_norm(x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon) * gain


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return torch.nn.functional.silu(gate) * up


def rotate(x: Tensor, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
    """Rotary positions for `x` [rows, heads, head_size], pairing each element with the one half a head away."""
    angles = (positions[:, None].float() * frequencies)[:, None]
    cos, sin = angles.cos() * scale, angles.sin() * scale
    low, high = x.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


def attend(queries: Tensor, keys: Tensor, values: Tensor, window: int | None) -> Tensor:
    """Causal attention for one whole sequence. Each tensor is [length, its heads, head_size]."""
    length, heads, size = queries.shape
    keys, values = (tensor.repeat_interleave(heads // tensor.shape[1], dim=1) for tensor in (keys, values))
    distance = torch.arange(length)[:, None] - torch.arange(length)
    hidden = (distance < 0) | (distance >= (window or length))
    scores = torch.einsum("qhd,khd->hqk", queries, keys) / math.sqrt(size)
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -math.inf).softmax(-1), values)


def adjust_logits(
    logits: Tensor,
    prompt: Sequence[int],
    output: Sequence[int],
    *,
    allowed_token_ids: Sequence[int] = (),
    logit_bias: Mapping[int, float] | None = None,
    repetition_penalty: float = 1.0,
    presence_penalty: float = 0.0,
    frequency_penalty: float = 0.0,
) -> Tensor:
    """Apply masks, biases and penalties to one row of logits."""

    def count(tokens: Sequence[int]) -> Tensor:
        return torch.bincount(torch.tensor(tokens, dtype=torch.long), minlength=len(logits))

    logits = logits.masked_fill(count(allowed_token_ids) == 0, -math.inf) if allowed_token_ids else logits.clone()
    for token, bias in (logit_bias or {}).items():
        logits[token] += bias
    discouraged = torch.where(logits > 0, logits / repetition_penalty, logits * repetition_penalty)
    logits = torch.where(count([*prompt, *output]) > 0, discouraged, logits)
    return logits - frequency_penalty * count(output) - presence_penalty * (count(output) > 0)


def sampling_distribution(
    logits: Tensor, *, temperature: float = 1.0, top_k: int = 0, top_p: float = 1.0, min_p: float = 0.0
) -> Tensor:
    """The probability with which each token is drawn."""
    ranked, order = (logits.double() / temperature).softmax(-1).sort(descending=True)
    ranked[ranked < min_p * ranked[0]] = 0
    ranked[top_k or len(ranked) :] = 0
    ranked[ranked.cumsum(0) - ranked >= top_p * ranked.sum()] = 0
    return torch.zeros_like(ranked).scatter(0, order, ranked / ranked.sum())
