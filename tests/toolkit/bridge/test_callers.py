"""Any thread and any loop gets its own answer, and a caller that leaves takes its work along."""

import asyncio
import concurrent.futures
import gc
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio

import sideloop
from support import (
    DEADLINE,
    ENDLESS,
    Gate,
    eventually,
    in_threads,
    inject,
    is_idle,
    our_threads,
    random_tokens,
    read_async,
)

uvloop = pytest.importorskip("uvloop")
SHORT = {"max_tokens": 20, "ignore_eos": True}
RUNNERS = {
    "asyncio": lambda function, *arguments: asyncio.run(function(*arguments)),
    "uvloop": lambda function, *arguments: uvloop.run(function(*arguments)),
    "trio": trio.run,
}
any_loop = pytest.mark.parametrize("run", RUNNERS.values(), ids=RUNNERS)


def solo(handle, seed=0):
    return handle.generate(random_tokens(10, seed), **SHORT).text


def stream_of(handle, seed=0):
    return handle.stream(random_tokens(10, seed), **SHORT)


def test_64_threads_on_every_kind_of_loop_with_a_new_loop_for_each_call(tiny):
    readers = ["".join, *(lambda stream, run=run: run(read_async, stream) for run in RUNNERS.values())]
    answers = in_threads(lambda i: [readers[i % 4](stream_of(tiny, i)) for _ in range(3)], range(64))
    assert answers == [[solo(tiny, i)] * 3 for i in range(64)]


@any_loop
def test_a_handle_outlives_the_loop_and_the_thread_that_made_it(tiny, tiny_folder, run):
    async def load_blocking():
        return sideloop.load(tiny_folder)

    with ThreadPoolExecutor(1) as pool:
        made = [run(sideloop.aload, tiny_folder), pool.submit(run, load_blocking).result()]
    for handle in made:
        with handle:
            assert solo(handle) == run(read_async, stream_of(handle)) == solo(tiny)


@any_loop
def test_a_sync_call_inside_a_running_loop(tiny, run):
    async def main():
        return "".join(stream_of(tiny)), tiny.submit(random_tokens(10), **SHORT).result().text

    assert run(main) == (solo(tiny),) * 2


def test_one_stream_moves_between_loops(tiny):
    async def first_piece(stream):
        return await anext(stream)

    with Gate(tiny) as gate:
        stream, text = tiny.stream([5], allowed_token_ids=[70], max_tokens=4), ""
        gate.wait()
        for run in RUNNERS.values():
            gate.step()
            text += run(first_piece, stream)
    assert text + "".join(stream) == tiny.tokenizer.decode([70] * 4)


def test_a_loop_that_closes_under_a_waiter_harms_nobody(tiny):
    with Gate(tiny):
        stream, loop = stream_of(tiny), asyncio.new_event_loop()
        loop.set_exception_handler(lambda *report: None)  # asyncio would report the abandoned task
        abandoned = loop.create_task(read_async(stream))
        loop.run_until_complete(asyncio.sleep(0))
        loop.close()
    assert stream.result().text == solo(tiny)
    assert not abandoned.done()


def test_readers_of_one_stream_get_each_piece_once(tiny):
    stream = tiny.stream([5], allowed_token_ids=[70], max_tokens=2000)
    assert sum(in_threads(lambda _: len("".join(stream)), range(6))) == 2000


@pytest.mark.parametrize("read", ["".join, *(lambda s, run=run: run(read_async, s) for run in RUNNERS.values())])
def test_a_third_thread_cancels_and_the_blocked_reader_wakes_mid_step(tiny, read):
    with Gate(tiny) as gate, ThreadPoolExecutor(2) as pool:
        stream = tiny.stream("Hi", **ENDLESS)
        gate.wait()
        reader = pool.submit(read, stream)
        eventually(lambda: stream._mailbox.progress_listeners, "a blocked reader")
        pool.submit(stream.cancel)
        assert reader.result(DEADLINE) == ""
        assert stream.result(0).finish_reason == "abort"


def leave_by_dropping(streams):
    streams.clear()


