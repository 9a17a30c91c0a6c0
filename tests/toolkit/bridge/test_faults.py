"""Whatever fails, each request ends once, every waiter hears of it, and the others go on."""

import asyncio
import concurrent.futures
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file

import sideloop
from sideloop_engine.protocol import limits
from sideloop_engine.text.detokenizer import Vocabulary
from support import (
    DEADLINE,
    ENDLESS,
    Gate,
    eventually,
    in_threads,
    inject,
    model_memory,
    our_threads,
    random_tokens,
    read_async,
)

POISON = 400
SAFE = {"max_tokens": 15, "allowed_token_ids": range(4, 380)}


def assert_fails_alone(handle, tiny, cause, prompt, **settings):
    with Gate(handle):
        neighbours = [handle.submit(random_tokens(30, seed), **SAFE) for seed in range(4)]
        doomed = handle.stream(prompt, request_id="doomed", **settings)
    with pytest.raises(sideloop.EngineError, match="doomed") as caught:
        list(doomed)
    assert isinstance(caught.value.__cause__, cause)
    for seed, future in enumerate(neighbours):
        expected = tiny.generate(random_tokens(30, seed), **SAFE).text
        assert future.result().text == handle.generate(random_tokens(30, seed), **SAFE).text == expected


def test_nan_logits_fail_one_request_and_spoil_no_cached_block(tiny, folder, load):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors["model.embed_tokens.weight"][POISON] = torch.nan
    save_file(tensors, folder / "model.safetensors")
    handle, prefix = load(folder, max_num_batched_tokens=20), random_tokens(18, seed=9)
    assert_fails_alone(handle, tiny, FloatingPointError, [*prefix, POISON, *random_tokens(40)], n=2)
    assert handle.generate(prefix, **SAFE).text == tiny.generate(prefix, **SAFE).text


def test_a_failure_in_one_requests_text(tiny, tiny_folder, load, monkeypatch):
    def knows(self, token_id):
        if token_id == POISON:
            raise UnicodeError("injected")
        return True

    monkeypatch.setattr(Vocabulary, "knows", knows)
    assert_fails_alone(load(tiny_folder), tiny, UnicodeError, [5], allowed_token_ids=[POISON])


def test_a_request_that_fails_every_step_that_it_is_in(tiny, tiny_folder, load):
    def fault(plan):
        if any(POISON in chunk.token_ids for chunk in plan):
            raise ArithmeticError("injected")

    handle = load(tiny_folder)
    inject(handle, fault)
    assert_fails_alone(handle, tiny, ArithmeticError, [*random_tokens(70), POISON, *random_tokens(9)])


def test_steps_that_run_out_of_memory_are_retried_smaller(tiny, tiny_folder, load):
    def fault(plan):
        if sum(len(chunk.token_ids) for chunk in plan) > 3:
            raise MemoryError

    handle = load(tiny_folder)
    inject(handle, fault)
    prompts = [random_tokens(40, seed) for seed in range(6)]
    futures = [handle.submit(prompt, **SAFE) for prompt in prompts]
    assert [future.result().text for future in futures] == [tiny.generate(prompt, **SAFE).text for prompt in prompts]


def waiters_of_every_kind(handle, pool):
    calls = [
        lambda: handle.generate("Hi", **ENDLESS),
        lambda: list(handle.stream("Hi", **ENDLESS)),
        lambda: list(handle.stream("Hi", **ENDLESS).outputs()),
        lambda: asyncio.run(read_async(handle.stream("Hi", **ENDLESS))),
        lambda: asyncio.run(handle.agenerate("Hi", **ENDLESS)),
    ]
    waiters = [handle.submit("Hi", **ENDLESS), *map(pool.submit, calls)]
    eventually(lambda: handle.stats().running + handle.stats().waiting == len(waiters))
    return waiters


def errors_of(futures):
    assert not concurrent.futures.wait(futures, DEADLINE).not_done
    return {type(future.exception()) for future in futures}


@pytest.mark.parametrize("death", [SystemExit, KeyboardInterrupt, asyncio.CancelledError, "a scheduler bug"], ids=str)
def test_the_engine_thread_dies(tiny_folder, load, death, monkeypatch):
    def die(*arguments):
        raise ZeroDivisionError if isinstance(death, str) else death

    before, handle = our_threads(), load(tiny_folder)
    with ThreadPoolExecutor(8) as pool:
        waiters = waiters_of_every_kind(handle, pool)
        if isinstance(death, str):
            monkeypatch.setattr("sideloop_engine.scheduling.scheduler.Scheduler.schedule", die)
        else:
            inject(handle, die)
        assert errors_of(waiters) == {sideloop.EngineError}
    with pytest.raises(sideloop.EngineError, match="has stopped") as caught:
        handle.stream("Hi")
    assert caught.value.__cause__ is not None
    eventually(lambda: our_threads() <= before)


