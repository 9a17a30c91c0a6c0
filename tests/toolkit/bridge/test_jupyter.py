"""Interrupts and nested loops in a real Jupyter kernel."""

import pytest

from jupyter import HOSTS, running_kernel
from support import eventually


@pytest.fixture(scope="module", params=HOSTS)
def kernel(request, tiny, tiny_folder):
    with running_kernel(request.param) as kernel:
        kernel.run("import asyncio, sys, threading, time, sideloop")
        cell = kernel.start(f"print('loading', flush=True); sideloop.load({str(tiny_folder)!r}, cache=False)")
        kernel.wait_for_text(cell, "loading")
        kernel.manager.interrupt_kernel()
        kernel.interrupted_load = kernel.finish(cell)
        kernel.run(f"""
            handle = sideloop.load({str(tiny_folder)!r}, max_num_seqs=1)
            ENDLESS, ANSWER = dict(ignore_eos=True, max_tokens=10**6), {tiny.generate("Hi", max_tokens=9).text!a}

            def say_when_queued():
                while not handle.stats().waiting:
                    time.sleep(0.005)
                time.sleep(0.2)
                print("queued", flush=True)
        """)
        yield kernel


def assert_recovers(kernel):
    eventually(lambda: kernel.run("print(handle.stats().running, handle.stats().waiting)") == "0 0")
    assert kernel.run("print(handle.generate('Hi', max_tokens=9).text == ANSWER)") == "True"


def test_an_interrupted_load_leaves_the_next_one_right(kernel):
    assert kernel.interrupted_load == "KeyboardInterrupt"
    assert_recovers(kernel)


@pytest.mark.parametrize(
    ("wait", "error"),
    [
        ("handle.generate('Hi')", "KeyboardInterrupt"),
        ("for text in handle.stream('Hi'): pass", "KeyboardInterrupt"),
        ("await handle.agenerate('Hi')", "CancelledError"),
        ("await handle.submit('Hi')", "CancelledError"),
        ("async for text in handle.stream('Hi'): pass", "CancelledError"),
    ],
)
def test_an_interrupt_ends_a_wait_that_nothing_else_would_wake(kernel, wait, error):
    kernel.run("hog = handle.stream('Hi', **ENDLESS); next(hog)")
    cell = kernel.start(f"threading.Thread(target=say_when_queued).start()\n{wait}")
    kernel.wait_for_text(cell, "queued")
    kernel.manager.interrupt_kernel()
    assert kernel.finish(cell) == error
    eventually(lambda: kernel.run("print(handle.stats().waiting)") == "0")
    kernel.run("hog.cancel()")
    assert_recovers(kernel)


def test_a_pasted_script_works_once_nesting_is_allowed(kernel):
    pasted = """
        async def main():
            return "".join([text async for text in handle.stream("Hi", max_tokens=9)])

        print(asyncio.run(main()) == asyncio.run(main()) == ANSWER)
    """
    assert kernel.finish(kernel.start(pasted)) == "RuntimeError"
    kernel.run("sideloop.allow_nested_loops()")
    assert kernel.run(pasted).endswith("True")
