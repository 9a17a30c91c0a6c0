"""Which runner takes a model beside a GPU, and what the self-check does about a wrong kernel."""

import dataclasses
import gc
import sys
import weakref

import pytest
import torch

import sideloop.models
from sideloop_engine.loading import placing
from sideloop_engine.loading.sizing import Memory
from support import assert_matches_transformers, random_tokens, reference_model, refused
from tiny import save_model
from tiny_families import SETTINGS

pytest.importorskip("triton")

from sideloop_kernels import cuda
from sideloop_kernels.cuda import products, sampling

SCORED = {"max_tokens": 3, "ignore_eos": True, "logprobs": 20}
SMALL = {"max_num_seqs": 2, "kv_cache_memory_bytes": 2**22, "cache": False}
MIXTURE = {"num_hidden_layers": 1, "num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 32}


@pytest.fixture(autouse=True)
def beside_a_gpu(device, graphs, monkeypatch):
    if device == "cpu":
        for name in ("tries_cuda", "tries_fused"):
            tries = getattr(placing, name)
            monkeypatch.setattr(placing, name, lambda source, options, _, tries=tries: tries(source, options, "cuda"))
        # Too slow to interpret for each case, and tested in test_triton_kernels.py.
        monkeypatch.setattr("sideloop_engine.runners.paged.triton_forward.first_mismatch", lambda *_: None)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("mixture"), "mixtral", **MIXTURE)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("dense"), num_hidden_layers=1)


def assert_right(handle, model):
    assert_matches_transformers(model, handle.generate(random_tokens(5), **SCORED))


def wrong_for_many_rows(output, x, matrix, choices=None):
    products.multiply(output, x, matrix, choices)
    if choices and len(choices.weights) > 64:
        output[-1] = 0


FAULTS = {
    "look_up": (cuda, lambda right: lambda matrix, tokens, factor: right(matrix, tokens.flip(0), factor)),
    "multiply": (cuda, lambda right: wrong_for_many_rows),
    "route": (cuda, lambda right: lambda *given: dataclasses.replace(own := right(*given), experts=own.experts * 0)),
    "combine": (cuda, lambda right: lambda *given: right(*given) * 1.1),
    "sample": (sampling, lambda right: lambda logits, *rest: right(logits.flip(1), *rest)),
    "carry": (sampling, lambda right: lambda tokens, sampled: tokens.clamp(min=0)),
    "add_adapters": (cuda, lambda right: lambda *_: None),
}


@pytest.mark.parametrize("kernel", FAULTS)
def test_a_wrong_kernel_never_answers(kernel, mixture, load, monkeypatch, capsys):
    home, break_it = FAULTS[kernel]
    monkeypatch.setattr(home, kernel, break_it(getattr(home, kernel)))
    handle = load(mixture, **SMALL)
    assert handle.runner == "paged"
    assert f"{kernel.replace('carry', 'sample')} disagrees" in handle.runner_reason
    assert handle.runner_reason in capsys.readouterr().err
    assert_right(handle, reference_model(mixture))


def test_a_wrong_kernel_sends_rounded_weights_to_the_cpu(dense, device, load, monkeypatch):
    monkeypatch.setattr(cuda, "swiglu", lambda gate, up, *_: gate * up)
    handle = load(dense, quantization="int8", **SMALL)
    assert (handle.runner, handle.device) == ("fused", "cpu") and "swiglu disagrees" in handle.runner_reason
    refused("cuda runner cannot serve it: swiglu disagrees", dense, runner="cuda", **SMALL)


def test_a_wrong_replay_leaves_the_launches(dense, load, graphs, replays, monkeypatch):
    monkeypatch.setattr(graphs.Recorder, "capture", lambda self, work: lambda: None)
    with pytest.warns(RuntimeWarning, match="CUDA graphs are not used.*disagrees"):
        handle = load(dense, **SMALL)
    replays.clear()
    assert_right(handle, reference_model(dense))
    assert (handle.runner, replays) == ("cuda", [])


@pytest.mark.filterwarnings("ignore:The Triton kernels are not used")
def test_without_triton(dense, load, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("sideloop_engine.runners.cuda.")]:
        monkeypatch.setitem(sys.modules, name, None)
    handle = load(dense, **SMALL)
    assert handle.runner == "paged" and "ModuleNotFoundError" in handle.runner_reason


def test_other_models_say_why_and_a_live_one_is_shared(dense, device, tmp_path, load):
    hybrid = load(save_model(tmp_path, "lfm2", **SETTINGS["lfm2"]), **SMALL)
    assert hybrid.runner == "native" and "layers that keep a state" in hybrid.runner_reason
    gated = save_model(tmp_path / "gated", "qwen3_5_text", layer_types=["full_attention"] * 2)
    refused("gated attention", gated, runner="cuda")
    live = load(reference_model(dense).to(device), tokenizer=dense, **SMALL)
    assert (live.runner, live.runner_reason) == ("paged", None)


