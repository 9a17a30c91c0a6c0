"""The fused runner against transformers, and against itself under every way of cutting the work."""

import pytest
import torch

import sideloop
from support import SMOL, Gate, assert_matches_transformers, random_tokens, reference_model
from tiny import VOCAB_SIZE, save_model

SCORED = {"max_tokens": 24, "ignore_eos": True, "logprobs": VOCAB_SIZE}


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


ORIGINAL = {"original_max_position_embeddings": 128}
MODELS = {
    "llama": ("llama", {}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "odd sizes": ("llama", {"hidden_size": 35, "num_attention_heads": 5, "num_key_value_heads": 1, "head_dim": 10}),
    "no grouping": ("llama", {"num_key_value_heads": 4, "head_dim": 80, "intermediate_size": 7}),
    "bfloat16 shards": ("llama", {"dtype": torch.bfloat16, "shard_size": "30KB"}),
    "float16": ("llama", {"dtype": torch.float16, "tie_word_embeddings": True}),
    "linear rope": ("llama", rope("linear", factor=4.0)),
    "dynamic rope": ("llama", rope("dynamic", factor=4.0)),
    "llama3 rope": ("llama", rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL)),
    "yarn rope": ("qwen2", rope("yarn", factor=4.0, **ORIGINAL)),
    "mistral": ("mistral", {"sliding_window": None}),
    "mistral window": ("mistral", {"sliding_window": 19}),
    "mistral wide window": ("mistral", {"sliding_window": 67}),
    "qwen2": ("qwen2", {"sliding_window": 5}),  # which use_sliding_window leaves off
    "qwen2 window": ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 24, "tie_word_embeddings": True, "dtype": torch.bfloat16}),
    "qwen3 biases": ("qwen3", {"attention_bias": True, "rms_norm_eps": 0.1}),
}


@pytest.mark.parametrize("name", MODELS)
def test_tiny_models_match_transformers(name, tmp_path, load):
    family, settings = MODELS[name]
    handle = load(save_model(tmp_path, family, **settings))
    futures = [handle.submit(random_tokens(length, seed=length), **SCORED) for length in (1, 16, 41, 300)]
    model = reference_model(tmp_path)
    for future in futures:
        assert_matches_transformers(model, future.result())


@pytest.mark.parametrize("dtype", ["bfloat16", torch.float16, "float32"])
def test_dtype_rounds_the_weights(dtype, tiny_folder, load):
    output = load(tiny_folder, dtype=dtype).generate(random_tokens(20), **SCORED)
    model = reference_model(tiny_folder)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype).float()
    assert_matches_transformers(model, output)


@pytest.mark.slow
def test_smollm_matches_transformers(smol):
    model = reference_model(SMOL)
    for prompt in ("Why is the sky blue?", "Summarize this. " + "The tide came in over the flats at dusk. " * 40):
        output = smol.generate(prompt, max_tokens=40, logprobs=20)
        assert_matches_transformers(model, output)
        inputs = smol.tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)
        assert output.prompt_token_ids == inputs["input_ids"]
    generated = model.generate(torch.tensor([output.prompt_token_ids]), max_new_tokens=40, do_sample=False)
    assert generated[0].tolist() == output.prompt_token_ids + output.token_ids


PROMPTS = [random_tokens(40) + random_tokens(length, seed=length) for length in (0, 1, 9, 30, 55, 70)]
SAMPLED = SCORED | {"max_tokens": 40, "temperature": 0.9, "top_p": 0.95, "seed": 3, "frequency_penalty": 0.3}


@pytest.fixture(scope="module", params=["llama", "mistral window"])
def solo(request, tmp_path_factory):
    """A folder, and each prompt's logprobs over the whole vocabulary when it runs alone and uncached."""
    family, settings = MODELS[request.param]
    folder = save_model(tmp_path_factory.mktemp("solo"), family, hidden_size=192, intermediate_size=600, **settings)
    with sideloop.load(folder, num_threads=1, enable_prefix_caching=False) as handle:
        return folder, [handle.generate(prompt, **SAMPLED).logprobs for prompt in PROMPTS]


@pytest.mark.parametrize(
    "options",
    [{}, {"num_threads": 1}, {"num_threads": 5}, {"max_num_batched_tokens": 7}, {"block_size": 3}, {"block_size": 64}],
    ids=str,
)
def test_logits_are_bit_identical_batched_chunked_and_cached(solo, options, load):
    folder, expected = solo
    handle = load(folder, **options)
    for _ in ("cold", "warm"):
        outputs = [future.result() for future in [handle.submit(prompt, **SAMPLED) for prompt in PROMPTS]]
        assert [output.logprobs for output in outputs] == expected
    assert outputs[-1].num_cached_tokens >= 64


# Only a sequence that is shorter than its window grows, and so is sure to crowd out another.
@pytest.mark.parametrize("solo", ["llama", "mistral wide window"], indirect=True)
@pytest.mark.parametrize("caching", [True, False])
def test_logits_are_bit_identical_after_preemption(solo, caching, load):
    folder, expected = solo
    bytes_per_token = 2 * 2 * 2 * 48 * 4
    handle = load(folder, kv_cache_memory_bytes=180 * bytes_per_token, block_size=4, enable_prefix_caching=caching)
    with Gate(handle) as gate:
        futures = [handle.submit(prompt, **SAMPLED) for prompt in PROMPTS]
        gate.open()
        assert [future.result().logprobs for future in futures] == expected
    chunks = [chunk for plan in gate.plans for chunk in plan if chunk.sample]
    assert any(len(c.token_ids) > 1 and len(c.sample.history) > c.sample.prompt_length for c in chunks), (
        "none preempted"
    )


@pytest.mark.slow
def test_smollm_is_bit_identical_in_a_crowd(smol, load):
    settings = {"max_tokens": 12, "logprobs": 200}
    prompts = [f"Tell me about the number {'very ' * count}large." for count in range(0, 40, 5)]
    alone = load(SMOL, num_threads=1, enable_prefix_caching=False).generate(prompts[-1], **settings)
    crowd = [future.result() for future in [smol.submit(prompt, **settings) for prompt in prompts]]
    assert crowd[-1].logprobs == alone.logprobs
