"""What must hold for every family on `fused`. A new file in `families/` is tested by being there."""

import copy

import numpy as np
import pytest
import torch

import sideloop
from sideloop_engine.families.registry import families
from sideloop_engine.scheduling.pacer import Pacer
from support import (
    Gate,
    assert_matches_transformers,
    gist,
    is_from_cache,
    random_tokens,
    reference_model,
    refused,
    runner_of,
    slow,
)
from tiny import VOCAB_SIZE, save_model
from tiny_families import SETTINGS, VARIANTS
from tiny_lora import adapt, assert_serves

MODELS = {name: (name, SETTINGS.get(name, {})) for name in sorted(families())} | VARIANTS
SCORED = {"max_tokens": 12, "ignore_eos": True, "logprobs": VOCAB_SIZE}
PROMPT = random_tokens(41)
# With two tokens to choose from, speculation is often right and often wrong.
SAMPLED = {
    "max_tokens": 30,
    "ignore_eos": True,
    "logprobs": 20,
    "temperature": 1,
    "seed": 3,
    "allowed_token_ids": [20, 21],
}
PROMPTS = [random_tokens(40) + random_tokens(length, seed=length) for length in (0, 9, 30, 70)]
# For what the families differ little in, one of each kind is quick.
KINDS = ("llama", "gemma4_text", "gpt_oss", "phi3", "qwen3_5_moe_text", "lfm2")
mostly_slow = pytest.mark.parametrize("tiny", [name if name in KINDS else slow(name) for name in MODELS], indirect=True)


class Tiny:
    def __init__(self, name, folder):
        family, settings = MODELS[name]
        self.name, self.folder = name, save_model(folder, family, **copy.deepcopy(settings))
        self.model = reference_model(folder, attn_implementation="eager")
        self.alone = sideloop.load(folder, num_threads=1, enable_prefix_caching=False, speculative=False, cache=False)
        self.expected = gist(self.alone.generate(PROMPT, **SCORED))


@pytest.fixture(scope="module", params=MODELS)
def tiny(request, tmp_path_factory):
    with (tiny := Tiny(request.param, tmp_path_factory.mktemp("family"))).alone:
        yield tiny


def test_replies_scores_and_embeddings_match_transformers(tiny):
    handle = tiny.alone
    assert (handle.runner, handle.runner_reason) == ("fused", None)
    for length in (1, 41, 300):
        assert_matches_transformers(tiny.model, handle.generate(random_tokens(length, seed=length), **SCORED))
    with torch.no_grad():
        states, logits = tiny.model.model(tokens := torch.tensor([PROMPT])).last_hidden_state, tiny.model(tokens).logits
    np.testing.assert_allclose(handle.embed([PROMPT]), states.mean(1), atol=1e-3)
    expected = logits[0, 29:-1].log_softmax(-1).gather(1, tokens[0, 30:, None]).flatten()
    assert handle.score(PROMPT[:30], [PROMPT[30:]])[0].token_logprobs == pytest.approx(expected.tolist(), abs=1e-3)
    assert handle.generate(PROMPT, choices=["the", "dog"]).text in ("the", "dog")


@mostly_slow
def test_the_prepared_cache_stands_in_for_the_files(tiny, load):
    _, handle = load(tiny.folder), load(tiny.folder)
    assert is_from_cache(handle)
    assert gist(handle.generate(PROMPT, **SCORED)) == tiny.expected
    assert handle._starter.fingerprint() == tiny.alone._starter.fingerprint()
    name, weight = [pair for pair in tiny.model.state_dict().items() if pair[1].dim() == 2][1]
    for each in (handle, plain := load(tiny.folder, cache=False)):
        each.update_weights({name: -weight})
    assert gist(handle.generate(PROMPT, **SCORED)) == gist(plain.generate(PROMPT, **SCORED)) != tiny.expected


