"""`chat.run` and `chat.arun`."""

import asyncio
import contextvars
import datetime
import functools
import json
import signal
import sys
import threading

import anyio
import numpy as np
import pandas as pd
import pytest

import sideloop
import tiny_tools
from support import DEADLINE, Gate, eventually, force, run_python, runner_of
from tiny import make_tokenizer, save_model
from tiny_tools import LAMP, MARKERS, Pet

TEMPLATE = (
    "{% if tools %}<|turn|>system\n{{ tools | map(attribute='function.name') | list }}</s>{% endif %}"
    "{% for m in messages %}{% if strict and m.role == 'user' and loop.previtem and loop.previtem.role == 'tool' %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}<|turn|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
serve = tiny_tools.serve


@pytest.fixture(scope="module")
def caller_folder(tmp_path_factory):
    tokenizer = make_tokenizer(template=TEMPLATE)
    tokenizer.add_tokens(MARKERS, special_tokens=True)
    return save_model(tmp_path_factory.mktemp("caller"), tokenizer=tokenizer, max_position_embeddings=4096)


@pytest.fixture
def scripted(caller_folder, load):
    """A handle that writes these replies in turn, and the last from then on."""

    def scripted(*replies):
        handle = load(caller_folder)
        runner, scripts, seen = runner_of(handle), [], []
        real = runner.execute
        for reply in replies:
            force(handle, handle.tokenizer.encode(reply, add_special_tokens=False))
            scripts.append(runner.execute)
            runner.execute = real

        def execute(plan):
            if plan[0].sequence_id not in seen:
                seen.append(plan[0].sequence_id)
            return scripts[min(len(seen), len(scripts)) - 1](plan)

        runner.execute = execute
        return handle

    return scripted


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def results(chat):
    calls = [call["id"] for message in chat.messages for call in message.get("tool_calls", ())]
    answers = [message for message in chat.messages if message["role"] == "tool"]
    assert [answer["tool_call_id"] for answer in answers] == calls
    return [answer["content"] for answer in answers]


def add(a: int, b: int = 1):
    return a + b


async def double(a: int):
    await anyio.sleep(0)
    return 2 * a


async def blocking(chat, *arguments, **settings):
    return chat.run(*arguments, **settings)


WAYS = {
    "run": lambda chat, *a, **k: chat.run(*a, **k),
    "run in asyncio": lambda chat, *a, **k: asyncio.run(blocking(chat, *a, **k)),
    "run in trio": lambda chat, *a, **k: anyio.run(lambda: blocking(chat, *a, **k), backend="trio"),
    "asyncio": lambda chat, *a, **k: asyncio.run(chat.arun(*a, **k)),
    "trio": lambda chat, *a, **k: anyio.run(lambda: chat.arun(*a, **k), backend="trio"),
}


@pytest.mark.parametrize("way", WAYS)
def test_functions_are_called_until_the_model_answers(scripted, way):
    threads, user = {}, contextvars.ContextVar("user")

    def where():
        threads["sync"] = threading.current_thread()
        return user.get()

    async def fail():
        threads["async"] = threading.current_thread()
        raise KeyError(user.get())

    user.set("Ada")
    first = "<think>hm</think>" + call("add", a="2") + call("double", a=4)
    chat = scripted(first, call("where") + call("fail"), "<think>so</think>Done.").conversation()
    output = WAYS[way](chat, "Go", tools=[add, double, where, fail])
    assert (output.text, results(chat)) == ("Done.", ["3", "8", "Ada", "Error: KeyError: 'Ada'"])
    assert [message.get("reasoning") for message in chat.messages if message["role"] == "assistant"] == [
        "hm",
        None,
        None,
    ]
    assert chat.messages[-1] == {"role": "assistant", "content": "Done."}
    assert "<think>hm</think>" in output.prompt
    here = [kind for kind, thread in threads.items() if thread is threading.current_thread()]
    assert here == ["sync" if way.startswith("run") else "async"]
    assert (chat.undo(), chat.messages) == ("Go", [])


def test_arguments_are_validated_and_converted(scripted):
    def logged(function):
        return functools.wraps(function)(lambda *a, **k: function(*a, **k))

    @logged
    async def adopt(pet: Pet, on: datetime.date):
        return f"{pet.kind} {on.year}"

    class Shop:
        def price(self, kind: str):
            return Pet(kind=kind, age=1)

    pet = {"kind": "cat", "age": 3}
    calls = call("adopt", pet=pet, on="2020-01-02") + call("adopt", pet=pet | {"age": 99}, to=1)
    handle = scripted(calls + call("price", kind="cow") + call("add", a=1), "Done.")
    chat = handle.conversation(tools=[adopt, Shop().price, functools.cache(add)])
    chat.run("Go")
    good, bad, own, cached = results(chat)
    assert (good, cached) == ("cat 2020", "2")
    assert bad.startswith("Error: invalid arguments. pet.age: Input should be less than or equal to 30; on: Missing")
    assert "to: Unexpected" in bad
    assert own.startswith("Error: ValidationError")


def test_results_are_serialised(scripted):
    cases = [
        (None, "null"),
        ("Tromsø \udc80", "Tromsø ?"),
        ({"on": datetime.date(2020, 1, 2), "in": np.array([1])}, '{"on": "2020-01-02", "in": [1]}'),
        ([Pet(kind="cat", age=1), np.int64(2)], '[{"kind": "cat", "age": 1}, 2]'),
        (pd.DataFrame({"å": [1]}), '[{"å": 1}]'),
        (pd.DataFrame({"t": [pd.NaT], "x": [np.nan]}), '[{"t": null, "x": null}]'),
        (pd.DataFrame({"k": ["a"], "v": [1]}).groupby("k").sum(), '[{"k": "a", "v": 1}]'),
        (iter("ab"), '["a", "b"]'),
        ((1 // n for n in [0]), "Error: ZeroDivisionError"),
        (b"\xff", "b'\\xff'"),
        (int, "\"<class 'int'>\""),
    ]

    def get(i: int):
        return cases[i][0]

    chat = scripted("".join(call("get", i=i) for i in range(len(cases))), "Done.").conversation(tools=[get])
    chat.run("Go")
    shown = [text.partition(": int")[0].partition(": division")[0] for text in results(chat)]
    assert shown == [text for _, text in cases]


def test_max_turns_bounds_a_run_and_another_goes_on(scripted):
    chat = scripted(*[call("add", a=1)] * 3, "Done.").conversation(tools=[add])
    with pytest.warns(UserWarning, match="max_turns=2") as caught:
        assert chat.run("Go", max_turns=2).tool_calls
    assert (results(chat), caught[0].filename) == (["2", "2"], __file__)
    assert (chat.run(request_id="again").text, results(chat)) == ("Done.", ["2"] * 3)
    with pytest.raises(sideloop.InvalidRequestError, match="A turn"):
        chat.run()


def test_a_forced_call_holds_for_the_first_reply(serve):
    def ping():
        return "pong"

    chat = serve("hermes").conversation(tools=[ping], tool_choice=ping, max_tokens=80)
    opener = chat.handle.tokenizer.encode("<think>", add_special_tokens=False)[0]
    assert not chat.run("Go", logit_bias={opener: -100}).tool_calls
    assert results(chat) == ["pong"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tools": [add, LAMP]}, r"tools\[1\].*use generate"),
        ({"tools": [Pet]}, r"tools\[0\].*needs a function"),
        ({"tools": add}, "list of functions"),
        ({"max_turns": 0}, "max_turns"),
        ({"max_token": 1}, "max_tokens"),
    ],
)
def test_refusals(tiny, settings, message):
    chat = tiny.conversation(max_tokens=1)
    with pytest.raises(sideloop.InvalidRequestError, match=message):
        chat.run("Go", **settings)
    assert chat.messages == []
    chat.run("Go")


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.parametrize("kind", ["waits", "blocks"])
def test_a_cancel_within_a_function_leaves_a_history_that_goes_on(scripted, backend, kind):
    started, released = threading.Event(), threading.Event()

    async def waits():
        started.set()
        await anyio.sleep_forever()

    def blocks():
        started.set()
        released.wait(DEADLINE)

    handle = scripted(call("add", a=1) + call(kind) + call("add", a=2), "Done.")
    chat = handle.conversation(tools=[add, waits, blocks], chat_template_kwargs={"strict": True})

    async def main():
        async with anyio.create_task_group() as group:
            group.start_soon(chat.arun, "Go")
            await anyio.to_thread.run_sync(started.wait, DEADLINE)
            with pytest.raises(sideloop.InvalidRequestError, match="still going"):
                await chat.agenerate("Meanwhile")
            group.cancel_scope.cancel()

    anyio.run(main, backend=backend)
    released.set()
    assert chat.run("Well?").text == "Done."
    done, interrupted, skipped = results(chat)
    assert (done, "interrupted" in interrupted, "not made" in skipped) == ("2", True, True)
    assert [message["role"] for message in chat.messages[-4:]] == ["tool", "assistant", "user", "assistant"]


def test_a_cancel_within_a_reply_keeps_the_results(scripted):
    gates = []

    def hold():
        gates.append(Gate(chat.handle))
        return "held"

    async def main():
        task = asyncio.create_task(chat.arun("Go"))
        await asyncio.to_thread(eventually, lambda: gates and gates[0].plans)
        task.cancel()
        await asyncio.wait([task])

    chat = scripted(call("hold"), "Done.").conversation(tools=[hold])
    asyncio.run(main())
    gates[0].open()
    assert results(chat) == ["held"]
    assert chat.run().text == "Done."


@pytest.mark.parametrize("way", ["run", "run in asyncio"])
def test_ctrl_c_cancels_an_async_function(scripted, way):
    cancelled = threading.Event()

    async def waits():
        try:
            signal.raise_signal(signal.SIGINT)
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    chat = scripted(call("waits"), "Done.").conversation(tools=[waits])
    with pytest.raises(KeyboardInterrupt):
        WAYS[way](chat, "Go")
    assert cancelled.wait(DEADLINE)
    assert "interrupted" in results(chat)[0]
    assert chat.run().text == "Done."


@pytest.mark.slow
def test_an_interrupt_at_any_line_leaves_every_call_a_result(scripted):
    handle = scripted(call("add", a=1) + call("add", a=2))
    seen = set()

    def interrupt_at_a_new_line(frame, event, _):
        if not frame.f_code.co_filename.endswith(("conversation.py", "tool_loop.py")):
            return None
        place = (frame.f_code, frame.f_lineno, frame.f_back.f_lineno, bool(chat._messages))
        if event == "line" and place not in seen:
            seen.add(place)
            raise KeyboardInterrupt
        return interrupt_at_a_new_line

    while True:
        chat, before = handle.conversation(tools=[add]), sys.gettrace()
        try:
            with pytest.warns(UserWarning, match="max_turns"):
                try:
                    sys.settrace(interrupt_at_a_new_line)
                    chat.run("Go", max_turns=2)
                finally:
                    sys.settrace(before)
            break
        except KeyboardInterrupt:
            pass
        results(chat)
        chat.stream("Again").cancel()
    assert len(seen) > 100


def test_async_functions_share_a_loop_and_may_use_the_handle(scripted):
    loops = set()

    async def ask():
        loops.add(asyncio.get_running_loop())
        return (await chat.handle.agenerate("Well?")).text

    chat = scripted(call("ask"), "Inner.", call("ask"), "Inner.", "Done.").conversation(tools=[ask])
    assert (chat.run("Go").text, results(chat), len(loops)) == ("Done.", ["Inner."] * 2, 1)


@pytest.mark.parametrize("way", ["run", "asyncio"])
def test_exiting_from_a_function_ends_the_run(scripted, way):
    async def leave():
        sys.exit(3)

    chat = scripted(call("leave"), call("double", a=1), "Done.").conversation(tools=[leave, double])
    with pytest.raises(SystemExit):
        WAYS[way](chat, "Go")
    assert (chat.run().text, results(chat)[1]) == ("Done.", "2")


def test_undo_ends_a_run(scripted):
    def undo():
        undone.append(chat.undo())

    chat, undone = scripted(call("undo") + call("undo")).conversation(tools=[undo]), []
    chat.run("Go")
    assert (undone, chat.messages) == (["Go"], [])


def test_a_run_from_the_prepared_cache_imports_neither_torch_nor_transformers(caller_folder, load):
    load(caller_folder, runner="fused").close()
    code = """
        import sys, sideloop
        async def ping():
            return "pong"
        chat = sideloop.load(sys.argv[1], runner="fused").conversation(tools=[ping], max_tokens=200)
        chat.run("Go", tool_choice="ping", logit_bias={int(sys.argv[2]): -100})
        print(chat.messages[2]["content"], {"torch", "transformers"} & sys.modules.keys())
    """
    ran = run_python(code, caller_folder, len(make_tokenizer()) + MARKERS.index("<think>"))
    assert (ran.stdout, ran.stderr) == ("pong set()\n", "")
