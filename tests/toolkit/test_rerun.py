"""Running a notebook's cells again, in a real kernel."""

import json

import pytest

from jupyter import HOSTS, running_kernel
from support import eventually


@pytest.fixture(scope="module", params=HOSTS)
def shared_kernel(request, tiny, tiny_folder):
    with running_kernel(request.param) as kernel:
        kernel.run(f"""
            import asyncio, gc, sideloop, threading, weakref
            from sideloop import _loading
            sideloop.MODEL, sideloop.loads, real_load = {str(tiny_folder)!r}, [], _loading._load
            _loading._load = lambda *arguments, call=real_load, log=sideloop.loads: log.append(1) or call(*arguments)
            gc.disable()  # so that no test passes by a lucky collection
            %load_ext sideloop
        """)
        yield kernel


@pytest.fixture
def kernel(shared_kernel):
    shared_kernel.messages.clear()
    shared_kernel.run(
        "import asyncio, gc, sideloop, threading, weakref; MODEL = sideloop.MODEL; sideloop.loads.clear()"
    )
    yield shared_kernel
    shared_kernel.run("%reset -f")
    assert_engines(shared_kernel, 0)


def assert_engines(kernel, count):
    census = "import threading; print(sum(t.name == 'sideloop-engine' for t in threading.enumerate()))"
    eventually(lambda: kernel.run(census) == str(count), f"{count} engines")


def loads(kernel):
    return int(kernel.run("print(len(sideloop.loads))"))


@pytest.mark.parametrize(
    ("cell", "cell_id"),
    [
        ("handle = sideloop.load(MODEL)\nhandle", None),
        ("handle = sideloop.load(MODEL)\nhandle", "a"),
        ("handle = await sideloop.aload(MODEL)", None),
        ("def make(): return sideloop.load(MODEL)\nchat = make().conversation()", None),
        ("pool = {}\npool['a'] = kept = sideloop.load(MODEL)", "a"),
    ],
)
def test_an_edited_load_cell_loads_once(kernel, cell, cell_id):
    for edit in ("", "# a comment\n", "import json\nother = 1\n"):
        kernel.run(edit + cell, cell_id)
    assert loads(kernel) == 1
    assert_engines(kernel, 1)


@pytest.mark.parametrize(
    "cells",
    [
        [("a = sideloop.load(MODEL)", None), ("b = sideloop.load(MODEL)", None)],
        [("a = sideloop.load(MODEL)", "same"), ("b = sideloop.load(MODEL)", "same")],
        [("h = sideloop.load(MODEL); a = h", "one"), ("h = sideloop.load(MODEL); b = h", "two")],
        [("a, b = [sideloop.load(MODEL) for _ in range(2)]", None)] * 2,
        [("c = [sideloop.load(MODEL)]", None), ("c += [sideloop.load(MODEL)]; a, b = c", None)],
        [("a, b = await asyncio.gather(sideloop.aload(MODEL), sideloop.aload(MODEL))", None)] * 2,
        [
            ("c = []", None),
            *[(f"if 1:\n c.append(sideloop.load(MODEL))\n n = {n}", None) for n in (1, 2)],
            ("a, b = c", None),
        ],
    ],
)
def test_two_deliberate_loads_share_nothing(kernel, cells):
    for cell in cells:
        kernel.run(*cell)
    assert loads(kernel) == 2
    assert kernel.run("a.close(); print(len(b.generate('Hi', max_tokens=2, ignore_eos=True).token_ids))") == "2"


@pytest.mark.parametrize(
    "use",
    [
        "handle",
        "handle.generate",
        "stream = handle.stream('Hi', max_tokens=2); stream.result(); stream",
        "handle.conversation(system='Be brief.')",
        "handle.conversation().generate",
        "batch = handle.batch(['Hi', None], max_tokens=2); batch.results(True); batch",
        "handle.generate(None)",
        "await handle.agenerate(None)",
        "handle.conversation().generate('Hi', max_tokens=-1)",
        "try: handle.generate(None)\nexcept Exception: 1 / 0",
    ],
)
def test_a_model_that_only_the_history_holds_is_freed(kernel, use):
    kernel.run("handle = sideloop.load(MODEL)\nhandle")
    kernel.run("['my', 'result']")
    for _ in range(2):
        kernel.finish(kernel.start(use))
    kernel.run("old = weakref.ref(handle)")
    kernel.run("handle = sideloop.load(MODEL, max_num_seqs=3)\nhandle")
    assert kernel.run("print(old(), _ is handle, ['my', 'result'] in Out.values())") == "None True True"
    assert_engines(kernel, 1)
    kernel.run("'next'")
    assert kernel.run("print(_, __ is handle)") == "next True"


