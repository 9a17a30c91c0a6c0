"""The handle as users meet it, mostly on a real model."""

import asyncio
import concurrent.futures
import dataclasses
import threading

import pytest
import trio

import sideloop
from sideloop._calls.settings import Settings
from sideloop_engine.params import SAMPLING_FIELDS
from support import DEADLINE, ENDLESS, Gate, eventually, in_threads, is_idle, read_async, run_python

SKY = "Why is the sky blue?"


@pytest.fixture(scope="module")
def answer(smol):
    return smol.generate(SKY, max_tokens=24).text


def test_a_real_answer(smol, answer):
    stream = smol.stream(SKY)
    text = "".join(stream)
    assert "scattering" in text
    assert text.startswith(answer)
    output = stream.result()
    assert (output.text, output.finish_reason, output.finished) == (text, "stop", True)
    assert output.metrics.time_to_first_token > 0
    assert output.metrics.tokens_per_second > 0


def test_asyncio_and_trio(smol, answer):
    async def main():
        assert await read_async(smol.stream(SKY, max_tokens=24)) == answer
        assert (await smol.agenerate(SKY, max_tokens=24)).text == answer
        assert (await smol.submit(SKY, max_tokens=24)).text == answer
        return (await smol.stream(SKY, max_tokens=24)).text

    assert asyncio.run(main()) == trio.run(main) == answer


def test_32_threads_share_steps(smol, answer):
    readers = ["".join, lambda stream: asyncio.run(read_async(stream)), lambda stream: trio.run(read_async, stream)]
    before = smol.stats()
    assert in_threads(lambda i: readers[i % 3](smol.stream(SKY, max_tokens=24)), range(32)) == [answer] * 32
    after = smol.stats()
    assert after.generated_tokens - before.generated_tokens == 32 * 24
    assert after.steps - before.steps < 32 * 24 / 4


@pytest.mark.parametrize("run", [lambda main: asyncio.run(main()), trio.run], ids=["asyncio", "trio"])
def test_aload_and_async_with(tiny, tiny_folder, run):
    async def main():
        async with await sideloop.aload(tiny_folder) as handle, handle.stream("Hi", max_tokens=9) as stream:
            texts = [text async for text in stream.texts()]
        with pytest.raises(sideloop.ClosedError):
            await handle.agenerate("Hi")
        return texts[-1]

    assert run(main) == tiny.generate("Hi", max_tokens=9).text


def test_views_of_a_stream(tiny):
    settings = {"allowed_token_ids": [70], "max_tokens": 3, "request_id": 7}
    letter = tiny.tokenizer.decode([70])
    with Gate(tiny) as gate:
        stream = tiny.stream([5], **settings)
        texts, outputs = stream.texts(), stream.outputs()
        gate.wait()
        assert (stream.text, stream.read(timeout=0), stream.read(timeout=0.01)) == ("", "", "")
        with pytest.raises(TimeoutError):
            stream.result(timeout=0.01)
        gate.step()
        first = next(outputs)
        assert (stream.read(), next(texts)) == (letter, letter)
        gate.open()
        final = stream.result()
    assert (first.token_ids, first.finished, first.finish_reason) == ([70], False, None)
    assert (list(stream), stream.read(), list(texts), list(outputs)) == ([letter * 2], None, [letter * 3], [final])
    assert final.request_id == "7"


def test_cancel_ends_a_stream_normally_with_its_text(tiny):
    stream = tiny.stream("Hi", **ENDLESS)
    text = next(stream)
    stream.cancel()
    text += "".join(stream)
    output = stream.result()
    assert (output.finish_reason, output.text) == ("abort", text)
    assert text == tiny.tokenizer.decode(output.token_ids, skip_special_tokens=True)


def test_break_cancels_only_a_stream_that_is_dropped(tiny):
    for _ in tiny.stream("Hi", **ENDLESS):
        break
    eventually(lambda: is_idle(tiny))
    held = tiny.stream("Hi", max_tokens=300, ignore_eos=True)
    for _ in held:
        break
    assert held.result().finish_reason == "length"


def test_a_future_stays_pending_so_that_cancel_works(tiny):
    future = tiny.submit("Hi", **ENDLESS)
    eventually(lambda: tiny.stats().running)
    assert isinstance(future, concurrent.futures.Future)
    with pytest.raises(concurrent.futures.TimeoutError):
        future.result(timeout=0.01)
    threading.Timer(0.05, future.cancel).start()
    assert concurrent.futures.wait([future], DEADLINE).done == {future}
    assert list(concurrent.futures.as_completed([future], DEADLINE)) == [future]
    assert future.cancel()
    with pytest.raises(concurrent.futures.CancelledError):
        future.result()


def test_a_dropped_future_runs_on_and_a_slow_callback_holds_up_nobody(tiny):
    release, names = threading.Event(), []

    def slow(future):
        names.append(threading.current_thread().name)
        release.wait(2 * DEADLINE)

    with Gate(tiny):
        for _ in range(40):
            tiny.submit("Hi", max_tokens=2).add_done_callback(slow)
    eventually(lambda: len(names) == 40)
    assert concurrent.futures.wait([tiny.submit("Hi", max_tokens=2)], DEADLINE).done
    assert set(names) == {"sideloop-callback"}
    release.set()


def test_public_names():
    modules = {"compat", "gradio", "hosting", "lm_eval", "markdown", "models", "notebook", "ray", "trl"}
    assert {*sideloop.__all__, *modules} >= {name for name in vars(sideloop) if not name.startswith("_")}
    assert set(sideloop.__all__) == {
        *("allow_nested_loops", "load_ipython_extension", "Batch", "Conversation"),
        *("load", "aload", "DEFAULT_MODEL", "Handle", "Stream", "RequestFuture", "SamplingParams", "Stats"),
        *("RequestOutput", "CompletionOutput", "Logprob", "RequestMetrics", "SideloopError", "InvalidRequestError"),
        *("RequestTimeoutError", "LoadError", "OverloadedError", "ClosedError", "EngineError"),
        *("LoRARequest", "Score", "Classification", "ToolCall", "IncompleteOutputError", "run_worker", "Picture"),
        *("LOAD_OPTIONS", "SAMPLING_FIELDS", "Event", "Steering", "Lens"),
        *("Document", "read_document", "PromptProgress", "InvalidOutputError"),
    }
    fields = {field.name for field in dataclasses.fields(sideloop.SamplingParams)}
    assert fields == set(SAMPLING_FIELDS) <= set(Settings.__annotations__)


def test_importing_is_light():
    done = run_python("import sideloop, sys; print({'torch', 'numba', 'numpy', 'transformers'} & set(sys.modules))")
    assert done.stdout == "set()\n"
