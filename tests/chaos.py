"""Every kind of caller at once, with random cancels and injected faults, checked against solo answers.

`python tests/chaos.py` runs 100,000 requests, and then loads and closes 2,000 handles on each runner and with a vision
tower, all beside busy processes. The seed fixes the requests and the faults, though not the
interleaving of threads.
"""

import argparse
import asyncio
import concurrent.futures
import contextlib
import dataclasses
import faulthandler
import gc
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import psutil
import transformers
import trio

import sideloop
from sideloop_engine.protocol.plan import ChunkResult
from support import DEADLINE, eventually, is_idle, our_threads, random_tokens, runner_of
from tiny import save_model
from tiny_vision import TinyVision, noise

try:
    from uvloop import run as run_uvloop
except ImportError:
    run_uvloop = asyncio.run


class InjectedError(Exception):
    pass


def make_jobs(rng, count):
    jobs = []
    for seed in range(count):
        prompt = random_tokens(rng.choice([0, 20, 50]), seed % 3) + random_tokens(rng.randint(1, 30), seed)
        settings = {
            "max_tokens": rng.randint(1, 24),
            "logprobs": rng.choice([None, 2]),
            "stop": rng.choice([None, "e "]),
        }
        if seed % 2:
            settings |= {"seed": seed, "top_p": 0.9, "n": rng.choice([1, 1, 3]), "repetition_penalty": 1.2}
        jobs.append((prompt, settings))
    return jobs


def sabotage(handle, rng, victims):
    """At every step's start and end, there may be a fault, a collection, or a cancel of someone's request."""
    runner = runner_of(handle)
    execute = runner.execute

    def boundary():
        roll = rng.random()
        if roll < 0.01:
            raise rng.choice([InjectedError, MemoryError])
        if roll < 0.03 and (cancels := list(victims.values())):
            rng.choice(cancels)()
        elif roll < 0.04:
            gc.collect(0)

    async def faulty(plan):
        boundary()
        results = list(await execute(plan))
        boundary()
        if rng.random() < 0.01:
            results[rng.randrange(len(results))] = ChunkResult(error=InjectedError())
        return results

    runner.execute = faulty


class Caller:
    """Makes one request in a random way. `call` returns the output, or None if the caller walked away."""

    def __init__(self, handle, rng, victims):
        self.handle, self.rng, self.victims = handle, rng, victims

    def call(self, prompt, settings):
        timeout = self.rng.choice([None] * 6 + [1e9, self.rng.uniform(0, 0.03), self.rng.uniform(2e-5, 1e-3)])
        settings = settings | {"priority": self.rng.randint(0, 2), "timeout": timeout}
        way = self.rng.choice([self.read, self.poll, self.future, self.drop, self.on_asyncio, self.on_trio])
        try:
            return way(
                self.handle.submit(prompt, **settings)
                if way == self.future
                else [self.handle.stream(prompt, **settings)]
            )
        finally:
            self.victims.pop(self, None)

    def read(self, streams, pieces=None):
        (stream,) = streams
        self.victims[self] = stream.cancel
        text = "".join(stream if pieces is None else pieces)
        assert text == stream.result().text
        return stream.result()

    def poll(self, streams):
        return self.read(streams, iter(lambda: streams[0].read(timeout=0.002), None))

    def future(self, future):
        called = threading.Semaphore(0)
        future.add_done_callback(lambda _: called.release())
        self.victims[self] = future.cancel
        if not concurrent.futures.wait([future], self.rng.choice([None, None, 0.003])).done:
            future.cancel()
        assert called.acquire(timeout=DEADLINE)
        assert concurrent.futures.wait([future], DEADLINE).done
        assert not called.acquire(blocking=False)
        return None if future.cancelled() else future.result()

    def drop(self, streams):
        if self.rng.random() < 0.5:
            next(streams[0], None)
        streams.clear()

    async def read_async(self, streams):
        return self.read(streams, [text async for text in streams[0]])

    def patience(self):
        return self.rng.choice([1e6, 1e6, self.rng.uniform(0, 0.02)])

    def on_asyncio(self, streams):
        async def main():
            task = asyncio.ensure_future(self.read_async(streams))
            await asyncio.wait([task], timeout=self.patience())
            task.cancel()
            await asyncio.wait([task])
            return None if task.cancelled() else task.result()

        return self.rng.choice([asyncio.run, run_uvloop])(main())

    def on_trio(self, streams):
        async def main():
            with trio.move_on_after(self.patience()):
                return await self.read_async(streams)

        return trio.run(main)


def rounded_like(got, wanted):
    """The completion, with the wanted logprobs if its own differ from them by rounding alone."""
    if got.logprobs is None:
        return got
    for ours, theirs in zip(got.logprobs, wanted.logprobs, strict=True):
        assert ours.keys() == theirs.keys()
        assert all(abs(ours[token].logprob - theirs[token].logprob) < 1e-4 for token in ours)
    return dataclasses.replace(got, logprobs=wanted.logprobs, cumulative_logprob=wanted.cumulative_logprob)