def test_results_are_bit_identical_however_the_work_is_cut(tiny, load, monkeypatch):
    expected = [gist(tiny.alone.generate(prompt, **SAMPLED)) for prompt in PROMPTS]

    def run(handle):
        with Gate(handle) as gate:
            futures = [handle.submit(prompt, **SAMPLED) for prompt in PROMPTS]
            gate.open()
            assert [gist(future.result()) for future in futures] == expected
        return [chunk for plan in gate.plans for chunk in plan]

    monkeypatch.setattr(Pacer, "seconds", lambda _, rows, passes=1, *rest: passes)  # so speculation always pays
    handle = load(tiny.folder, num_threads=3, max_num_batched_tokens=23, block_size=5)
    assert any(chunk.verifications for chunk in run(handle))
    assert min(chunk.first_position for chunk in run(handle)) >= 35, "the cache was missed"

    monkeypatch.setattr(Pacer, "passes_worth_joining", lambda _: 4)
    spec = runner_of(handle)._spec
    bytes_per_token = 4 * sum(attention.cached_values_per_token for attention in spec.attentions)
    tight = load(tiny.folder, kv_cache_memory_bytes=148 * bytes_per_token, block_size=4, speculative=False)
    assert any(chunk.extra_passes for chunk in run(tight))

    one_seat = load(tiny.folder, max_num_seqs=1, enable_prefix_caching=False)
    with Gate(one_seat) as gate:
        preempted = one_seat.submit(PROMPTS[0], priority=1, **SAMPLED)
        gate.wait()
        gate.step(9)
        one_seat.submit([5], max_tokens=1)
        gate.open()
        assert gist(preempted.result()) == expected[0]
    assert sum(chunk.first_position == 0 for plan in gate.plans for chunk in plan) == 3


def test_a_second_turn_reuses_the_first(tiny, load):
    handle = load(tiny.folder)
    first = handle.generate(PROMPT, max_tokens=30, ignore_eos=True)
    history = PROMPT + first.token_ids + [7, 8, 9]
    second = handle.generate(history, **SCORED)
    assert second.num_cached_tokens == 64
    assert gist(second) == gist(tiny.alone.generate(history, **SCORED))


@mostly_slow
def test_rounded_weights_stay_close_and_are_bit_identical_too(tiny, load):
    errors = {}
    for quantization in ("int8", "int4"):
        handle = load(tiny.folder, quantization=quantization, max_num_batched_tokens=23)
        outputs = [future.result() for future in [handle.submit(prompt, **SAMPLED) for prompt in PROMPTS]]
        handle.update_weights({"model.embed_tokens.weight": tiny.model.model.embed_tokens.weight})  # the rest is kept
        assert gist(handle.generate(PROMPTS[-1], **SAMPLED)) == gist(outputs[-1])
        ours, exact = (np.array(h.score([5], [PROMPT])[0].token_logprobs) for h in (handle, tiny.alone))
        errors[quantization] = np.median(abs(ours - exact))
    assert 0 < errors["int8"] < 0.25  # logprobs spread over several nats
    assert 1 < errors["int4"] / errors["int8"] < 32  # its steps are 17 times as wide


@mostly_slow
def test_an_adapter_on_every_linear_layer(tiny, tmp_path):
    linears = [path for path, module in tiny.model.model.named_modules() if type(module) is torch.nn.Linear]
    if tiny.model.config.model_type == "qwen3_moe":  # PEFT would take a dense block's names for the experts'
        linears = [path for path in linears if ".mlp." not in path]
    model = adapt(tiny.folder, tmp_path, target_modules="|".join(f"model.{path}" for path in linears))
    assert_serves(tiny.alone, model, lora=tmp_path)


@mostly_slow
def test_a_live_model_and_updates_of_the_weights(tiny, load):
    model = copy.deepcopy(tiny.model)
    live, stored = load(model, tokenizer=tiny.folder), load(tiny.folder)
    assert (live.runner, gist(live.generate(PROMPT, **SCORED))) == ("fused", tiny.expected)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(0.9)
    stored.update_weights(model.state_dict())
    assert_matches_transformers(model, output := live.generate(PROMPT, **SCORED))
    assert gist(stored.generate(PROMPT, **SCORED)) == gist(output)


@pytest.mark.slow
def test_two_stages_are_bit_identical_to_one(tiny, load):
    if any(attention.shares for attention in runner_of(tiny.alone)._spec.attentions):
        return refused("share keys across the stages", tiny.folder, pipeline_parallel_size=2, runner="fused")
    staged = load(tiny.folder, pipeline_parallel_size=2, max_num_batched_tokens=23)
    assert staged.runner == "fused"
    expected = [gist(tiny.alone.generate(prompt, **SAMPLED)) for prompt in PROMPTS]
    for _ in ("cold", "warm"):
        assert [gist(f.result()) for f in [staged.submit(prompt, **SAMPLED) for prompt in PROMPTS]] == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["ibm-granite/granite-4.0-350m", "ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM3-3B"]
)
@pytest.mark.timeout(900)
def test_real_weights_match_transformers(name):
    with sideloop.load(name) as handle:  # closed first, since the largest takes 12 GB in float32
        assert handle.runner == "fused"
        prompts = ("Why is the sky blue?", "Summarize this. " + "The tide came in over the flats at dusk. " * 25)
        outputs = [handle.generate(prompt, max_tokens=24, logprobs=20, temperature=0) for prompt in prompts]
    model = reference_model(name)
    for output in outputs:
        assert_matches_transformers(model, output)