def test_an_update_with_a_live_model_is_handed_over_with_its_adapters(dense, device, load):
    pytest.importorskip("peft")
    from tiny_lora import adapt

    handle, adapted = load(dense, **SMALL), adapt(dense, r=2)
    handle.load_lora("a", adapted)
    assert handle.runner == "cuda"
    handle.update_weights(reference_model(dense).to(device))
    assert handle._host.model().runner.shares_weights
    assert (handle.runner, torch.device(handle.device).type) == ("paged", device)
    assert_matches_transformers(adapted, handle.generate(random_tokens(5), lora="a", **SCORED))


@pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered")
def test_a_model_that_overflows_float16_gets_float32_on_weights_as_stored(tmp_path, load, monkeypatch):
    model = reference_model(save_model(tmp_path, num_hidden_layers=1))
    model.model.layers[0].mlp.up_proj.weight.data *= 30_000
    model.bfloat16().save_pretrained(tmp_path)
    monkeypatch.setattr("sideloop_engine.loading.cuda.choose_dtypes", lambda *_, **__: [torch.float16, torch.float32])
    handle = load(tmp_path, **SMALL)
    weights = handle._host.model().runner._model.weights
    assert (weights.dtype, {matrix.storage for matrix in weights.packed.distinct}) == (torch.float32, {"bfloat16"})
    assert_right(handle, reference_model(tmp_path))


def test_a_model_too_large_for_the_gpu_is_refused_with_a_way_out(dense, monkeypatch):
    monkeypatch.setattr("sideloop_engine.loading.cuda.memory_now", lambda device: Memory(10**6, 80_000, 10**6))
    refused('of GPU memory, and 0.08 MB is free. With quantization="int8"', dense, **SMALL)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("no room"), sideloop.LoadError("The cache is too large.")])
def test_rounded_weights_that_do_not_fit_go_to_the_cpu(error, dense, load, monkeypatch):
    def fail(*_):
        raise error

    monkeypatch.setattr("sideloop_engine.loading.cuda._place", fail)
    assert load(dense, quantization="int8", **SMALL).runner == "fused"


def test_the_reason_for_leaving_a_small_gpu_has_the_figures_and_no_advice(dense, load, monkeypatch):
    monkeypatch.setattr("sideloop_engine.loading.cuda.memory_now", lambda device: Memory(10**6, 10_000, 10**6))
    reason = load(dense, quantization="int8", **SMALL).runner_reason
    assert reason.startswith("the cuda runner cannot serve it: the weights") and reason.endswith("0.01 MB is free")


def test_an_update_that_failed_its_check_fails_it_again_and_frees_the_old_weights(dense, load, monkeypatch):
    handle, weight = load(dense, runner="cuda", **SMALL), {"model.norm.weight": torch.ones(48)}
    runner, right = handle._host.model().runner, cuda.swiglu
    runner._preparer._check._shadow.forget()  # as if the update brought new kinds of launch
    monkeypatch.setattr(cuda, "swiglu", lambda gate, up, *_: gate * up)
    for _ in range(2):
        with pytest.raises(sideloop.LoadError, match="swiglu disagrees"):
            handle.update_weights(weight)
    monkeypatch.setattr(cuda, "swiglu", right)
    old = weakref.ref(runner._model.weights)
    handle.update_weights(weight)
    gc.collect()
    assert old() is None


def test_the_check_passes_whatever_the_users_default_dtype(tmp_path, load):
    folder = save_model(tmp_path, num_hidden_layers=1, vocab_size=2048)
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert load(folder, **SMALL).runner_reason is None
    finally:
        torch.set_default_dtype(torch.float32)


def test_show_names_the_runner(dense, monkeypatch):
    monkeypatch.setattr("sideloop_engine.inventory.describing.tries_cuda", placing.tries_cuda)
    assert sideloop.models.describe(dense).runner == "cuda"


@pytest.mark.timeout(900)
def test_the_doctor(device, monkeypatch):
    from sideloop_apps.gpu_doctor import report, specimens

    if device == "cpu":
        monkeypatch.setitem(specimens.SHAPES, report.TIMED, specimens.shape("llama", 64, 32, 32, 1, 2, 1, 16))
        monkeypatch.setattr(report, "CHECKS", {"cuda, dense": report.CHECKS["cuda, dense"]})  # each takes a minute
        monkeypatch.setattr(report, "NEW_TOKENS", 2)
        monkeypatch.setattr(report, "REQUESTS", 3)
    lines = list(report.report(torch.device(device)))
    assert [line for line in lines if not line.is_fine] == []
    assert [line.name for line in lines] == [*report.CHECKS, "speed"] and "tokens/s" in lines[-1].text
    monkeypatch.setattr(sampling, "sample", lambda *_: None)
    failure = next(report.report(torch.device(device)))
    assert not failure.is_fine and "FAILED" in failure.text and "sample disagrees" in failure.text
