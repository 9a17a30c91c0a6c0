"""The async calls prepare a request on a worker thread, with the errors and the cancellation of any other wait."""

import asyncio
import threading

import anyio
import pytest

import sideloop
from sideloop import compat
from support import DEADLINE, ENDLESS, Gate, eventually, is_idle


class Held:
    """Holds each prompt's encoding until the loop, which must therefore be free, lets it go."""

    def __init__(self, handle, monkeypatch):
        self.entered, self.release, self.left = threading.Event(), threading.Event(), threading.Event()
        encode = (prompts := handle._host.model().prompts).encode

        def held(*arguments, **settings):
            self.entered.set()
            assert self.release.wait(DEADLINE)
            try:
                return encode(*arguments, **settings)
            finally:
                self.left.set()

        monkeypatch.setattr(prompts, "encode", held)

    async def reached(self):
        while not self.entered.is_set():
            await anyio.sleep(0.001)


async def read(starting):
    return "".join([text async for text in await starting])


CALLS = {
    "astream": lambda handle: read(handle.astream("Hi", max_tokens=3)),
    "agenerate": lambda handle: handle.agenerate("Hi", max_tokens=3),
    "ascore": lambda handle: handle.ascore("Hi", ["a"]),
    "aclassify": lambda handle: handle.aclassify("Hi", ["a", "b"]),
    "aembed": lambda handle: handle.aembed(["a"]),
    "a conversation": lambda handle: handle.conversation().agenerate("Hi", max_tokens=3),
}


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.parametrize("cancelled", [False, True])
@pytest.mark.parametrize("call", CALLS)
def test_the_loop_runs_on_and_a_cancel_starts_nothing(tiny, monkeypatch, call, cancelled, backend):
    held, before = Held(tiny, monkeypatch), tiny.stats().prompt_tokens

    async def main():
        async with anyio.create_task_group() as group:
            group.start_soon(CALLS[call], tiny)
            await held.reached()
            group.cancel_scope.cancel() if cancelled else held.release.set()
        assert held.left.is_set() != cancelled

    anyio.run(main, backend=backend)
    held.release.set()
    eventually(held.left.is_set)
    tiny.generate([5], max_tokens=1)
    assert (tiny.stats().prompt_tokens == before + 1) == cancelled


def test_astream_gives_what_stream_gives_and_raises_what_it_raises(tiny):
    assert asyncio.run(read(tiny.astream("Hi", max_tokens=9))) == "".join(tiny.stream("Hi", max_tokens=9))
    with pytest.raises(sideloop.InvalidRequestError, match="empty"):
        asyncio.run(tiny.astream(""))
    with pytest.raises(TypeError, match="max_tokens"):
        asyncio.run(tiny.astream("Hi", max_new_tokens=1))


@pytest.mark.parametrize("event", ["timeout", "close"])
def test_a_timeout_or_a_close_during_the_preparation(tiny_folder, load, monkeypatch, event):
    held = Held(handle := load(tiny_folder), monkeypatch)

    async def main():
        task = asyncio.ensure_future(handle.agenerate("Hi", timeout=0.01 if event == "timeout" else None, **ENDLESS))
        await held.reached()
        await (handle.aclose() if event == "close" else asyncio.sleep(0.02))
        held.release.set()
        await task

    with pytest.raises(sideloop.ClosedError if event == "close" else sideloop.RequestTimeoutError):
        asyncio.run(main())


def test_sync_routes_that_fill_anyios_threads_cannot_starve_the_calls_that_they_wait_for(tiny):
    async def main():
        anyio.to_thread.current_default_thread_limiter().total_tokens = 1
        with anyio.fail_after(DEADLINE):
            return await anyio.to_thread.run_sync(anyio.from_thread.run, CALLS["astream"], tiny)

    assert anyio.run(main) == tiny.generate("Hi", max_tokens=3).text


def test_a_turn_that_is_being_prepared_blocks_the_next_and_can_be_undone(tiny, monkeypatch):
    chat = tiny.conversation(max_tokens=2)
    chat.generate("One")
    held = Held(tiny, monkeypatch)

    async def main():
        task = asyncio.ensure_future(chat.agenerate("Two", **ENDLESS))
        await held.reached()
        with pytest.raises(sideloop.InvalidRequestError, match="still running"):
            await chat.agenerate("Three")
        assert chat.undo() == "Two"
        held.release.set()
        return await task

    assert (asyncio.run(main()).finish_reason, len(chat.messages)) == ("abort", 2)


def test_an_abort_reaches_a_request_that_is_being_added(tiny_folder, monkeypatch):
    engine = compat.AsyncLLM.from_engine_args(compat.AsyncEngineArgs(model=str(tiny_folder)))
    held = Held(engine.handle, monkeypatch)

    async def main():
        adding = asyncio.ensure_future(engine.add_request("a", "Hi", compat.SamplingParams(**ENDLESS)))
        await held.reached()
        asyncio.get_running_loop().call_soon(held.release.set)
        await engine.abort("a")
        return [output async for output in await adding][-1]

    with engine.handle, Gate(engine.handle):
        assert asyncio.run(main()).outputs[0].finish_reason == "abort"
    assert is_idle(engine.handle)


def test_a_prompt_is_read_as_it_was_at_the_call(tiny, monkeypatch):
    held, messages = Held(tiny, monkeypatch), [{"role": "user", "content": "First"}]

    async def main():
        task = asyncio.ensure_future(tiny.agenerate(messages, max_tokens=1))
        await asyncio.sleep(0)
        messages[0]["content"] = "Second"
        held.release.set()
        return await task

    assert "First" in asyncio.run(main()).prompt
