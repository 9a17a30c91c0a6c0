"""Guesses and joined passes give several tokens a step, and never other tokens."""

import itertools
import threading
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sideloop_engine.scheduling.pacer import Pacer
from sideloop_engine.serving.speculation import NgramProposer
from support import ENDLESS, SMOL, Gate, gist, random_tokens, refused, runner_of
from tiny_lora import adapt
from tiny_tools import Pet

FEW = {"allowed_token_ids": [20, 21, 22], "ignore_eos": True}  # so that a random model repeats itself
REQUESTS = [
    {"max_tokens": 70, "logprobs": 2, **FEW},
    {"max_tokens": 50, "logprobs": 0, "seed": 3, "temperature": 0.4, "top_p": 0.9, "n": 2, **FEW},
    {"max_tokens": 41, "logprobs": 1, "repetition_penalty": 1.1, "frequency_penalty": 0.05, **FEW},
    {"max_tokens": 60, "min_tokens": 23, "stop_token_ids": [20, 21], "prompt_logprobs": 1, **FEW},
    {"max_tokens": 60, "min_tokens": 9, "stop": ["1", "2", "3"], **FEW},
    {"max_tokens": 2, **FEW},
    {"max_tokens": 500, "logprobs": 1, "seed": 1, **FEW},
]
UNPREDICTABLE = [
    {"json_schema": Pet, "max_tokens": 20},
    {"max_tokens": 20, "logits_processors": [lambda ids, logits: logits.roll(len(ids))]},
]


@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize("way", ["verifications", "extra_passes"])
def test_looking_ahead_changes_no_result(way, quantization, tiny_folder, load, monkeypatch, tmp_path):
    adapt(tiny_folder, tmp_path / "lora")
    requests = [*REQUESTS, REQUESTS[0] | {"lora": tmp_path / "lora"}, *UNPREDICTABLE]
    prompts = [random_tokens(5 + 3 * i, i) for i in range(len(requests))]
    monkeypatch.setattr(Pacer, "passes_worth_joining", lambda _: 1)
    plain = load(tiny_folder, speculative=False, quantization=quantization, num_threads=1)
    expected = [gist(plain.generate(prompt, **each)) for prompt, each in zip(prompts, requests, strict=True)]

    monkeypatch.setattr(Pacer, "passes_worth_joining", lambda _: 5 if way == "extra_passes" else 1)
    monkeypatch.setattr(Pacer, "break_even", lambda *_: 0.0)
    monkeypatch.setattr(Pacer, "seconds", lambda *_: 1.0)
    tight = {"block_size": 4, "kv_cache_memory_bytes": 540 * 384, "num_threads": 2}  # 540 tokens, so some are preempted
    ahead = load(tiny_folder, speculative=way == "verifications", quantization=quantization, **tight)
    with Gate(ahead) as gate:
        gate.open()
        assert [gist(ahead.generate(p, **each)) for p, each in zip(prompts, requests, strict=True)] == expected
        assert ahead.stats().steps < 0.8 * plain.stats().steps
        futures = [ahead.submit(prompt, **each) for prompt, each in zip(prompts, requests, strict=True)]
        assert [gist(future.result()) for future in futures] == expected
    assert any(sum(bool(getattr(chunk, way)) for chunk in plan) > 1 for plan in gate.plans)

    # The blocks that it filled on the way are as good as any.
    first = ahead.generate(prompts[0], **requests[0])
    follow_up = [*prompts[0], *first.token_ids, 9]
    again = ahead.generate(follow_up, **requests[0])
    assert again.num_cached_tokens == 72
    assert gist(again) == gist(plain.generate(follow_up, **requests[0]))


def test_smollm_copies_a_passage_in_a_few_steps(smol, load):
    prompt = (
        "Repeat this exactly: Our quick brown fox jumps over a lazy dog, then runs home to eat dinner with friends."
    )
    before = smol.stats().steps
    output = smol.generate(prompt, max_tokens=24, logprobs=1)
    assert smol.stats().steps - before < len(output.token_ids) * 0.75
    assert gist(output) == gist(load(SMOL, speculative=False).generate(prompt, max_tokens=24, logprobs=1))


def test_a_busy_thread_makes_the_engine_join_passes(tiny_folder, load):
    handle, joined = load(tiny_folder, speculative=False), threading.Event()
    runner = runner_of(handle)
    execute = runner.execute
    runner.execute = lambda plan: (plan[0].extra_passes and joined.set(), execute(plan))[1]
    with handle.stream([5], **ENDLESS):
        while not joined.is_set():  # pure Python, which keeps the GIL for as long as it may
            pass
    assert handle.stats().generated_tokens > 0


@given(st.lists(st.integers(0, 3) | st.just(0xD800), min_size=1, max_size=60), st.data())
def test_a_proposal_follows_a_longest_earlier_match(tokens, data):
    known = tokens[: data.draw(st.integers(1, len(tokens)))]
    proposer = NgramProposer(known)
    known += tokens[len(known) :]
    matches = {
        length: [tokens[end] for end in range(length, len(tokens)) if tokens[end - length : end] == tokens[-length:]]
        for length in range(1, 9)
    }
    best = next((found for found in reversed(matches.values()) if found), [])
    speculative = list(itertools.islice(proposer.proposals(), 20))
    assert speculative[0][0] in best if best else not speculative
    assert all(1 > a[1] > b[1] > 0 for a, b in itertools.pairwise(speculative))


def test_proposals_lose_confidence_when_they_fail_and_regain_it():
    tokens = [1, 2, 3, 4, 1, 2, 3]
    proposer = NgramProposer(tokens)
    fresh = next(proposer.proposals())[1]
    for stranger in range(100, 140):
        tokens += [stranger, 1, 2, 3]
    assert next(proposer.proposals())[1] < fresh / 4
    tokens += [*range(200, 240), *range(200, 230)]
    assert next(proposer.proposals()) == (230, pytest.approx(0.95, abs=0.05))


def test_guessing_must_be_surer_the_more_sequences_share_a_step():
    pacer = Pacer(attention_parity=1000)
    pacer._quickest_step, pacer._work_per_second = 0.012, 1000
    assert pacer.break_even(1, 1) < 0.1 < 0.5 < pacer.break_even(16, 16) < pacer.break_even(64, 64) < 1


@pytest.mark.parametrize("computes_here", [True, False])
def test_time_off_the_cpu_makes_guesses_cheap_only_where_it_is_a_wait_for_the_gil(computes_here):
    idle, waiting = (Pacer(1000, computes_here=computes_here) for _ in range(2))
    plan = [SimpleNamespace(token_ids=[5], extra_passes=())]
    for _ in range(20):
        idle.observe(plan, 0.05, cpu_seconds=0.05)
        waiting.observe(plan, 0.05, cpu_seconds=0.001)
    assert (waiting.break_even(8, 8) < idle.break_even(8, 8)) == computes_here
    assert (waiting.passes_worth_joining() > 1) == computes_here


@pytest.mark.parametrize("option", [{"speculative": True}, {"quantization": "int8"}], ids=str)
def test_what_only_fused_has_is_refused_elsewhere(option, tiny_folder):
    refused(rf"{next(iter(option))}=.* needs the fused runner.*runner='paged'", tiny_folder, runner="paged", **option)
    refused("needs the fused runner.*gpt2", "distilbert/distilgpt2", **option)
