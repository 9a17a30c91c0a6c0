"""Holds the kernels to the reference on the user's own GPU, driver and Triton, before a model relies on them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from .. import reference
from ..paging import ROWS_PER_TILE, Attention
from .attention import attend
from .lora import add_adapters
from .rotary import rotate_and_store, store
from .rowwise import add_and_norm, swiglu
from .samples import Sample

# Several roundings wide, since a false alarm costs the user the kernels and a wrong kernel is far off.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_EPSILON = 1e-6
_LONGEST_REACH = 150  # of a window or a chunk, so that a short context outgrows it

_Comparisons = Iterator[tuple[str, Tensor, Tensor]]  # a kernel's name, its result and the reference's


def first_mismatch(
    attentions: Collection[Attention], dtype: torch.dtype, device: torch.device | str, block_size: int
) -> str | None:
    """The name of the first kernel that disagrees with the reference. One that cannot be built or launched raises."""
    tolerance = _TOLERANCES[dtype]
    for attention in dict.fromkeys(map(_within_reach, attentions)):
        prefills = [(200, ROWS_PER_TILE + 3), (5, 5)]
        sample = Sample(attention, dtype, device, block_size, decodes=[300, 0, 2], prefills=prefills)
        small = Sample(attention, dtype, device, block_size, decodes=[3, 0], prefills=[(2, 2)])
        for comparisons in (_storing(small), _rowwise(small), _adapting(small), _attending(sample)):
            for name, actual, expected in comparisons:
                actual, expected = actual.cpu().float(), expected.cpu().float()
                if not torch.allclose(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True):
                    return name
    return None


def _within_reach(attention: Attention) -> Attention:
    """The same compiled kernels serve any window and any chunk."""
    return dataclasses.replace(
        attention,
        window=attention.window and min(attention.window, _LONGEST_REACH),
        chunk=attention.chunk and min(attention.chunk, _LONGEST_REACH),
    )


def _storing(sample: Sample) -> _Comparisons:
    attention, rows, queries = sample.attention, sample.rows, sample.queries
    count, size = len(queries), attention.key_size
    keys = sample.random(count, attention.kv_heads, size)
    values = sample.random(count, attention.kv_heads, attention.value_size)
    blank = torch.full_like(sample.cache, math.nan)

    cache = blank.clone()
    store(keys, values, cache, rows)
    yield "store", cache, reference.store(keys, values, blank, rows.slots)
    if size % 2:
        return

    angles = sample.random(count, size)
    cos, sin = angles.cos(), angles.sin()

    def rotated(x: Tensor, gain: Tensor | None) -> Tensor:
        normed = x if gain is None else reference.rounded_rms_norm(x, gain, _EPSILON)
        return reference.rotate_by(normed.float(), cos.float(), sin.float())

    for query_gain, key_gain in ((None, None), (sample.random(size).tanh(), sample.random(size).tanh())):
        cache = blank.clone()
        result = rotate_and_store(queries, keys, values, cos, sin, cache, rows, query_gain, key_gain, _EPSILON)
        yield "rotate_and_store", result, rotated(queries, query_gain)
        yield "rotate_and_store", cache, reference.store(rotated(keys, key_gain), values.float(), blank, rows.slots)


def _rowwise(sample: Sample) -> _Comparisons:
    size = sample.attention.heads * sample.attention.value_size  # near the model's hidden size
    x, y, gain = sample.random(3, size), sample.random(3, size), sample.random(size)
    yield "add_and_norm", add_and_norm(x, None, gain, _EPSILON), reference.rounded_rms_norm(x, gain, _EPSILON)
    residual = x.clone()
    yield "add_and_norm", add_and_norm(residual, y, gain, _EPSILON), reference.rounded_rms_norm(x + y, gain, _EPSILON)
    yield "add_and_norm", residual, x + y
    yield "swiglu", swiglu(x, y), reference.swiglu(x, y)


def _adapting(sample: Sample) -> _Comparisons:
    inputs, outputs, rank = 530, 270, 11  # each spills into a second tile
    down, up = sample.random(rank, inputs).float() / inputs**0.5, sample.random(rank, outputs).float() / rank**0.5
    x, output = sample.random(2, inputs), sample.random(2, outputs)
    table = torch.tensor([[0, 0, 0], [down.data_ptr(), up.data_ptr(), rank]], device=x.device)
    expected = output.float() + reference.adapt(x, down, up.T) * torch.tensor([[0.0], [1.0]], device=x.device)
    add_adapters(output, x, torch.tensor([0, table.data_ptr()], device=x.device), 1)
    yield "add_adapters", output, expected


def _attending(sample: Sample) -> _Comparisons:
    attention, decodes = sample.attention, sample.rows.num_decodes
    # Whatever the layer's scale, scores spread enough that a few keys dominate, and little enough to round well.
    sample.queries *= 2 / (attention.scale * math.sqrt(attention.key_size))
    for sinks in (None, sample.random(attention.heads) + 5):
        actual = attend(sample.queries, sample.cache, sample.rows, attention, sinks)
        expected = sample.attended(sinks)
        yield "attend (decode)", actual[:decodes], expected[:decodes]
        yield "attend (prefill)", actual[decodes:], expected[decodes:]
