"""Interrupts, exit, fork, patched runtimes and good manners, each in a process of its own."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest

from support import DEADLINE, run_python

posix = pytest.mark.skipif(os.name != "posix", reason="needs fork or POSIX signals")
PRELUDE = """
import asyncio, concurrent.futures, functools, os, sys, threading, time
import sideloop
FOLDER, ENDLESS, SHORT = sys.argv[1], {"ignore_eos": True, "max_tokens": 10**6}, {"max_tokens": 9}

def wait_until_idle(handle):
    while handle.stats().running or handle.stats().waiting:
        time.sleep(0.005)
"""


@pytest.fixture
def script(tiny, tiny_folder, runner):
    """Run code that must end cleanly. ANSWER is the reply to "Hi"."""
    prelude = f"{PRELUDE}\nANSWER = {tiny.generate('Hi', max_tokens=9).text!a}\n"
    prelude += f"sideloop.load = functools.partial(sideloop.load, runner={runner!r})\n"

    def run(code, first=""):
        done = run_python(first + prelude + textwrap.dedent(code), tiny_folder)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.split()

    return run


@posix
def test_ctrl_c_stops_each_kind_of_wait_and_the_next_call_is_right(script):
    printed = script("""
        import signal, trio

        def interrupted(call, when):
            def press():
                while not when():
                    time.sleep(0.002)
                os.kill(os.getpid(), signal.SIGINT)

            threading.Thread(target=press).start()
            try:
                call()
            except KeyboardInterrupt:
                return True

        assert interrupted(lambda: sideloop.load(FOLDER), lambda: "numpy" in sys.modules)
        assert interrupted(lambda: sideloop.load(FOLDER, cache=False), lambda: "torch" in sys.modules)
        handle = sideloop.load(FOLDER)

        async def read():
            async for _ in handle.stream("Hi", **ENDLESS):
                pass

        async def block_the_loop():
            for _ in handle.stream("Hi", **ENDLESS):
                time.sleep(0.001)

        async def wait_in_the_loop():
            handle.generate("Hi", **ENDLESS)

        def read_held():
            global held
            held = handle.stream("Hi", **ENDLESS)
            held.result()

        for call in (
            lambda: handle.generate("Hi", **ENDLESS),
            lambda: list(handle.stream("Hi", **ENDLESS)),
            lambda: handle.submit("Hi", **ENDLESS).result(),
            read_held,
            lambda: asyncio.run(read()),
            lambda: asyncio.run(handle.agenerate("Hi", **ENDLESS)),
            lambda: trio.run(read),
            lambda: asyncio.run(block_the_loop()),
            lambda: asyncio.run(wait_in_the_loop()),
        ):
            start = handle.stats().generated_tokens
            assert interrupted(call, lambda: handle.stats().generated_tokens > start + 50)
            wait_until_idle(handle)
            print(handle.generate("Hi", **SHORT).text == ANSWER)
        print(sum(thread.name == "sideloop-engine" for thread in threading.enumerate()))
    """)
    assert printed == ["True"] * 9 + ["1"]


@posix
@pytest.mark.parametrize("stage", ["importing", "compiling"])
@pytest.mark.slow
def test_ctrl_c_during_load_ends_the_command_quietly(tiny_folder, tmp_path, stage):
    code = f"""
        import sys, threading, time
        from sideloop_apps.cli import main

        def announce():
            while "torch" not in sys.modules:
                time.sleep(0.002)
            print("importing", file=sys.stderr, flush=True)

        threading.Thread(target=announce, daemon=True).start()
        sys.exit(main(["run", "Hi", "--no-cache", "--model", {str(tiny_folder)!r}]))
    """
    env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", textwrap.dedent(code)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env) as process:
        next(line for line in process.stderr if stage in line)
        process.send_signal(signal.SIGINT)
        assert (process.wait(DEADLINE), process.stderr.read()) == (130, "")


@posix
@pytest.mark.slow
def test_a_script_that_ends_mid_generation_exits_cleanly_20_times(script):
    # Each child is a whole script's life and a real interpreter exit. Forking only saves the imports.
    printed = script("""
        sideloop.load(FOLDER).close()
        for run in range(20):
            if not (child := os.fork()):
                handle = sideloop.load(FOLDER)
                streams = [handle.stream([5] * (1 + 400 * run), **ENDLESS), handle.stream("Hi", **ENDLESS)]
                handle.submit("Hi", **ENDLESS).add_done_callback(lambda future: future.result())
                handle.batch(["Hi"] * 100, progress=False, max_tokens=10**4 if run % 2 else 1)
                for reader in (
                    lambda: handle.generate("Hi", **ENDLESS),
                    lambda: asyncio.run(handle.agenerate("Hi", **ENDLESS)),
                    lambda: [handle.generate("Hi", max_tokens=1) for _ in range(10**9)],
                )[: run % 4]:
                    threading.Thread(target=reader, daemon=True).start()
                next(streams[1])
                break
            print(os.waitpid(child, 0)[1], flush=True)
    """)
    assert printed == ["0"] * 20


@posix
@pytest.mark.slow
def test_a_forked_child_serves_with_the_parents_weights(script):
    printed = script("""
        import multiprocessing, shutil, tempfile, warnings
        warnings.simplefilter("ignore", DeprecationWarning)  # Python's own warning about fork with threads
        with tempfile.TemporaryDirectory() as gone:
            handle = sideloop.load(shutil.copytree(FOLDER, gone + "/model"))
        stream, future = handle.stream("Hi", **ENDLESS), handle.submit("Hi", **ENDLESS)
        next(stream)

        def child(_):
            for call in (lambda: next(stream), stream.result, future.result, lambda: concurrent.futures.wait([future])):
                try:
                    call()
                except sideloop.EngineError as error:
                    assert "forked" in str(error)
                else:
                    return False
            with concurrent.futures.ThreadPoolExecutor(4) as pool:
                texts = set(pool.map(lambda _: handle.generate("Hi", **SHORT).text, range(4)))
            return texts == {asyncio.run(handle.agenerate("Hi", **SHORT)).text} == {ANSWER}

        with multiprocessing.get_context("fork").Pool(3, maxtasksperchild=1) as pool:
            print(*pool.map(child, range(9), chunksize=1))
        stream.cancel(), future.cancel()
        wait_until_idle(handle)
        if not (pid := os.fork()):
            sys.exit(handle.generate("Hi", **SHORT).text != ANSWER)
        print(os.waitpid(pid, 0)[1] == 0, handle.generate("Hi", **SHORT).text == ANSWER)
    """)
    assert printed == ["True"] * 11


@pytest.mark.parametrize("order", ["before", "after"])
def test_nest_asyncio_applied_by_the_user(script, order):
    printed = script(f"""
        import nest_asyncio
        if {order == "before"}:
            nest_asyncio.apply()
        handle = sideloop.load(FOLDER)
        running = handle.stream("Hi", **ENDLESS)
        nest_asyncio.apply()

        async def outer():
            inner = asyncio.run(handle.agenerate("Hi", **SHORT)).text
            return inner == "".join([text async for text in handle.stream("Hi", **SHORT)]) == ANSWER

        print(asyncio.run(outer()))
        running.cancel()
        wait_until_idle(handle)
        print(asyncio.run(outer()), handle.generate("Hi", **SHORT).text == ANSWER)
        handle.close()
    """)
    assert printed == ["True"] * 3


def test_gevent_runs_other_greenlets_during_requests(script):
    code = """
        import gevent
        handle = sideloop.load(FOLDER)
        endless = handle.stream("Hi", **ENDLESS)
        blocked = gevent.spawn(endless.result)
        calls = [
            lambda: handle.generate("Hi", **SHORT).text,
            lambda: "".join(handle.stream("Hi", **SHORT)),
            lambda: handle.submit("Hi", **SHORT).result().text,
            lambda: next(concurrent.futures.as_completed([handle.submit("Hi", **SHORT)])).result().text,
        ]
        print({greenlet.get() for greenlet in [gevent.spawn(call) for call in calls * 10]} == {ANSWER})
        endless.cancel()
        print(blocked.get().finish_reason)
        handle.close()
    """
    assert script(code, first="from gevent import monkey; monkey.patch_all()\n") == ["True", "abort"]


def test_a_good_guest(script):
    printed = script("""
        import logging, random, signal, warnings
        import numba, numpy, psutil, torch, transformers
        transformers.AutoConfig.from_pretrained(FOLDER)  # what importing the dependencies does is not ours

        warnings.filterwarnings("ignore", ".*get_event_loop_policy", module="__main__")  # deprecated in 3.14

        def state():
            return {
                "signals": [signal.getsignal(number) for number in signal.valid_signals()],
                "policy": (asyncio.get_event_loop_policy(), asyncio.run, asyncio.Task),
                "switching": sys.getswitchinterval(),
                "random": (random.getstate(), repr(numpy.random.get_state()), torch.get_rng_state().tolist()),
                "torch": (torch.get_default_dtype(), torch.get_num_threads(), torch.is_grad_enabled()),
                "environment": dict(os.environ),
                "logging": (logging.root.level, logging.root.handlers[:], transformers.logging.get_verbosity()),
                "hooks": (sys.excepthook, threading.excepthook),
            }

        torch.set_default_dtype(torch.float64)
        before = state()
        with torch.device("meta"), torch.autocast("cpu"):
            handle = sideloop.load(FOLDER, num_threads=3)
            print(handle.generate("Hi", **SHORT).text == ANSWER)
        handle.generate("Hi", temperature=1, **SHORT)
        print([name for name, value in state().items() if value != before[name]])

        def ours():
            ids = {thread.native_id for thread in threading.enumerate() if thread.name.startswith("sideloop")}
            return [thread for thread in psutil.Process().threads() if thread.id in ids]

        def switches():
            return [psutil.Process(thread.id).num_ctx_switches() for thread in ours()]

        if sys.platform == "linux":  # idle threads come to a stop altogether
            seen = None
            while seen != (seen := (ours(), switches())):
                time.sleep(1)
        print("idle")
    """)
    assert printed == ["True", "[]", "idle"]


@pytest.mark.slow
def test_the_users_threads_may_use_torch_the_tokenizer_and_other_loads_meanwhile(script):
    printed = script("""
        def load_and_ask(_):
            with sideloop.load(FOLDER) as other:
                return other.generate("Hi", **SHORT).text

        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            print(set(pool.map(load_and_ask, range(4))) == {ANSWER})  # the very first loads, imports and all

        import torch, transformers
        transformers.logging.disable_progress_bar()
        handle, done = sideloop.load(FOLDER), threading.Event()

        def repeat(work):
            while not done.is_set():
                work()

        chores = [
            lambda: torch.randn(64, 64).square().sum(),
            lambda: handle.tokenizer(["Hi there"] * 4, truncation=True, max_length=2),
            lambda: transformers.AutoModelForCausalLM.from_pretrained(FOLDER, dtype=torch.bfloat16),
        ]
        with concurrent.futures.ThreadPoolExecutor(3) as pool:
            busy = [pool.submit(repeat, chore) for chore in chores]
            texts = {handle.generate("Hi", **SHORT).text for _ in range(20)} | set(map(load_and_ask, range(3)))
            done.set()
            print([chore.result() for chore in busy] == [None] * 3, texts == {ANSWER})
    """)
    assert printed == ["True"] * 3
