"""Helpers that several test files share."""

import contextlib
import os
import random
import re
import socket
import subprocess
import sys
import textwrap
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
import transformers

import sideloop

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TESTS = Path(__file__).parent
ROOT = TESTS.parent
DEADLINE = 60  # far above any honest wait: it only catches hangs
ENDLESS = {"ignore_eos": True, "max_tokens": 10**6}


def slow(*values):
    """A parameter set that runs under `make test-slow`."""
    return pytest.param(*values, marks=pytest.mark.slow)


shared_handles = []


def share(source, **options):
    """The body of a fixture whose handle several tests use."""
    with sideloop.load(source, **options) as handle:
        handle.generate([5], max_tokens=1)  # by now, all its threads have started
        shared_handles.append(handle)
        yield handle
        shared_handles.remove(handle)


def eventually(condition, what="the condition"):
    deadline = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < deadline, f"{what} never came true"
        time.sleep(0.005)


def is_idle(handle):
    stats = handle.stats()
    return (stats.running, stats.waiting, stats.used_blocks) == (0, 0, 0)


def our_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("sideloop-")}


def in_threads(function, items):
    """Call `function` on every item at once, each on a thread of its own."""
    items = list(items)
    barrier = threading.Barrier(len(items))

    def run(item):
        barrier.wait(DEADLINE)
        return function(item)

    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(run, items))


def random_tokens(length, seed=0):
    return random.Random(seed).choices(range(4, 380), k=length)


def run_python(code, *arguments, env=None, timeout=240, launcher=()):
    command = [*launcher, sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, env=os.environ | (env or {}))


def reference_model(source, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, **options)


def assert_matches_transformers(model, output):
    """Each token is the reference's greedy choice after the same tokens, and the logprobs agree."""
    with torch.no_grad():
        logits = model(torch.tensor([output.prompt_token_ids + output.token_ids[:-1]])).logits[0]
    expected = logits[len(output.prompt_token_ids) - 1 :].log_softmax(-1)
    assert output.token_ids == expected.argmax(-1).tolist()
    for row, reported in zip(expected, output.logprobs, strict=True):
        ours = torch.tensor([entry.logprob for entry in reported.values()])
        torch.testing.assert_close(ours, row[list(reported)], atol=1e-3, rtol=0)


def force(handle, token_ids):
    """Make a handle's model write exactly these tokens, whatever the prompt, and then end."""
    runner = runner_of(handle)
    execute, script = runner.execute, [*token_ids, handle.tokenizer.eos_token_id]

    async def scripted(plan):
        results = list(await execute(plan))
        for i, chunk in enumerate(plan):
            if chunk.sample:
                written = chunk.end_position - len(chunk.verifications) - chunk.sample.prompt_length
                results[i] = results[i]._replace(tokens=[results[i].tokens[0]._replace(token_id=script[written])])
        return results

    runner.execute = scripted


def runner_of(handle):
    return handle._host.model().runner


def is_from_cache(handle):
    """Ask before any update: only such a load has no snapshot of its source."""
    return handle._host.model().updater._snapshot.value is None


class Gate:
    """Holds the engine inside each step until the test lets it go, and records the plans.

    A held step gives each sequence one token at most, so that a test can count on where a reply stands.
    """

    def __init__(self, handle):
        self.plans = []
        self._arrivals, self._permits, self._open = threading.Semaphore(0), threading.Semaphore(0), False
        self._runner = runner_of(handle)
        execute = self._execute = self._runner.execute

        async def held(plan):
            self.plans.append(plan)
            if not self._open:
                plan = [
                    c._replace(
                        token_ids=c.token_ids[: len(c.token_ids) - len(c.verifications)],
                        verifications=(),
                        extra_passes=(),
                    )
                    for c in plan
                ]
                self._arrivals.release()
                self._permits.acquire(timeout=2 * DEADLINE)
            return await execute(plan)

        self._runner.execute = held

    def wait(self):
        """Return once the engine is held in a step."""
        assert self._arrivals.acquire(timeout=DEADLINE)

    def step(self, count=1):
        """Let the held step finish, and wait until the engine is held in the next."""
        for _ in range(count):
            self._permits.release()
            self.wait()

    def open(self):
        self._open = True
        self._permits.release()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.open()
        self._runner.execute = self._execute


async def read_async(stream):
    return "".join([text async for text in stream])


def inject(handle, fault):
    """Call `fault(plan)` before each step. It may raise."""
    runner = runner_of(handle)
    execute = runner.execute

    async def fail(error):
        raise error

    def faulty(plan):
        try:
            fault(plan)
        except BaseException as error:
            return fail(error)
        return execute(plan)  # at once, since a pipeline starts a plan before it is awaited

    runner.execute = faulty


@contextlib.contextmanager
def serving(command, ready, log_path, **options):
    """Start a server process, and give it with the match of `ready` in its output."""
    with (
        log_path.open("w") as log,
        subprocess.Popen([*map(str, command)], stdout=log, stderr=log, **options) as process,
    ):
        try:
            eventually(lambda: re.search(ready, log_path.read_text()) or process.poll() is not None, "the server")
            match = re.search(ready, log_path.read_text())
            assert match, log_path.read_text()
            yield process, match
        finally:
            family = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
            for member in [process, *family]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def running_app(app):
    """Serve an ASGI app on a thread, and give its port."""
    import uvicorn

    server = uvicorn.Server(uvicorn.Config(app, port=0, log_config=None))
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        eventually(lambda: server.started or not thread.is_alive())
        yield server.servers[0].sockets[0].getsockname()[1]
    finally:
        server.should_exit = True
        thread.join(DEADLINE)
    assert not thread.is_alive()


def refused(message, *arguments, **options):
    with pytest.raises(sideloop.LoadError, match=message):
        sideloop.load(*arguments, **options)


def gist(output):
    return [(c.token_ids, c.text, c.logprobs, c.finish_reason, c.stop_reason) for c in output.outputs]


def model_memory(handle):
    """Weak references to every mapping: weights, cache and activations."""
    if handle.runner != "fused":
        backend = runner_of(handle)._backend
        return [
            weakref.ref(tensor) for tensor in (*backend.model_copy.module.parameters(), *getattr(backend, "_cache", ()))
        ]
    references = []
    for phase in runner_of(handle)._step().program.phases:
        for owner in phase.arguments:
            while getattr(owner, "base", None) is not None:
                owner = owner.base
            if isinstance(owner, memoryview):
                references.append(weakref.ref(owner.obj))
    assert references
    return references
