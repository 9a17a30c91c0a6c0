"""The attention that serves where Triton does not."""

import dataclasses

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from sideloop_engine.loading.gpu_memory import peak_bytes
from sideloop_engine.protocol.plan import Chunk
from sideloop_engine.runners.paged.packing import Packing
from sideloop_kernels import reference
from sideloop_kernels.paging import AttentionLayer
from sideloop_kernels.portable import attention as portable

CPU = torch.device("cpu")
PLAIN = AttentionLayer(6, 2, 8, 8, 0.3)
LAYERS = {
    "plain": {},
    "window": {"window": 11},
    "chunk": {"chunk": 13},
    "softcap": {"softcap": 1.5, "value_size": 4},
    "sinks": {"window": 20},
}


def attend(plan, queries, keys, values, cache, layer, sinks=None):
    inputs = Packing(plan, 4).upload(CPU)
    return portable.TorchAttention(inputs.rows, inputs.spans)(queries, keys, values, cache, layer, sinks)


@pytest.mark.parametrize("most_scores", [1, 2000, 2**25])
@pytest.mark.parametrize("kind", LAYERS)
def test_it_matches_the_reference_however_a_prompt_is_cut_up(kind, most_scores, monkeypatch):
    monkeypatch.setattr(portable, "_MAX_SCORES", most_scores)
    layer, generator = dataclasses.replace(PLAIN, **LAYERS[kind]), torch.Generator().manual_seed(0)
    shapes = (6, 8), (2, 8), (2, layer.value_size)
    sinks = torch.randn(6, generator=generator) if kind == "sinks" else None
    cache, plan, rows, expected = torch.full((4 * 48, 2, 8 + layer.value_size), torch.nan), [], [], []
    for index, (first, end) in enumerate([(40, 41), (6, 7), (17, 47), (0, 29)]):
        q, k, v = (torch.randn(end, *shape, generator=generator) for shape in shapes)
        cache[48 * index : 48 * index + first] = torch.cat([k, v], -1)[:first]
        plan.append(Chunk([0] * (end - first), first, range(12 * index, 12 * index + 12), None))
        rows.append([tensor[first:] for tensor in (q, k, v)])
        rules = {"scale": layer.scale, "chunk": layer.chunk, "softcap": layer.softcap, "sinks": sinks}
        expected.append(reference.attend(q[first:], k, v, layer.window, **rules))
    actual = attend(plan, *map(torch.cat, zip(*rows, strict=True)), cache, layer, sinks)
    torch.testing.assert_close(actual, torch.cat(expected), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("softcap", [None, 30.0])
def test_its_memory_grows_no_faster_than_the_prompt(softcap, monkeypatch):
    monkeypatch.setattr(portable, "_MAX_SCORES", 2**18)
    layer = dataclasses.replace(PLAIN, softcap=softcap)

    def peak(length):
        q, k, cache = torch.ones(length, 6, 8), torch.ones(length, 2, 8), torch.empty(length, 2, 16)
        plan = [Chunk([0] * length, 0, range(length // 4), None)]
        with sdpa_kernel(SDPBackend.MATH):  # which holds every score, and is what a GPU falls back to
            return peak_bytes(CPU, lambda: attend(plan, q, k, k, cache, layer))

    assert peak(1024) < 2 * peak(256)
