"""Sizing the cache on a GPU, for which the CPU stands in, with the figures that torch.cuda would give."""

import threading

import pytest
import torch

from sideloop_engine.loading import gpu_memory
from sideloop_engine.loading.gpu_memory import peak_bytes
from sideloop_engine.protocol.plan import Sample, Sampling
from sideloop_engine.runners.eager import sampling
from support import refused, runner_of

CPU, MIB = torch.device("cpu"), 2**20
PAGED = {"runner": "paged", "device": "cpu", "max_num_seqs": 4, "max_num_batched_tokens": 64}


@pytest.fixture
def gpu(monkeypatch):
    """A GPU of 4,096 MiB. Each figure is in MiB too."""

    def gpu(outside_torch=0, active=0, idle=0, stuck=0):
        figures = {"reserved": active + idle + stuck, "active": active, "inactive_split": stuck}
        stats = {f"{name}_bytes.all.current": MIB * figure for name, figure in figures.items()}
        unused = 4096 - outside_torch - figures["reserved"]
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (unused * MIB, 4096 * MIB))
        monkeypatch.setattr(torch.cuda, "memory_stats", lambda device: stats)

    monkeypatch.setattr(gpu_memory, "_is_gpu", lambda device: True)
    for name in ("reset_peak_memory_stats", "reset_max_memory_allocated", "reset_accumulated_memory_stats"):
        monkeypatch.delattr(torch.cuda, name)
    gpu()
    return gpu


@pytest.fixture
def cache_mib(tiny_folder, load):
    def cache_mib(**options):
        handle = load(tiny_folder, **PAGED | options)
        backend = runner_of(handle)._backend
        sized = backend if handle.runner == "native" else backend._model.layout
        return handle.stats().total_blocks * 16 * sized.bytes_per_token / MIB

    return cache_mib


def test_the_peak_counts_what_is_made_here_while_it_lives():
    weights = torch.ones(10**6)

    def work():
        elsewhere = threading.Thread(target=lambda: torch.ones(10**6))
        elsewhere.start()
        elsewhere.join()
        view = weights[:1000].mul(2)[:1]
        for _ in range(5):
            weights.mul_(1)[:2000].clone()
        return view

    with torch.inference_mode():
        assert peak_bytes(CPU, work) == 4 * 3000


def test_idle_memory_is_free_unless_live_tensors_pin_it(gpu, cache_mib):
    gpu(outside_torch=96, active=1000, idle=2000, stuck=960)
    assert cache_mib(max_num_seqs=64) == pytest.approx(2040 / 4, abs=0.1)


@pytest.mark.parametrize("runner", ["paged", "native"])
def test_a_share_takes_in_the_steps_and_the_context(gpu, cache_mib, runner):
    options = {"runner": runner, "gpu_memory_utilization": 0.5}
    alone = cache_mib(**options)
    assert 2048 - 260 < alone < 2048 - 256
    gpu(outside_torch=300)
    large = cache_mib(**options | {"max_num_batched_tokens": 1024})
    assert large < alone - 300 - 960 * 3 * 100 * 4 / MIB  # the MLP's three rows for each further token


def test_sampling_counts(gpu, tiny_folder, monkeypatch, cache_mib):
    plain = cache_mib(gpu_memory_utilization=0.5)
    monkeypatch.setattr(gpu_memory, "sample_on_device", lambda *_: torch.empty(100 * MIB, dtype=torch.uint8))
    assert 100 < plain - cache_mib(gpu_memory_utilization=0.5) < 130


def test_another_process_takes_little_from_our_share(gpu, cache_mib):
    gpu(outside_torch=2400)
    assert cache_mib(gpu_memory_utilization=0.4) == pytest.approx(0.4 * 4096 - 1024 - 256, abs=2)


def test_what_cannot_be_had_is_refused_with_what_can(gpu, tiny_folder, cache_mib):
    gpu(outside_torch=100, active=2048)
    refused(
        "gpu_memory_utilization is 0.9.* is free. Lower it to 0.5,", tiny_folder, gpu_memory_utilization=0.9, **PAGED
    )
    assert cache_mib(gpu_memory_utilization=0.5)
    refused("kv_cache_memory_bytes.* free", tiny_folder, kv_cache_memory_bytes=2048 * MIB, **PAGED)
    refused("Raise gpu_memory_utilization. A step takes", tiny_folder, gpu_memory_utilization=0.05, **PAGED)


def test_a_step_that_does_not_fit_is_refused(gpu, tiny_folder, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(gpu_memory, "sample_on_device", fail)
    refused("max_num_batched_tokens=64 and max_num_seqs=4", tiny_folder, gpu_memory_utilization=0.5, **PAGED)


def test_many_rows_are_sampled_in_parts_to_the_same_end(monkeypatch):
    logits = torch.randn(64, 500, generator=torch.Generator().manual_seed(0))
    rules = [Sampling(), Sampling(1.0, top_p=0.8, logit_bias={3: 2.0}), Sampling(0.7, top_k=5)]
    wanted = [(Sample(rules[row % 3]), row) for row in range(63)] + [(Sample(Sampling(logprobs=2), forced=7), 0)]
    whole, results = sampling.sample_on_device(logits, wanted), []
    before = peak_bytes(CPU, lambda: sampling.sample_on_device(logits, wanted))
    monkeypatch.setattr(sampling, "_MOST_LOGITS_AT_ONCE", 5 * 500)
    assert peak_bytes(CPU, lambda: results.extend(sampling.sample_on_device(logits, wanted))) < before / 8
    assert results == whole