def judge(call, expected, exact):
    """Name how a call ended, after checking whatever it produced against the solo answer."""
    try:
        output, outcome = call(), "finished"
    except sideloop.RequestTimeoutError as error:
        output, outcome = error.partial, "timed out"
    except sideloop.EngineError as error:
        assert isinstance(error.__cause__, InjectedError | MemoryError), error
        return "failed by injection"
    if output is None:
        return "abandoned"
    for got, wanted in zip(output.outputs, expected.outputs, strict=True):
        if got.finish_reason == "abort":
            assert got.token_ids == wanted.token_ids[: len(got.token_ids)]
            outcome = "cancelled" if outcome == "finished" else outcome
        else:
            assert (got if exact else rounded_like(got, wanted)) == wanted
    return outcome


def run(folder, requests, seed, callers=24, rounds=1, report=print, runner="auto", num_jobs=200):
    rng, threads_before = random.Random(seed), our_threads()
    jobs, outcomes, victims = make_jobs(rng, num_jobs), Counter(), {}
    with sideloop.load(folder, enable_prefix_caching=False, num_threads=1) as alone:
        answers = [alone.generate(prompt, **settings) for prompt, settings in jobs]

    def work(caller_seed, count):
        caller, seen = Caller(handle, random.Random(caller_seed), victims), Counter()
        for _ in range(count):
            index = caller.rng.randrange(len(jobs))
            seen[judge(lambda: caller.call(*jobs[index]), answers[index], handle.runner == "fused")] += 1  # noqa: B023
        return seen

    # A cache of 600 tokens for all the callers, so that eviction and preemption are constant.
    options = {"kv_cache_memory_bytes": 600 * 384, "block_size": 8, "max_num_seqs": 12, "max_num_batched_tokens": 48}
    with (
        sideloop.load(folder, runner=runner, **options) as handle,
        concurrent.futures.ThreadPoolExecutor(callers) as pool,
    ):
        sabotage(handle, random.Random(seed), victims)
        for _ in range(rounds):
            shares = [len(range(i, requests // rounds, callers)) for i in range(callers)]
            for seen in pool.map(work, [rng.random() for _ in shares], shares):
                outcomes += seen
            eventually(lambda: is_idle(handle), "no request or block left")
            gc.collect()
            report(f"{outcomes.total():>7} requests, {psutil.Process().memory_info().rss / 1e6:.1f} MB resident")
    eventually(lambda: our_threads() <= threads_before, "no thread left")
    return outcomes


def churn(folder, count, runner="auto", **settings):
    """Load, ask and close, over and over. Every other handle is closed in mid-reply."""
    threads_before, answers = our_threads(), set()
    for number in range(count):
        with sideloop.load(folder, runner=runner, max_model_len=256) as handle:
            answers.add(tuple(handle.submit("Hi", max_tokens=2, **settings).result(DEADLINE).token_ids))
            unfinished = [handle.submit("Hi", ignore_eos=True, **settings) for _ in range(number % 2)]
        assert not concurrent.futures.wait(unfinished, DEADLINE).not_done
    assert len(answers) == 1
    eventually(lambda: our_threads() <= threads_before, "no thread left")


@contextlib.contextmanager
def busy_processes(count):
    """They take the cores away at any moment, which opens the narrowest races. Each ends when its parent does."""
    code = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(10**5))"
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", code])).kill)
        yield


@contextlib.contextmanager
def watched(what, seconds):
    faulthandler.dump_traceback_later(600 + seconds, exit=True)  # a hang shows every stack
    started = time.monotonic()
    yield
    rss = psutil.Process().memory_info().rss / 1e6
    print(
        f"{what}: no hang and no wrong answer in {time.monotonic() - started:.0f} s, {rss:.0f} MB resident", flush=True
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--loads", type=int, default=2000)
    parser.add_argument("--busy", type=int, default=max(1, os.cpu_count() // 2), help="how many busy processes")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--runner", default="auto", help="for the requests")
    arguments = parser.parse_args()
    transformers.utils.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch, busy_processes(arguments.busy):
        model = save_model(os.path.join(scratch, "model"))
        if arguments.requests:
            with watched(f"{arguments.requests:,} requests", arguments.requests / 10):
                print(dict(run(model, arguments.requests, arguments.seed, rounds=10, runner=arguments.runner)))
        for name in ("fused", "paged", "native") if arguments.loads else ():
            with watched(f"{arguments.loads:,} loads on {name}", 2 * arguments.loads):
                churn(model, arguments.loads, name)
        if arguments.loads:
            with watched(f"{arguments.loads:,} loads of a vision model", 2 * arguments.loads):
                churn(TinyVision(Path(scratch, "vision"), "llava").folder, arguments.loads, images=noise())