def leave_by_closing(streams):
    with streams[0]:
        pass


def leave_by_asyncio_cancel(streams):
    with pytest.raises(asyncio.TimeoutError):
        asyncio.run(asyncio.wait_for(read_async(streams[0]), 0.02))


def leave_by_trio_cancel(streams):
    async def main():
        with trio.move_on_after(0.02):
            await streams[0]

    trio.run(main)


def leave_by_timeout(streams):
    with pytest.raises(sideloop.RequestTimeoutError, match=r"timeout=0\.5") as caught:
        streams[0].result()
    assert caught.value.partial.text == streams[0].text


@pytest.mark.parametrize("stage", ["queued", "prefill", "decode"])
@pytest.mark.parametrize(
    "leave", [leave_by_dropping, leave_by_closing, leave_by_asyncio_cancel, leave_by_trio_cancel, leave_by_timeout]
)
def test_work_stops_within_a_step(tiny_folder, load, stage, leave):
    handle = load(tiny_folder, max_num_seqs=1, max_num_batched_tokens=16)
    with Gate(handle) as gate:
        neighbour = handle.stream([4], priority=-1 if stage == "queued" else 1, **ENDLESS)
        gate.wait()
        prompt = random_tokens(1000 if stage == "prefill" else 5)
        streams = [handle.stream(prompt, timeout=0.5 if leave is leave_by_timeout else None, **ENDLESS)]
        gate.step(2)
        leave(streams)
        gate.step()
        assert (handle.stats().running + handle.stats().waiting, len(gate.plans[-1])) == (1, 1)
        assert handle.stats().used_blocks <= 1
        neighbour.cancel()


def test_a_slow_async_reader_can_be_cancelled(tiny):
    async def dawdle():
        async for _ in tiny.stream("Hi", **ENDLESS):
            threading.Event().wait(0.05)  # so that there is always more text

    async def on_trio():
        with trio.fail_after(0.2):
            await dawdle()

    with pytest.raises(asyncio.TimeoutError):
        asyncio.run(asyncio.wait_for(dawdle(), 0.2))
    with pytest.raises(trio.TooSlowError):
        trio.run(on_trio)


def test_a_cancel_that_an_interrupt_cut_short_still_stops_the_work(tiny):
    stream = tiny.stream("Hi", **ENDLESS)
    next(stream)
    stream._mailbox.ending.listeners.clear()
    stream.cancel()
    eventually(lambda: is_idle(tiny))


def test_a_handler_that_interrupts_a_future_s_lock_holder_completes_or_raises(tiny):
    future = tiny.submit("Hi", **ENDLESS)
    with future._condition:  # as `concurrent.futures.wait` holds it
        assert future.cancel()
        assert future.done()
        assert concurrent.futures.wait([tiny.submit("Hi", max_tokens=1)], DEADLINE).done
        if hasattr(future._condition._lock, "_recursion_count"):
            with pytest.raises(sideloop.EngineError, match="same future"):
                concurrent.futures.wait([future])
    assert concurrent.futures.wait([future], DEADLINE).done


def test_cancelling_aload_stops_its_work(tiny_folder, monkeypatch):
    from sideloop_engine.loading import reading

    finished = []
    reached, resume, read = threading.Event(), threading.Event(), reading.read_tokenizer
    monkeypatch.setattr(reading, "read_tokenizer", lambda *a: (reached.set(), resume.wait(DEADLINE), read(*a))[2])
    monkeypatch.setattr(
        "sideloop_engine.runners.compiling.compile_kernels", lambda *arguments: finished.append(arguments)
    )
    before = our_threads()
    with pytest.raises(asyncio.TimeoutError):
        asyncio.run(asyncio.wait_for(sideloop.aload(tiny_folder, cache=False), 0.05))
    assert reached.wait(DEADLINE)
    resume.set()
    eventually(lambda: our_threads() <= before)
    assert finished == []


