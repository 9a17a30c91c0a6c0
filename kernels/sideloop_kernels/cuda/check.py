"""Holds the kernels to the reference on the user's own GPU, driver and Triton, before a model relies on them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from .. import reference
from ..paging import ROWS_PER_TILE, AttentionLayer
from .attention import attend
from .cases import Case
from .lora import add_adapters
from .rotary import rotate_and_store, store
from .rowwise import add_and_norm, swiglu

# Several roundings wide, since a false alarm costs the user the kernels and a wrong kernel is far off.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_EPSILON = 1e-6
_LONGEST_REACH = 150  # of a window or a chunk, so that a short context outgrows it

_Comparisons = Iterator[tuple[str, Tensor, Tensor]]  # a kernel's name, its result and the reference's


def first_mismatch(
    attentions: Collection[AttentionLayer], dtype: torch.dtype, device: torch.device | str, block_size: int
) -> str | None:
    """The name of the first kernel that disagrees with the reference. One that cannot be built or launched raises."""
    tolerance = _TOLERANCES[dtype]
    for attention in dict.fromkeys(map(_within_reach, attentions)):
        prefills = [(200, ROWS_PER_TILE + 3), (5, 5)]
        case = Case(attention, dtype, device, block_size, decodes=[300, 0, 2], prefills=prefills)
        small = Case(attention, dtype, device, block_size, decodes=[3, 0], prefills=[(2, 2)])
        for comparisons in (_storing(small), _rowwise(small), _adapting(small), _attending(case)):
            for name, actual, expected in comparisons:
                actual, expected = actual.cpu().float(), expected.cpu().float()
                if not torch.allclose(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True):
                    return name
    return None


def _within_reach(attention: AttentionLayer) -> AttentionLayer:
    """The same compiled kernels serve any window and any chunk."""
    return dataclasses.replace(
        attention,
        window=attention.window and min(attention.window, _LONGEST_REACH),
        chunk=attention.chunk and min(attention.chunk, _LONGEST_REACH),
    )


def _storing(case: Case) -> _Comparisons:
    attention, rows, queries = case.attention, case.rows, case.queries
    count, size = len(queries), attention.key_size
    keys = case.random(count, attention.kv_heads, size)
    values = case.random(count, attention.kv_heads, attention.value_size)
    blank = torch.full_like(case.cache, math.nan)

    cache = blank.clone()
    store(keys, values, cache, rows)
    yield "store", cache, reference.store(keys, values, blank, rows.slots)
    if size % 2:
        return

    angles = case.random(count, size)
    cos, sin = angles.cos(), angles.sin()

    def rotated(x: Tensor, gain: Tensor | None) -> Tensor:
        normed = x if gain is None else reference.rounded_rms_norm(x, gain, _EPSILON)
        return reference.rotate_by(normed.float(), cos.float(), sin.float())

    for query_gain, key_gain in ((None, None), (case.random(size).tanh(), case.random(size).tanh())):
        cache = blank.clone()
        result = rotate_and_store(queries, keys, values, cos, sin, cache, rows, query_gain, key_gain, _EPSILON)
        yield "rotate_and_store", result, rotated(queries, query_gain)
        yield "rotate_and_store", cache, reference.store(rotated(keys, key_gain), values.float(), blank, rows.slots)


def _rowwise(case: Case) -> _Comparisons:
    size = case.attention.heads * case.attention.value_size  # near the model's hidden size
    x, y, gain = case.random(3, size), case.random(3, size), case.random(size)
    yield "add_and_norm", add_and_norm(x, None, gain, _EPSILON), reference.rounded_rms_norm(x, gain, _EPSILON)
    residual = x.clone()
    yield "add_and_norm", add_and_norm(residual, y, gain, _EPSILON), reference.rounded_rms_norm(x + y, gain, _EPSILON)
    yield "add_and_norm", residual, x + y
    yield "swiglu", swiglu(x, y), reference.swiglu(x, y)


def _adapting(case: Case) -> _Comparisons:
    inputs, outputs, rank = 530, 270, 11  # each spills into a second tile
    down, up = case.random(rank, inputs).float() / inputs**0.5, case.random(rank, outputs).float() / rank**0.5
    x, output = case.random(2, inputs), case.random(2, outputs)
    table = torch.tensor([[0, 0, 0], [down.data_ptr(), up.data_ptr(), rank]], device=x.device)
    expected = output.cpu().double()  # in a type that no setting of torch's precision reaches
    expected[1] += x[1].cpu().double() @ down.cpu().double().T @ up.cpu().double()
    add_adapters(output, x, torch.tensor([0, table.data_ptr()], device=x.device), 1)
    yield "add_adapters", output, expected


def _attending(case: Case) -> _Comparisons:
    attention, decodes = case.attention, case.rows.num_decodes
    # Whatever the layer's scale, scores spread enough that a few keys dominate, and little enough to round well.
    case.queries *= 2 / (attention.scale * math.sqrt(attention.key_size))
    for sinks in (None, case.random(attention.heads) + 5):
        actual = attend(case.queries, case.cache, case.rows, attention, sinks)
        expected = case.attended(sinks)
        yield "attend (decode)", actual[:decodes], expected[:decodes]
        yield "attend (prefill)", actual[decodes:], expected[decodes:]
