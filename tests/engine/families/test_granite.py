"""Granite on `fused`, with each feature that is read off its spec."""

import copy

import numpy as np
import pytest
import torch
import transformers

from support import assert_matches_transformers, gist, random_tokens, reference_model, refused, runner_of
from tiny import VOCAB_SIZE, make_tokenizer, save_model
from tiny_lora import adapt, assert_serves

SCORED = {"max_tokens": 12, "ignore_eos": True, "logprobs": VOCAB_SIZE}
PROMPTS = [random_tokens(length, seed=length) for length in (1, 41, 300)]
SCALES = {"embedding_multiplier": 12, "attention_multiplier": 0.11, "residual_multiplier": 0.263, "logits_scaling": 3}
DENSE = SCALES | {
    "layer_types": ["attention"] * 2,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 70,
    "mamba_n_heads": 4,
    "position_embedding_type": "rope",
}
MODELS = {
    "granite": ("granite", SCALES | {"attention_bias": True, "mlp_bias": True}),
    "granite 4": ("granitemoehybrid", DENSE | {"tie_word_embeddings": True, "dtype": torch.bfloat16}),
    "no positions": ("granitemoehybrid", DENSE | {"position_embedding_type": "nope", "attention_bias": True}),
}


@pytest.fixture(scope="module", params=MODELS)
def granite(request, tmp_path_factory):
    family, settings = MODELS[request.param]
    return save_model(tmp_path_factory.mktemp("granite"), family, **settings)


def test_it_matches_transformers_and_is_bit_identical_in_a_batch(granite, load):
    handle, model = load(granite), reference_model(granite)
    assert handle.runner == "fused"
    outputs = [future.result() for future in [handle.submit(prompt, **SCORED) for prompt in PROMPTS]]
    alone = load(granite, num_threads=1, max_num_batched_tokens=7, speculative=False)
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        assert_matches_transformers(model, output)
        assert gist(alone.generate(prompt, **SCORED)) == gist(output)
    with torch.no_grad():
        states = model.model(torch.tensor(PROMPTS[1:2])).last_hidden_state
    np.testing.assert_allclose(handle.embed(PROMPTS[1:2]), states.mean(1), atol=1e-4)


def test_it_needs_no_kernel_that_llama_does_not(granite, tmp_path, load):
    def kernels(folder):
        return {phase.kernel for phase in runner_of(load(folder))._step().program.phases}

    dtype = transformers.AutoConfig.from_pretrained(granite).dtype
    assert kernels(granite) <= kernels(save_model(tmp_path, dtype=dtype))


def test_an_adapter_on_every_linear_layer(granite, tmp_path, load):
    model = adapt(granite, tmp_path)
    assert_serves(load(granite, runner="fused"), model, lora=tmp_path)


@pytest.mark.parametrize("options", [{}, {"quantization": "int8"}], ids=str)
def test_a_partial_update_keeps_the_other_weights(granite, load, options):
    handle = load(granite, **options)
    before = handle.generate(PROMPTS[1], **SCORED)
    handle.update_weights({"model.norm.weight": reference_model(granite).model.norm.weight})
    assert gist(handle.generate(PROMPTS[1], **SCORED)) == gist(before)


def test_a_live_model_with_an_edited_scale_goes_to_another_runner(granite, load):
    model = reference_model(granite)
    edited = copy.deepcopy(model)
    edited.model.layers[1].residual_multiplier = 2.0
    for each, is_fused in ((model, True), (edited, False)):
        handle = load(each, tokenizer=make_tokenizer())
        assert (handle.runner == "fused") == is_fused
        assert_matches_transformers(each, handle.generate(PROMPTS[1], **SCORED))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"num_local_experts": 2, "num_experts_per_tok": 1}, "num_local_experts=2"),
        ({"layer_types": ["mamba", "attention"]}, "layer_types"),
    ],
)
def test_experts_and_mamba_layers_are_declined(tmp_path, changes, reason):
    refused(reason, save_model(tmp_path, "granitemoehybrid", **DENSE | changes), runner="fused")


@pytest.mark.slow
def test_two_stages_are_bit_identical_to_one(granite, load):
    whole, staged = load(granite), load(granite, pipeline_parallel_size=2)
    assert gist(staged.generate(PROMPTS[1], **SCORED)) == gist(whole.generate(PROMPTS[1], **SCORED))


@pytest.mark.slow
def test_the_real_model_matches_transformers(load):
    handle, model = load(name := "ibm-granite/granite-4.0-350m"), reference_model(name)
    assert handle.runner == "fused"
    for prompt in ("Why is the sky blue?", "Summarize this. " + "The tide came in over the flats at dusk. " * 40):
        assert_matches_transformers(model, handle.generate(prompt, max_tokens=40, logprobs=20))