@pytest.mark.parametrize(
    ("keep", "reach"),
    [
        ("kept = [handle]", "kept[0]"),
        ("chat = handle.conversation(); chat", "chat.handle"),
        ("kept = (lambda h: lambda: h)(handle)", "kept()"),
    ],
)
def test_a_handle_that_the_user_holds_stays_with_its_history(kernel, keep, reach):
    kernel.run("handle = sideloop.load(MODEL)\nhandle")
    kernel.run(keep)
    kernel.run("del handle")
    assert kernel.run(f"print({reach}.generate('Hi', max_tokens=1).finished, {reach} in Out.values())") == "True True"
    kernel.run("kept = chat = None")
    assert_engines(kernel, 0)


@pytest.mark.parametrize(
    ("cell", "is_whole"),
    [
        ("{'accuracy': 0.93, 'model': handle}", "{}['accuracy'] == 0.93"),
        ("(0.93, handle)", "{}[1].generate('Hi', max_tokens=1).finished"),
        ("(chat := handle.conversation()).generate('Hi', max_tokens=2); chat", "len({}.messages) == 2"),
        ("handle.stream('Hi', max_tokens=2)", "{}.result().finished"),
        ("handle.submit('Hi', max_tokens=2)", "{}.result().finished"),
        ("handle.batch(['Hi'], max_tokens=2)", "{}.results()[0].finished"),
    ],
)
def test_an_output_with_results_outlives_its_handles_variable(kernel, cell, is_whole):
    kernel.run("handle = sideloop.load(MODEL)\nhandle")
    kernel.run(cell)
    number = kernel.run("print(max(Out))")
    kernel.run("chat = None; handle = sideloop.load(MODEL, max_num_seqs=3)")
    kernel.run("'next'")
    for name in (f"Out[{number}]", f"_{number}", "__"):
        assert kernel.run(f"print({is_whole.format(name)})") == "True"


def test_the_users_own_underscore_is_a_variable(kernel):
    kernel.run("handle = sideloop.load(MODEL)\nhandle")
    kernel.run("_ = 'mine'; del handle")
    assert_engines(kernel, 0)
    assert kernel.run("print(_)") == "mine"


def test_the_last_error_keeps_the_users_frames(kernel):
    kernel.run("handle = sideloop.load(MODEL)\ndef evaluate():\n scores = [0.93]\n handle.generate(None)")
    assert kernel.finish(kernel.start("evaluate()"))
    kernel.run("handle = sideloop.load(MODEL, max_num_seqs=3)")
    assert_engines(kernel, 1)
    innermost = "import sys, traceback; print(list(traceback.walk_tb(sys.last_traceback))[-1][0].f_locals['scores'])"
    assert kernel.run(innermost) == "[0.93]"
    assert kernel.run("print(type(sys.last_value).__name__)") == "InvalidRequestError"


def test_an_interrupted_call_does_not_keep_the_old_model(kernel):
    kernel.run("handle = sideloop.load(MODEL); old = weakref.ref(handle)")
    cell = kernel.start("""
        def stall(tokens, logits, said=[]):
            if not said:
                said.append(print("running", flush=True))
            threading.Event().wait(0.05)
            return logits
        handle.generate("Hi", ignore_eos=True, logits_processors=[stall])
    """)
    kernel.wait_for_text(cell, "running")
    kernel.manager.interrupt_kernel()
    assert kernel.finish(cell) == "KeyboardInterrupt"
    kernel.run("handle = sideloop.load(MODEL, max_num_seqs=3)")
    assert kernel.run("print(old())") == "None"
    assert_engines(kernel, 1)