def test_a_timeout_reaches_a_future_that_nobody_asks(tiny):
    with Gate(tiny):
        future = tiny.submit("Hi", timeout=0.05)
        assert concurrent.futures.wait([future], DEADLINE).done
    assert isinstance(future.exception(), sideloop.RequestTimeoutError)


@pytest.mark.parametrize("seconds", [1e10, 1e300, 10**400, float("inf")], ids=["1e10", "1e300", "1e400", "inf"])
def test_a_huge_timeout_is_no_timeout(tiny, seconds):
    stream = tiny.stream(random_tokens(10), timeout=seconds, **SHORT)
    assert stream.read(timeout=seconds)
    assert stream.result(timeout=seconds).text == tiny.submit(random_tokens(10), **SHORT).result(seconds).text


def test_a_reader_that_never_reads_holds_up_nobody(tiny):
    unread = tiny.stream("Hi", max_tokens=3000, ignore_eos=True)
    assert solo(tiny) == "".join(stream_of(tiny))
    eventually(lambda: is_idle(tiny))
    assert list(unread) == [unread.result().text]


def everything(handle):
    """Submit, wait and cancel in each way, and return the answers."""
    handle.stream("Hi", **ENDLESS).cancel()
    handle.submit("Hi", **ENDLESS).cancel()
    future = handle.submit(random_tokens(10), **SHORT)
    concurrent.futures.wait([future])
    return {future.result().text, solo(handle), "".join(stream_of(handle))}


def test_a_callback_may_submit_wait_and_cancel(tiny):
    answers = concurrent.futures.Future()
    with Gate(tiny):
        tiny.submit("Hi", max_tokens=1).add_done_callback(lambda _: answers.set_result(everything(tiny)))
    assert answers.result(DEADLINE) == {solo(tiny)}


@pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="needs POSIX signals")
def test_a_signal_handler_may_submit_wait_and_cancel_in_the_middle_of_any_call(tiny):
    expected, seen, handled = {solo(tiny)}, [], threading.Semaphore(0)

    def handler(*frame):
        seen.append(everything(tiny))
        handled.release()

    def pester():
        for i in range(100):
            threading.Event().wait(i % 10 / 5000)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            assert handled.acquire(timeout=DEADLINE)

    previous = signal.signal(signal.SIGUSR1, handler)
    with ThreadPoolExecutor(1) as pool:
        pestering = pool.submit(pester)
        while not pestering.done():
            assert everything(tiny) == expected
    signal.signal(signal.SIGUSR1, previous)
    assert seen == [expected] * 100


def test_finalizers_on_any_thread_complete_or_raise(tiny):
    expected, outcomes = {solo(tiny)}, []

    class Litter:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            try:
                outcomes.append(everything(tiny) == expected)
            except sideloop.EngineError as error:
                outcomes.append("own threads" in str(error))

    thresholds = gc.get_threshold()
    try:
        for i in range(150):
            gc.set_threshold(1 + 3 * i)  # moves the collection, and so the finalizer, through the calls
            Litter()
            assert everything(tiny) == expected
    finally:
        gc.set_threshold(*thresholds)
    gc.collect()
    eventually(lambda: len(outcomes) == 150)
    assert all(outcomes)


def test_a_blocking_call_on_the_engines_thread_raises(tiny_folder, load):
    handle, errors = load(tiny_folder), []
    calls = [
        lambda: handle.generate("Hi"),
        lambda: next(handle.stream("Hi")),
        lambda: handle.submit("Hi", max_tokens=1).result(),
        lambda: concurrent.futures.wait([handle.submit("Hi", max_tokens=1)]),
        lambda: sideloop.load(tiny_folder),
    ]

    def misbehave(plan):
        while calls:
            try:
                calls.pop()()
            except sideloop.EngineError as error:
                errors.append(str(error))

    inject(handle, misbehave)
    assert handle.generate("Hi", max_tokens=1).finished
    assert len(errors) == 5
    assert all("own threads" in error for error in errors)


def test_nesting_is_refused_on_uvloop():
    async def main():
        sideloop.allow_nested_loops()

    with pytest.raises(sideloop.SideloopError, match="uvloop"):
        uvloop.run(main())
