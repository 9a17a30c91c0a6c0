"""The `cuda` runner with every launch compiled for a GPU and none run, so that all its activations are zeros."""

import copy

import numpy as np
import pytest
import torch

import sideloop
from support import Gate, random_tokens, slow
from tiny import save_model
from tiny_families import SETTINGS, VARIANTS
from tiny_gguf import save_gguf
from tiny_lora import adapt

pytest.importorskip("triton")

from coded import CODINGS
from cross_compiling import SHARED_MEMORY, compile_for
from sideloop_engine.runners.cuda import check
from sideloop_kernels import cuda
from sideloop_kernels.cuda.experts import Choices
from sideloop_kernels.cuda.matrix import DeviceMatrix
from sideloop_kernels.cuda.products import ROW_COUNTS
from sideloop_kernels.cuda.shadow import Shadow

MODELS = {
    "llama": ("llama", {"num_hidden_layers": 1}),
    "gpt-oss": ("gpt_oss", SETTINGS["gpt_oss"]),
    "gemma 4": ("gemma4_text", SETTINGS["gemma4_text"]),
    "gemma 4 with experts": VARIANTS["gemma 4 with experts"],
    "olmoe": ("olmoe", SETTINGS["olmoe"]),
}


@pytest.fixture
def unchecked(monkeypatch):
    """The self-check launches all that it does, and compares nothing."""
    monkeypatch.setattr("sideloop_engine.loading.cuda.runs_triton", lambda device: True)
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)
    monkeypatch.setattr(torch, "empty_like", torch.zeros_like)
    monkeypatch.setattr(Shadow, "_is_new", lambda *_: False)
    monkeypatch.setattr(check, "_may_be_sampled", lambda *_: True)
    monkeypatch.setattr(check, "first_mismatch", lambda *_: None)


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("name", "architecture", "options"),
    [
        slow("llama", 90, {"dtype": "bfloat16"}),
        slow("llama", 75, {"dtype": "float16", "quantization": "int4"}),
        slow("gguf", 80, {"dtype": "bfloat16"}),
        slow("gpt-oss", 90, {"dtype": "bfloat16"}),
        slow("gemma 4", 75, {"dtype": "float32"}),
        slow("gemma 4 with experts", 80, {"dtype": "bfloat16", "quantization": "int8"}),
        slow("olmoe", 75, {"dtype": "float16"}),
    ],
)
def test_serving_compiles_no_kernel_that_the_check_did_not(
    name, architecture, options, tmp_path, load, unchecked, monkeypatch
):
    if name == "gguf":
        save_gguf(source := tmp_path / "mixed.gguf")
    else:
        source = save_model(tmp_path, MODELS[name][0], dtype=torch.bfloat16, **copy.deepcopy(MODELS[name][1]))
    compiled = compile_for(architecture, monkeypatch)
    handle = load(source, runner="cuda", device="cpu", kv_cache_memory_bytes=2**24, **options)
    checked = {kernel.hash for kernel in compiled}
    assert all(kernel.metadata.shared <= SHARED_MEMORY[architecture] for kernel in compiled)
    compiled.clear()

    settings = {"max_tokens": 3, "ignore_eos": True, "temperature": 1, "top_p": 0.5, "repetition_penalty": 2}
    if name == "llama":
        handle.load_lora("a", adapt(source, r=2))
        settings["lora"] = "a"
    for count, length in [(1, 1), (1, 2), (1, 16), (2, 32), (3, 100), (16, 3), (70, 2)]:
        with Gate(handle):
            futures = [handle.submit(random_tokens(length, seed), **settings) for seed in range(count)]
        assert all(len(future.result().token_ids) == 3 for future in futures)
    steering = sideloop.Steering(np.ones(handle._host.model().runner.interior.width), layer=0)
    handle.generate([5, 6, 7], max_tokens=2, steer=steering, hidden_states=[0], prompt_logprobs=1)
    handle.embed([[5, 6]])
    handle.lens([5, 6, 7])
    assert len(compiled) > 100
    assert {kernel.name for kernel in compiled if kernel.hash not in checked} == set()


@pytest.mark.parametrize(
    ("form", "architecture", "dtype"),
    [
        ("Q4_K", 75, torch.float16),
        *(slow(form, 90, torch.bfloat16) for form in [*CODINGS, "bfloat16"]),
        *(slow(form, 80, torch.bfloat16) for form in ("Q6_K", "MXFP4")),
        *(slow(form, 75, torch.float32) for form in ("bfloat16", "int8", "Q6_K")),
    ],
    ids=str,
)
def test_products_compile_at_a_real_size_within_shared_memory(form, architecture, dtype, monkeypatch):
    compiled = compile_for(architecture, monkeypatch)
    matrix = DeviceMatrix(64, 4096, CODINGS.get(form, form), torch.device("cpu"))
    matrix.finish()
    for rows in ROW_COUNTS:
        x, choices = torch.zeros(rows, 4096, dtype=dtype), Choices(torch.zeros(rows).long(), torch.ones(rows, 1), 2)
        cuda.multiply(x.new_empty(rows, 64), x, matrix)
        cuda.multiply(x.new_empty(rows, 32), x, matrix, choices)
    assert len(compiled) >= len(ROW_COUNTS)
    for kernel in compiled:
        assert kernel.metadata.shared <= SHARED_MEMORY[architecture]
        assert ".tf32" not in kernel.asm["ptx"]