@pytest.mark.parametrize(
    ("cell", "stream"),
    [("handle.stream('Hi', {})", "{}"), ("sideloop.notebook.compare('Hi', handle, {})", "[*{}.streams.values()][0]")],
)
def test_running_a_cell_again_stops_its_stream_and_keeps_the_text(kernel, cell, stream):
    kernel.run("handle = sideloop.load(MODEL); slow = lambda tokens, logits: threading.Event().wait(0.05) or logits")
    kernel.run(cell.format("ignore_eos=True, allowed_token_ids=[70], logits_processors=[slow]"), "a")
    stream = stream.format(f"Out[{kernel.run('print(max(Out))')}]")
    text = kernel.run(f"print({stream}.read())")
    kernel.run("pass", "a")
    assert kernel.run(f"print({stream}.result().finish_reason, {stream}.text)").startswith(f"abort {text}")


def test_running_a_cell_again_keeps_a_chat_that_has_turns(kernel):
    kernel.run("handle = sideloop.load(MODEL)")
    kernel.run("sideloop.notebook.ChatWidget(handle, max_tokens=2)", "a")
    kernel.run("_.send('Hi').result();")
    for _ in range(2):
        kernel.run("sideloop.notebook.ChatWidget(handle, max_tokens=2)", "a")
    kernel.run("pass", "a")
    assert kernel.run("print([len(chat.conversation.messages) for chat in Out.values()])") == "[2]"


def test_the_next_cell_can_still_take_the_output_or_debug_the_error(kernel):
    kernel.run("sideloop.load(MODEL)")
    assert kernel.run("handle = _; print(handle.closed); del handle") == "False"
    assert_engines(kernel, 0)
    assert kernel.finish(kernel.start("sideloop.load(MODEL).generate(None)"))
    assert "self" in kernel.run("import sys; print(list(sys.last_traceback.tb_next.tb_next.tb_frame.f_locals))")
    assert_engines(kernel, 0)


def test_the_old_model_goes_before_the_new_one_is_read(kernel):
    kernel.run("handle = sideloop.load(MODEL)\nold = weakref.ref(handle)\nhandle")
    assert kernel.run("del handle; handle = sideloop.load(MODEL, max_num_seqs=3); print(old())") == "None"


@pytest.mark.parametrize("cell_id", [None, "a"])
def test_a_batch_cell_that_runs_again_takes_over(kernel, tmp_path, cell_id):
    path = tmp_path / "run.jsonl"
    kernel.run("""
        handle, more, batches = sideloop.load(MODEL), threading.Event(), []

        def rows():
            yield from map(str, range(20))
            more.wait()
            yield from map(str, range(20, 69))
    """)
    cell = f"batch = handle.batch(rows(), max_tokens=4, checkpoint={str(path)!r}); batches.append(batch)"
    kernel.run(cell, cell_id)
    kernel.run(cell + "  # edited" * bool(cell_id), cell_id)
    kernel.run("more.set()")
    assert (
        kernel.run("print(sum(r is not None for r in batch.results()), 'cancelled' in repr(batches[0]))") == "69 True"
    )
    keys = [json.loads(line)["key"] for line in path.read_text().splitlines()[1:]]
    assert len(keys) == len(set(keys)) == 69


def test_other_batches_on_the_checkpoint_go_on(kernel, tmp_path):
    kernel.run(f"""
        handle, more = sideloop.load(MODEL), threading.Event()

        def start(text):
            return handle.batch((text for _ in [0] if more.wait()), max_tokens=2, checkpoint={str(tmp_path / "run")!r})
    """)
    kernel.run("batches = [start('A'), start('B')]", "one")
    kernel.run("batches += [start('C')]", "two")
    assert kernel.run("more.set(); print([batch.results()[0].finished for batch in batches])").endswith(
        "[True, True, True]"
    )


@pytest.mark.slow
def test_a_handle_with_other_weights_is_not_given_again(kernel):
    kernel.run("handle = sideloop.load(MODEL)")
    kernel.run("tuned = handle; tuned.update_weights({'model.norm.weight': __import__('torch').zeros(48)})")
    assert kernel.run("handle = sideloop.load(MODEL); print(handle is tuned)") == "False"
