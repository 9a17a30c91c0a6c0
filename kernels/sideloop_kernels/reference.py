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


def rounded_rms_norm(x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    """As in transformers' Llama: normalized in float32, and rounded to the dtype of `x` before and after the gain."""
    unit = x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + epsilon)
    return (unit.to(x.dtype) * gain).to(x.dtype)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return torch.nn.functional.silu(gate) * up


def activate(
    gate: Tensor, up: Tensor, slope: float = 1.0, cubic: float = 0.0, shift: float = 0.0, limit: float = math.inf
) -> Tensor:
    """One form for SwiGLU, GELU by its tanh approximation, and gpt-oss's clamped unit."""
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return gate * torch.sigmoid(gate * (slope + cubic * gate**2)) * (up + shift)


def route(scores: Tensor, chosen: int, *, renormalised: bool) -> tuple[Tensor, Tensor]:
    """The weights and the numbers of each row's experts, each [rows, chosen]."""
    weights, experts = scores.softmax(-1).topk(chosen)
    return weights / weights.sum(-1, keepdim=True) if renormalised else weights, experts


def convolve(x: Tensor, weight: Tensor) -> Tensor:
    """Each channel of `x` [tokens, channels] with its own taps [channels, width], the last of them for the present."""
    earlier = torch.nn.functional.pad(x.T, (weight.shape[1] - 1, 0))
    return torch.nn.functional.conv1d(earlier, weight[:, None], groups=len(weight)).T


def delta_rule(queries: Tensor, keys: Tensor, values: Tensor, strengths: Tensor, decays: Tensor) -> Tensor:
    """The first three are [tokens, their heads, their size], and the others [tokens, value heads], from 0 to 1."""
    queries, keys = (
        (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)).repeat_interleave(values.shape[1] // x.shape[1], 1)
        for x in (queries, keys)
    )
    state, results = values.new_zeros(*keys.shape[1:], values.shape[2]), []
    for query, key, value, strength, decay in zip(queries, keys, values, strengths, decays, strict=True):
        state = state * decay[:, None, None]
        change = (value - torch.einsum("hk,hkv->hv", key, state)) * strength[:, None]
        state = state + key[:, :, None] * change[:, None]
        results.append(torch.einsum("hk,hkv->hv", query, state) / math.sqrt(keys.shape[2]))
    return torch.stack(results)


def rotate(x: Tensor, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
    """Rotary positions for `x` [rows, heads, head_size], pairing each element with the one half a head away."""
    angles = (positions[:, None].float() * frequencies)[:, None]
    cos, sin = angles.cos() * scale, angles.sin() * scale
    low, high = x.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


def rotate_by(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`rotate`, given tables [rows, up to head_size] such as transformers' rotary modules return."""
    turning, rest = x[..., : cos.shape[1]], x[..., cos.shape[1] :]
    low, high = turning.chunk(2, dim=-1)
    return torch.cat([turning * cos[:, None] + torch.cat([-high, low], dim=-1) * sin[:, None], rest], dim=-1)


def store(keys: Tensor, values: Tensor, cache: Tensor, slots: Tensor) -> Tensor:
    """The cache with each row's key and value in its slot. A row whose slot is -1 is left out."""
    kept = slots >= 0
    return cache.index_copy(0, slots[kept], torch.cat([keys, values], dim=-1)[kept].to(cache.dtype))


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    window: int | None = None,
    *,
    scale: float | None = None,
    chunk: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Causal attention for the last `len(queries)` positions of one sequence.

    Each tensor is [its positions, its heads, its head size]. `sinks` [heads] are logits that take a share of the
    softmax and have no value. `paging.AttentionLayer` defines the other options.
    """
    count, heads, size = queries.shape
    length = len(keys)
    keys, values = (tensor.repeat_interleave(heads // tensor.shape[1], dim=1) for tensor in (keys, values))
    seen = torch.arange(length, device=queries.device)
    seeing = seen[length - count :, None]
    hidden = (seen > seeing) | (seeing - seen >= (window or length))
    if chunk:
        hidden |= seen // chunk != seeing // chunk
    scores = torch.einsum("qhd,khd->hqk", queries, keys) * (size**-0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores.masked_fill(hidden, -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(scores.dtype)[:, None, None].expand(heads, count, 1)], dim=-1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., :length], values)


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


def adapt(x: Tensor, down: Tensor, up: Tensor) -> Tensor:
    """What a LoRA adapter adds to a linear layer's output. `down` is [rank, inputs], and `up` [outputs, rank]."""
    return x.float() @ down.T @ up.T


def round_to_int8(x: Tensor, group: int = 32) -> Tensor:
    """Each group of a row as 8-bit multiples of a scale, which is rounded up to a bfloat16."""
    groups = torch.nn.functional.pad(x.float(), (0, -x.shape[-1] % group)).unflatten(-1, (-1, group))
    exact = (groups.abs().amax(-1, keepdim=True) * (1 / 127)).clamp(min=2.0**-60)
    scale = ((exact.view(torch.int32) + 0xFFFF) & -0x10000).view(torch.float32)
    return torch.flatten((groups * (1 / scale)).round() * scale, -2)[..., : x.shape[-1]]
