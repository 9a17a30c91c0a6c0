"""A draft model gives several tokens a step, and never other tokens."""

import copy
import itertools

import pytest
import torch

from sideloop_engine.runners.fused import drafting
from sideloop_engine.scheduling.pacer import Pacer
from sideloop_engine.serving.speculation import DraftProposer, NgramProposer
from support import SMOL, Gate, gist, inject, is_from_cache, random_tokens, reference_model, refused, runner_of, slow
from tiny import VOCAB_SIZE, make_tokenizer, save_model
from tiny_families import SETTINGS
from tiny_gguf import save_gguf
from tiny_lora import adapt
from tiny_tools import Pet

LONG = {"max_tokens": 60, "ignore_eos": True}
REQUESTS = [
    LONG | {"logprobs": 2},
    LONG | {"logprobs": 0, "seed": 3, "temperature": 0.4, "top_p": 0.9, "n": 2},
    LONG | {"logprobs": 1, "repetition_penalty": 1.3, "frequency_penalty": 0.5},
    LONG | {"min_tokens": 23, "stop_token_ids": list(range(20, 60)), "prompt_logprobs": 1},
    LONG | {"logit_bias": {VOCAB_SIZE - 1: 5}, "seed": 1, "temperature": 1},
    {"max_tokens": 2},
    {"json_schema": Pet, "max_tokens": 20},
]


@pytest.fixture
def always_drafts(monkeypatch):
    """Three tokens a step, whatever they cost."""
    monkeypatch.setattr(Pacer, "break_even", lambda *_: 0.0)
    monkeypatch.setattr(Pacer, "seconds", lambda *_: 1.0)
    monkeypatch.setattr(Pacer, "passes_worth_joining", lambda _: 1)
    monkeypatch.setattr(NgramProposer, "proposals", lambda _: iter(()))
    proposals = DraftProposer.proposals
    monkeypatch.setattr(DraftProposer, "proposals", lambda _: itertools.islice(proposals(DraftProposer()), 3))


def shaken(folder, target, spread, vocab_size=VOCAB_SIZE):
    """A model that often agrees with the one in `folder`."""
    model, noise = reference_model(folder), torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        parameter.data += spread * torch.randn(parameter.shape, generator=noise)
    with torch.random.fork_rng():
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    model.save_pretrained(target)
    make_tokenizer().save_pretrained(target)
    return target


def steps_for(handle, *arguments, **settings):
    before = handle.stats().steps
    output = handle.generate(*arguments, **settings)
    return handle.stats().steps - before, output


@pytest.mark.parametrize(
    ("family", "vocab_size"), [("llama", 390), slow("llama", 450), slow("gemma3_text", VOCAB_SIZE)]
)
def test_a_draft_changes_no_result(family, vocab_size, tmp_path, load, always_drafts):
    folder = save_model(tmp_path / "model", family, **copy.deepcopy(SETTINGS.get(family, {})))
    adapt(folder, tmp_path / "lora")
    requests = [*REQUESTS, REQUESTS[0] | {"lora": tmp_path / "lora", "hidden_states": [0]}]
    prompts = [random_tokens(5 + 25 * i, i) for i in range(len(requests))]
    plain = load(folder, speculative=False, num_threads=1)
    expected = [plain.generate(prompt, **each) for prompt, each in zip(prompts, requests, strict=True)]
    tight = {"block_size": 4, "kv_cache_memory_bytes": 300_000 * (1 + (family != "llama"))}  # so some are preempted
    drafted = load(folder, draft_model=shaken(folder, tmp_path / "draft", 0.01, vocab_size), **tight)
    outputs = [drafted.generate(prompt, **each) for prompt, each in zip(prompts, requests, strict=True)]
    assert list(map(gist, outputs)) == list(map(gist, expected))
    assert (outputs[-1].hidden_states[0] == expected[-1].hidden_states[0]).all()
    assert 0.3 < drafted.stats().steps / plain.stats().steps < 0.8  # so it is both right and wrong
    with Gate(drafted) as gate:
        futures = [drafted.submit(prompt, **each) for prompt, each in zip(prompts, requests, strict=True)]
        gate.open()
        assert [gist(future.result()) for future in futures] == list(map(gist, expected))
    assert any(sum(bool(chunk.known_tokens) for chunk in plan) > 1 for plan in gate.plans)


@pytest.mark.slow
def test_a_hybrid_takes_a_draft(tmp_path, tiny_folder, load, always_drafts):
    folder, few = save_model(tmp_path, "lfm2", **SETTINGS["lfm2"]), LONG | {"temperature": 50, "seed": 1, "logprobs": 1}
    steps, output = steps_for(load(folder, draft_model=tiny_folder), [5, 6], **few)
    assert gist(output) == gist(load(folder, speculative=False).generate([5, 6], **few))
    assert steps < 60


