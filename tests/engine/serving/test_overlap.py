"""Planning a step while the one before runs. `fused` stands in for a GPU, so results must be the very same."""

import random

import pytest
import torch

from sideloop_engine.protocol.plan import CARRIED
from sideloop_engine.scheduling.pacer import Pacer
from support import DEADLINE, ENDLESS, Gate, gist, inject, random_tokens, runner_of
from tiny_tools import Pet


class Ready:
    def __init__(self, results):
        self._results = results

    def __await__(self):
        yield from ()
        if isinstance(self._results, Exception):
            raise self._results
        return self._results


def overlap(handle, fails=lambda plan: False):
    """Make it work when a plan is launched and report when that is awaited, as a stream does. Returns the plans."""
    runner, sampled, plans = runner_of(handle), {}, []

    def filled(chunk):
        if chunk.token_ids[0] != CARRIED:
            return chunk
        token, history = sampled.get(chunk.sequence_id, 0), chunk.sample.history
        return chunk._replace(
            token_ids=[token], sample=chunk.sample._replace(history=history and [*history[:-1], token])
        )

    def execute(plan):
        plans.append(plan)
        plan = list(map(filled, plan))
        sampled.clear()
        if fails(plan):
            return Ready(RuntimeError("a fault"))
        results = runner._execute(plan)
        sampled.update({c.sequence_id: r.tokens[0].token_id for c, r in zip(plan, results, strict=True) if r.tokens})
        return Ready(results)

    runner.execute, runner.overlaps = execute, True
    return plans


@pytest.fixture(autouse=True)
def _one_pass(monkeypatch):
    monkeypatch.setattr(Pacer, "passes_worth_joining", lambda _: 1)


@pytest.mark.parametrize("seed", range(4))
def test_no_result_changes_through_stops_preemption_cancels_and_faults(seed, tiny_folder, load):
    rng, plain = random.Random(seed), load(tiny_folder, speculative=False)
    kinds = [
        {"stop_token_ids": list(range(20, 50))},
        {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "n": 2},
        {"min_tokens": 9, "stop": ["e"]},
        {"priority": -1},
        {"hidden_states": [0]} if seed % 2 else {},
    ]
    common = {"temperature": 1, "logprobs": 1, "ignore_eos": True}
    requests = [common | rng.choice(kinds) | {"seed": i, "max_tokens": rng.randint(10, 60)} for i in range(16)]
    requests += [{"max_tokens": 1}, {"max_tokens": 2}, {"max_tokens": 6, "json_schema": Pet}]
    prompts = [random_tokens(8) + random_tokens(rng.randint(1, 9), i) for i in range(len(requests))]
    expected = [plain.generate(prompt, **each) for prompt, each in zip(prompts, requests, strict=True)]

    handle = load(tiny_folder, speculative=False, block_size=4, max_num_seqs=5, kv_cache_memory_bytes=200 * 384)
    faults = random.Random(seed)
    plans = overlap(handle, lambda plan: len(plan) > 1 and faults.random() < 0.05)
    doomed, futures = handle.stream([5], **ENDLESS), []
    for prompt, each in zip(prompts, requests, strict=True):
        futures.append(handle.submit(prompt, **each))
        if len(futures) == 7:
            futures[0].result(DEADLINE)
            doomed.cancel()
    assert [gist(future.result(DEADLINE)) for future in futures] == list(map(gist, expected))
    assert sum(plan[0].token_ids[0] == CARRIED for plan in plans) > 10
    # What the steps past each reply's end wrote has not reached the prefix cache.
    for prompt, output in zip(prompts, expected, strict=True):
        longer = [*prompt, *output.token_ids, 9, 9, 9, 9]
        assert gist(handle.generate(longer, max_tokens=2, logprobs=1)) == gist(
            plain.generate(longer, max_tokens=2, logprobs=1)
        )


def test_every_step_after_the_second_is_early_and_none_is_past_max_tokens(tiny_folder, load):
    plans = overlap(handle := load(tiny_folder, speculative=False))
    handle.generate([5, 6], max_tokens=6, ignore_eos=True)
    assert [chunk.token_ids[0] == CARRIED for (chunk,) in plans] == [False, False, True, True, True, True]


def test_a_new_request_waits_for_two_steps_at_most(tiny_folder, load):
    overlap(handle := load(tiny_folder, speculative=False))
    with handle.stream([5], **ENDLESS), Gate(handle) as gate:
        gate.wait()
        gate.step(4)
        before, future = len(gate.plans), handle.submit([6, 7], max_tokens=1)
        gate.step(2)
        assert len(gate.plans[before + 1]) == 2
        gate.open()
        assert future.result(DEADLINE).finished


def test_running_out_of_memory_is_reported_once(tiny_folder, load, capsys):
    def fault(plan):
        if len(plan[0].token_ids) > 4:
            raise torch.OutOfMemoryError("no room")

    inject(handle := load(tiny_folder), fault)
    assert handle.generate(random_tokens(40), max_tokens=2).finished
    assert capsys.readouterr().err.count("a step ran out of memory on cpu") == 1
