"""The `cuda` runner from end to end, on tiny models."""

import copy

import numpy as np
import pytest
import torch

import sideloop
from both_runners import assert_adapters_share_a_replay, assert_serves
from sideloop_engine.families.registry import families
from sideloop_engine.protocol.plan import CARRIED
from support import DEADLINE, Gate, assert_matches_transformers, gist, inject, random_tokens, reference_model, share
from tiny import VOCAB_SIZE, save_model
from tiny_families import SETTINGS, VARIANTS

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("error:.*(Triton kernels|CUDA graphs) are not used")

SCORED = {"max_tokens": 5, "ignore_eos": True, "logprobs": 20, "temperature": 0}
SMALL = {"runner": "cuda", "max_num_seqs": 4, "kv_cache_memory_bytes": 2**22, "dtype": "float32"}
HYBRIDS = {"lfm2", "qwen3_5_text", "qwen3_5_moe_text"}
MODELS = {name: (name, SETTINGS.get(name, {})) for name in sorted(families())} | VARIANTS


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("one layer"), num_hidden_layers=1)


@pytest.fixture(scope="module")
def handle(one_layer, device, graphs):
    yield from share(one_layer, device=device, block_size=4, **SMALL)


@pytest.fixture(scope="module")
def exact(one_layer):
    yield from share(one_layer, device="cpu", runner="fused")


@pytest.fixture
def plans(handle, monkeypatch):
    runner, seen = handle._host.model().runner, []
    monkeypatch.setattr(runner, "execute", runner.execute)  # so that it is put back
    inject(handle, seen.append)
    return seen


@pytest.mark.parametrize("name", [name for name, (family, _) in MODELS.items() if family not in HYBRIDS])
def test_every_family_matches_transformers(name, device, tmp_path, load, replays):
    family, settings = MODELS[name]
    handle = load(save_model(tmp_path, family, **copy.deepcopy(settings)), device=device, **SMALL)
    assert (handle.runner, handle.runner_reason) == ("cuda", None)
    replays.clear()
    lengths = (3, 9, 70 if family == "ministral3" else 18)  # past the position at which its queries grow
    assert_serves(handle, reference_model(tmp_path, attn_implementation="eager"), lengths)
    assert 3 in replays  # padded to a bucket of 4


def test_a_reply_is_planned_a_step_ahead_and_replayed(handle, one_layer, plans, replays):
    assert_matches_transformers(reference_model(one_layer), handle.generate(random_tokens(6), **SCORED))
    assert [chunk.token_ids[0] == CARRIED for (chunk,) in plans] == [False, False, True, True, True]
    assert replays == [1, 1, 1, 1]


def test_replies_that_end_early_and_late_leave_the_others_as_they_were(handle, exact, plans):
    common = {"temperature": 1.2, "top_k": 30, "top_p": 0.9, "repetition_penalty": 1.4, "frequency_penalty": 0.5}
    prompts = [random_tokens(5, seed) for seed in range(6)]  # two wait for a seat
    requests = [common | {"seed": seed, "max_tokens": 4 + 2 * seed, "ignore_eos": True} for seed in range(6)]
    requests[3]["stop_token_ids"] = [exact.generate(prompts[3], **requests[3]).token_ids[3]]
    requests[4]["min_tokens"] = 6
    with Gate(handle):
        futures = [handle.submit(prompt, **request) for prompt, request in zip(prompts, requests, strict=True)]
    for future, prompt, request in zip(futures, prompts, requests, strict=True):
        assert gist(future.result(DEADLINE)) == gist(exact.generate(prompt, **request))
    assert sum(plan[0].token_ids[0] == CARRIED for plan in plans) > len(plans) / 2
    # The step that ran past the stop token has left nothing wrong in the prefix cache.
    longer = prompts[3] + futures[3].result().token_ids + [9, 9, 9]
    output = handle.generate(longer, max_tokens=3)
    assert output.num_cached_tokens >= 8 and output.token_ids == exact.generate(longer, max_tokens=3).token_ids


@pytest.mark.parametrize("failing", [2, 3, 4])
def test_a_failed_step_is_retried_and_the_one_behind_it_is_dropped(handle, exact, plans, failing):
    def fail_once(plan):
        if len(plans) == failing and len(plan) == 2 and not failed:
            failed.append(plan)
            raise torch.OutOfMemoryError("no room")

    failed, prompts = [], [random_tokens(3, seed + 10 * failing) for seed in range(2)]
    inject(handle, fail_once)
    outputs = handle.batch(prompts, max_tokens=8, ignore_eos=True, progress=False).results()
    assert failed
    assert [o.token_ids for o in outputs] == [
        exact.generate(p, max_tokens=8, ignore_eos=True).token_ids for p in prompts
    ]


