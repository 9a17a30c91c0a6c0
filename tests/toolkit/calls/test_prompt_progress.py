"""How far a prompt has been read, and the time left."""

import types

import pytest

import sideloop
from sideloop_engine.serving import core, mailbox
from support import Gate, random_tokens, runner_of


def test_it_follows_the_steps_and_counts_cache_hits_as_read(tiny_folder, load):
    handle, prompt = load(tiny_folder, max_num_batched_tokens=64), random_tokens(800)
    handle.generate(prompt[:321], max_tokens=1)
    with Gate(handle) as gate:
        stream = handle.stream(prompt, max_tokens=9, ignore_eos=True)
        gate.wait()
        assert stream.prompt_progress == sideloop.PromptProgress(800, 320, 320, None)
        assert str(stream.prompt_progress) == "Reading 800 tokens: 0%"
        while progress := stream.prompt_progress:
            assert progress.num_read == gate.plans[-1][0].first_position
            assert progress.fraction == (progress.num_read - 320) / 480
            gate.step()
        assert len(stream.snapshot().token_ids) == 1
        assert len(gate.plans) > 480 / 64


def test_a_request_that_waits_or_was_stopped_has_none(tiny_folder, load):
    handle = load(tiny_folder, max_num_seqs=1)
    with Gate(handle) as gate:
        first = handle.stream(random_tokens(800))
        gate.wait()
        with handle.stream(random_tokens(800, seed=1)) as second:
            assert first.prompt_progress.is_long
            assert second.prompt_progress is None
        first.cancel()
        assert first.prompt_progress is None


def test_the_time_left_allows_for_slower_later_tokens_and_not_for_cached_ones(tiny_folder, load, monkeypatch):
    """On a clock by which a token takes 10 ms, and more for each token that it attends to."""
    handle, prompt = load(tiny_folder, max_num_batched_tokens=64), random_tokens(3000)
    handle.generate(prompt[:1000], max_tokens=1)
    parity, clock = runner_of(handle).attention_parity, types.SimpleNamespace(now=1.0, thread_time=float)
    clock.perf_counter = lambda: clock.now
    for module in (core, mailbox):
        monkeypatch.setattr(module, "time", clock)
    expected_ends = []
    with Gate(handle) as gate:
        stream = handle.stream(prompt, max_tokens=9, ignore_eos=True)
        gate.wait()
        while progress := stream.prompt_progress:
            if progress.seconds_left is not None:
                expected_ends.append(clock.now + progress.seconds_left)
            (chunk,) = gate.plans[-1]
            clock.now += sum(0.01 * (1 + place / parity) for place in range(chunk.first_position, chunk.end_position))
            gate.step()
        assert len(expected_ends) > 25
        assert expected_ends == pytest.approx([clock.now] * len(expected_ends), rel=0.01)


@pytest.mark.parametrize(("seconds", "words"), [(0.1, "1 s"), (12.4, "12 s"), (43, "45 s"), (200, "3 min")])
def test_the_time_left_is_no_finer_than_it_is_known(seconds, words):
    assert sideloop.PromptProgress(1000, 359, 0, seconds).summary() == f"35% · about {words} left"