def test_what_can_never_fit_the_cache_is_refused_and_what_outgrows_it_ends(tiny_folder, load):
    handle = load(tiny_folder, kv_cache_memory_bytes=4 * 16 * 384)
    with pytest.raises(sideloop.InvalidRequestError, match=r"64 tokens.*kv_cache_memory_bytes"):
        handle.stream(random_tokens(64))
    futures = [handle.submit(random_tokens(length), n=3, **ENDLESS) for length in (63, 1, 30)]
    for future in futures:
        output = future.result()
        assert {(len(output.prompt_token_ids + c.token_ids), c.finish_reason) for c in output.outputs} == {
            (64, "length")
        }


def test_close_wakes_every_waiter_without_waiting_for_the_step(tiny_folder, load):
    handle = load(tiny_folder)
    with ThreadPoolExecutor(8) as pool, Gate(handle) as gate:
        waiters = waiters_of_every_kind(handle, pool)
        gate.wait()
        closers = [pool.submit(handle.close) for _ in range(2)]
        assert errors_of(waiters) == {sideloop.ClosedError}
    assert errors_of(closers) == {type(None)}
    with pytest.raises(sideloop.ClosedError):
        handle.submit("Hi")


def test_close_racing_with_submits_strands_nobody(tiny_folder):
    def act(i):
        if i < 2:
            threading.Event().wait(round_ / 2000)
            return handle.close()
        try:
            while True:
                futures.append(handle.submit([5], max_tokens=2))
                handle.generate([5], max_tokens=1)
        except sideloop.ClosedError:
            return None

    for round_ in range(30):  # noqa: B007
        handle, futures = sideloop.load(tiny_folder), []
        in_threads(act, range(8))
        assert errors_of(futures) <= {type(None), sideloop.ClosedError}


def test_close_frees_threads_and_memory_despite_old_streams_and_tracebacks(tiny_folder):
    def fault(plan):
        if POISON in plan[0].token_ids:
            raise ArithmeticError

    gc.disable()  # nothing may depend on a collection
    try:
        before, handle = our_threads(), sideloop.load(tiny_folder)
        memory, kept = model_memory(handle), []
        inject(handle, fault)
        for prompt in ([POISON], ""):
            with pytest.raises(sideloop.SideloopError) as caught:
                handle.generate(prompt)
            kept.append(caught)
        kept += [handle.stream("Hi", **ENDLESS), handle.submit("Hi", **ENDLESS)]
        handle.close()
        assert our_threads() <= before
        assert not any(reference() is not None for reference in memory)
    finally:
        gc.enable()


def test_a_dropped_handle_shuts_down_once_its_requests_end(tiny, tiny_folder):
    before, handle = our_threads(), sideloop.load(tiny_folder)
    memory = model_memory(handle)
    endless, future = handle.stream("Hi", **ENDLESS), handle.submit("Hi", max_tokens=500, ignore_eos=True)
    del handle
    assert future.result().text == tiny.generate("Hi", max_tokens=500, ignore_eos=True).text
    assert next(endless)
    endless.cancel()
    eventually(lambda: our_threads() <= before and all(reference() is None for reference in memory))


def test_a_full_queue_refuses_and_recovers(tiny_folder, load):
    handle = load(tiny_folder, max_queued_requests=5)
    with Gate(handle):
        futures = [handle.submit("Hi", max_tokens=2) for _ in range(5)]
        with pytest.raises(sideloop.OverloadedError, match="max_queued_requests"):
            handle.submit("Hi")
        futures.pop().cancel()  # makes room at once
        futures.append(handle.submit("Hi", max_tokens=2))
    assert errors_of(futures) == {type(None)}
    assert handle.generate("Hi", max_tokens=2).finished


@pytest.mark.parametrize(
    ("name", "limit", "make"),
    [
        ("n", limits.MAX_COMPLETIONS, int),
        ("logprobs", limits.MAX_LOGPROBS, int),
        ("stop", limits.MAX_STOP_STRINGS, lambda count: ["never"] * count),
        ("stop", limits.MAX_STOP_CHARACTERS, lambda count: "x" * count),
    ],
)
def test_each_limit_is_usable_and_enforced(tiny, name, limit, make):
    assert tiny.generate("Hi", max_tokens=2, **{name: make(limit)}).finished
    with pytest.raises(sideloop.InvalidRequestError, match=f"{name}.*{limit:,}|{name}.*{limit}"):
        tiny.stream("Hi", **{name: make(limit + 1)})


@pytest.mark.parametrize("raw", [False, True])
def test_a_huge_string_is_refused_before_all_of_it_is_tokenized(tiny_folder, load, raw):
    handle, sizes = load(tiny_folder, max_model_len=500), []
    prompts = handle._host.model().prompts
    encode = prompts._encode
    prompts._encode = prompts._template._encode = lambda text: (sizes.append(len(text)), encode(text))[1]
    for words in (10**5, 10**6, 10**7):
        with pytest.raises(sideloop.InvalidRequestError, match="too long"):
            handle.stream("word " * words, raw=raw)
    assert 0 < sum(sizes) < 20_000