def test_scores_embeddings_constraints_and_processors(handle, exact):
    prompt = random_tokens(7)
    assert handle.score(prompt, [[7, 8]])[0].logprob == pytest.approx(
        exact.score(prompt, [[7, 8]])[0].logprob, abs=1e-3
    )
    np.testing.assert_allclose(handle.embed([prompt]), exact.embed([prompt]), atol=1e-3)
    processed = {"max_tokens": 3, "logits_processors": [lambda tokens, logits: -logits]}
    assert handle.generate(prompt, **processed).token_ids == exact.generate(prompt, **processed).token_ids
    pytest.importorskip("llguidance")
    assert handle.generate([5], regex="[a-f]{3}").text == exact.generate([5], regex="[a-f]{3}").text


def test_hidden_states_steering_and_the_lens(handle, exact):
    settings = SCORED | {"steer": sideloop.Steering(np.linspace(-2, 2, 48), layer=0), "hidden_states": [0]}
    ours, theirs = (each.generate(random_tokens(6), **settings) for each in (handle, exact))
    assert ours.token_ids == theirs.token_ids != handle.generate(random_tokens(6), **SCORED).token_ids
    np.testing.assert_allclose(ours.hidden_states[0], theirs.hidden_states[0], atol=1e-3)
    ours, theirs = (each.lens(random_tokens(6), top_k=2) for each in (handle, exact))
    np.testing.assert_array_equal(ours.token_ids, theirs.token_ids)


def test_adapters_share_a_replay(device, tmp_path, load, replays):
    pytest.importorskip("peft")
    folder = save_model(tmp_path, "phi3", num_hidden_layers=1, pad_token_id=0)  # whose layers have several slices
    assert_adapters_share_a_replay(load(folder, device=device, **SMALL), folder, replays, ["qkv_proj"])


def test_an_image_and_the_positions_after_it(device, tmp_path, load, replays):
    pytest.importorskip("PIL")
    import tiny_vision

    tiny = tiny_vision.TinyVision(tmp_path, "qwen2_vl", num_hidden_layers=1)
    handle, messages = load(tmp_path, device=device, **SMALL), [tiny_vision.turn(tiny_vision.noise(24, 16))]
    replays.clear()
    tiny_vision.assert_matches_transformers(tiny.model, tiny.processor, messages, handle.generate(messages, **SCORED))
    assert replays == [1, 1, 1, 1]


def test_updates_and_sleep(device, one_layer, load, graphs):
    handle, model = load(one_layer, device=device, **SMALL), reference_model(one_layer)
    handle.sleep()
    name = "model.layers.0.self_attn.k_proj.weight"  # a part of a stacked matrix
    handle.update_weights({name: model.state_dict()[name].mul_(-1)})
    assert_serves(handle, model, [5])
    handle.sleep()
    assert_serves(handle, model, [6])
    handle.update_weights(model := reference_model(one_layer))
    assert_serves(handle, model, [5])


def test_an_update_may_tie_the_head(device, one_layer, tmp_path, load, graphs):
    handle = load(one_layer, device=device, **SMALL)
    model = reference_model(save_model(tmp_path, num_hidden_layers=1, tie_word_embeddings=True))
    handle.update_weights(model)
    served = handle._host.model().runner._model
    matrices = served.weights.packed.matrices
    assert matrices[served.spec.head,] == matrices[served.spec.embedding,]
    assert_serves(handle, model, [5])


def test_a_gguf_file_stays_packed(device, tmp_path, load, graphs):
    pytest.importorskip("gguf")
    from tiny_gguf import save_gguf

    model = save_gguf(path := tmp_path / "mixed.gguf")
    handle = load(path, device=device, **SMALL)
    assert handle._host.model().runner._model.weights.packed.num_bytes < 1.05 * path.stat().st_size
    assert_serves(handle, model, [5])


@pytest.mark.parametrize(("quantization", "error"), [(None, 0.05), ("int8", 0.1), ("int4", 1.0)])
def test_float16_and_rounded_weights(quantization, error, device, one_layer, load, graphs):
    handle = load(one_layer, device=device, quantization=quantization, **SMALL | {"dtype": "float16"})
    forms = {matrix.coding is None for matrix in handle._host.model().runner._model.weights.packed.distinct}
    assert forms == {quantization is None}
    output = handle.generate(prompt := random_tokens(9), max_tokens=3, logprobs=VOCAB_SIZE)
    exact = reference_model(one_layer)(torch.tensor([prompt])).logits[0, -1].log_softmax(-1).detach()
    assert np.mean([abs(entry.logprob - exact[token]) for token, entry in output.logprobs[0].items()]) < error / 2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_step_waits_for_nothing_but_its_own_event(handle):
    settings = SCORED | {"temperature": 1, "top_p": 0.9, "repetition_penalty": 1.1, "logit_bias": {5: 1}}
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert len(handle.generate([7, 8], **settings).token_ids) == SCORED["max_tokens"]
    finally:
        torch.cuda.set_sync_debug_mode("default")
