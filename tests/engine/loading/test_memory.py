"""A smaller KV cache, and models that do not fit."""

import copy

import pytest
import torch

import sweep
from sideloop_engine.families.config import Config
from sideloop_engine.families.registry import families
from support import gist, random_tokens, reference_model, refused, runner_of
from tiny import edit_json, save_model
from tiny_families import SETTINGS

SCORED = {"max_tokens": 12, "ignore_eos": True, "logprobs": 5}
HALF = {"kv_cache_dtype": "float16"}


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "qwen3_5_text"])
def test_a_float16_cache_stays_close_and_is_bit_identical_in_any_batch(family, tmp_path, load):
    folder = save_model(tmp_path, family, **copy.deepcopy(SETTINGS.get(family, {})))
    alone = load(folder, num_threads=1, enable_prefix_caching=False, **HALF)
    crowded = load(folder, max_num_batched_tokens=23, block_size=5, kv_cache_dtype=torch.float16)
    prompts = [random_tokens(20) + random_tokens(90 * i, i) for i in range(4)]
    futures = [crowded.submit(prompt, **SCORED) for prompt in prompts]
    assert [gist(future.result()) for future in futures] == [gist(alone.generate(p, **SCORED)) for p in prompts]
    ours, exact = (torch.tensor(h.score([5], prompts[-1:])[0].token_logprobs) for h in (alone, load(folder)))
    assert 0 < (ours - exact).abs().median() < 0.01


def test_it_holds_twice_the_tokens_and_is_another_model_to_a_stored_batch(tiny_folder, load):
    usual, named, half = (
        load(tiny_folder, kv_cache_memory_bytes=160 * 384, kv_cache_dtype=dtype)
        for dtype in ("auto", "float32", "half")
    )
    assert (usual.max_model_len, named.max_model_len, half.max_model_len) == (160, 160, 320)
    assert sum(layer.blocks.nbytes for layer in runner_of(half)._cache.layers.values()) == 160 * 384
    assert usual._starter.fingerprint() == named._starter.fingerprint() != half._starter.fingerprint()


def test_off_fused_the_cache_has_the_weights_type(tiny_folder, load):
    refused("kv_cache_dtype.*dtype='float16' too", tiny_folder, runner="paged", **HALF)
    refused("kv_cache_dtype.*'auto' or 'float16' or 'float32'", tiny_folder, kv_cache_dtype="fp8")
    assert (
        runner_of(load(tiny_folder, runner="paged", dtype="float16", **HALF))._backend._model.layout.dtype
        is torch.float16
    )


@pytest.fixture
def room(monkeypatch):
    return lambda num_bytes: monkeypatch.setattr("sideloop_engine.system.hardware.obtainable_memory", lambda: num_bytes)


@pytest.mark.parametrize("family", sorted(families()))
def test_the_weights_are_counted_from_the_config(family, tmp_path):
    model = reference_model(save_model(tmp_path, family, **copy.deepcopy(SETTINGS.get(family, {}))))
    matrices = [p for name, p in model.named_parameters() if p.ndim > 1 and "bias" not in name and p.shape[1] > 1]
    spec = families()[family].describe(Config(model.config))
    assert spec.num_weights == sum(matrix.numel() for matrix in matrices)


def test_a_model_that_cannot_fit_is_refused_with_the_option_that_would_fit(tiny_folder, load, room):
    count = sum(parameter.numel() for parameter in reference_model(tiny_folder).parameters())
    room(3 * count)
    refused(r'need 0\.328 MB of memory, and 0\.247 MB is free\. With dtype="bfloat16" they need 0\.164 MB', tiny_folder)
    assert load(tiny_folder, dtype="bfloat16").runner == "fused"
    room(1.5 * count)
    refused('With quantization="int8"', tiny_folder)
    assert load(tiny_folder, quantization="int8").runner == "fused"
    room(count)
    refused('With quantization="int4"', tiny_folder, quantization="int8")
    assert load(tiny_folder, quantization="int4").runner == "fused"
    room(count / 2)
    refused("smaller model", tiny_folder, quantization="int4")


def test_a_huge_model_is_refused_before_its_weights_are_fetched(folder):
    edit_json(folder / "config.json", hidden_size=2**17, intermediate_size=2**21, num_hidden_layers=40)
    (folder / "model.safetensors").unlink()
    refused(r"need 65,9\d\d\.\d GB", folder)


def test_the_other_runners_refuse_too_and_a_live_model_does_without_a_copy(tiny_folder, tmp_path, load, room):
    folder, model = sweep.save(sweep.build("gpt2"), tmp_path), reference_model(tiny_folder)
    room(1000)
    refused("need .* of memory", folder)
    handle = load(model, tokenizer=tiny_folder)
    assert (handle.runner, "a copy of its weights needs" in handle.runner_reason) == ("paged", True)