def test_a_model_that_drafts_for_itself_is_always_right_and_reads_each_token_once(
    tmp_path, load, always_drafts, monkeypatch
):
    """So the draft's cache is right through shared prefixes, blocks that are used again, and sleep."""
    read, chunk = [], drafting.Drafter._chunk
    monkeypatch.setattr(
        drafting.Drafter, "_chunk", lambda *given: (read.append(given[-1] - given[-2]), chunk(*given))[1]
    )
    save_gguf(path := tmp_path / "model.gguf")
    handle = load(path, draft_model=path, block_size=4, kv_cache_memory_bytes=400 * 2048)  # 400 tokens
    settings = {"max_tokens": 41, "ignore_eos": True, "temperature": 1, "seed": 2}
    prompt = random_tokens(300)
    for again, catching_up in [(prompt, 2), ([*prompt[:290], 9], 0), (random_tokens(300, 1), 2), (prompt, 1)]:
        read.clear()
        inject(handle, (plans := []).append)
        assert len(handle.generate(again, **settings).token_ids) == 41
        assert sum(bool(plan[0].known_tokens) for plan in plans) == 10 + catching_up
        assert max(read) <= 128 and sum(read) < 25 + 300 * bool(catching_up)
    handle.sleep()
    assert runner_of(handle)._drafter is None
    assert steps_for(handle, [5, 6], **settings)[0] == 11


def test_a_draft_that_is_wrong_is_soon_left_alone_and_then_tried_now_and_again(
    tiny_folder, tmp_path, load, monkeypatch
):
    def observe(pacer, *_):  # as a large model's steps are
        pacer._quickest_step, pacer._work_per_second = 0.1, 100

    monkeypatch.setattr(Pacer, "observe", observe)
    monkeypatch.setattr(NgramProposer, "proposals", lambda _: iter(()))
    draft = save_model(tmp_path, hidden_size=32, intermediate_size=32, num_hidden_layers=1)
    handle, plans = load(tiny_folder, draft_model=draft), []
    inject(handle, plans.append)
    handle.generate([5, 6], max_tokens=300, ignore_eos=True)
    drafted = [len(plan[0].verifications) for plan in plans]
    assert drafted[1] >= 1 and 0 < sum(drafted[100:]) < 30


def test_the_cache_option_counts_the_drafts_and_both_start_from_the_prepared_cache(tiny_folder, tmp_path, load):
    draft, size = shaken(tiny_folder, tmp_path, 0.1), {"kv_cache_memory_bytes": 16 * 384 * 30}
    assert load(tiny_folder, **size).stats().total_blocks == 30
    handle = load(tiny_folder, draft_model=draft, **size)
    assert (handle.stats().total_blocks, is_from_cache(handle)) == (20, True)
    assert {matrix.coding.bits for matrix in runner_of(handle)._draft.weights.distinct} == {8}


def test_each_load_says_once_that_it_compiles(tiny_folder, load, monkeypatch, capsys):
    monkeypatch.setattr("sideloop_kernels.cpu.jit.Native.needs_compiling", lambda _: True)
    for _ in range(2):
        load(tiny_folder, draft_model=tiny_folder)
        assert capsys.readouterr().err.count("compiling CPU kernels") == 1


def test_what_cannot_draft_is_refused_by_name(tiny_folder, tmp_path):
    other = save_model(tmp_path / "other", tokenizer=make_tokenizer("sentencepiece"))
    refused("draft_model=.*has another vocabulary: its token", tiny_folder, draft_model=other)
    refused(
        "draft_model=.*keep a state", tiny_folder, draft_model=save_model(tmp_path / "a", "lfm2", **SETTINGS["lfm2"])
    )
    refused("draft_model=.*cannot be used", tiny_folder, draft_model=tmp_path / "missing")
    refused("draft_model must be a Hub name", tiny_folder, draft_model=reference_model(other))
    refused("draft_model does not go with speculative=False", tiny_folder, draft_model=other, speculative=False)
    refused("draft_model does not go with pipeline", tiny_folder, draft_model=other, pipeline_parallel_size=2)
    refused("draft_model=.*needs the fused runner", tiny_folder, draft_model=tiny_folder, runner="paged")


@pytest.mark.slow
def test_smollm_drafts_for_a_larger_one(load):
    larger, settings = SMOL.replace("135M", "360M"), {"max_tokens": 60, "logprobs": 1}
    steps, output = steps_for(load(larger, draft_model=SMOL), "Why is the sky blue?", **settings)
    assert gist(output) == gist(load(larger, speculative=False).generate("Why is the sky blue?", **settings))
    assert steps < 0.8 * len(output.token_ids)
