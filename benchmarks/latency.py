"""How long the bridge, a deep queue, a cancel, an interrupt and an exit take. POSIX only."""

from __future__ import annotations

import argparse
import asyncio
import concurrent.futures
import contextlib
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import transformers

import sideloop
from footprint import save_tiny_model
from sideloop_engine.loading.loader import load_model
from sideloop_engine.protocol.options import LoadOptions
from sideloop_engine.serving.core import EngineCore
from sideloop_engine.serving.mailbox import Mailbox

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_rng = random.Random(0)

_ENDS_MID_REPLY = """
import sys, time, sideloop
stream = sideloop.load(sys.argv[1]).stream("Write a long story.")
next(stream)
print(time.time(), flush=True)
"""
_INTERRUPTED_LOAD = """
import os, signal, sys, threading, time, sideloop
due = time.time() + float(sys.argv[2])
threading.Timer(float(sys.argv[2]), os.kill, [os.getpid(), signal.SIGINT]).start()
try:
    sideloop.load(sys.argv[1])
    time.sleep(60)
except KeyboardInterrupt:
    print(time.time() - due)
"""


def report(name: str, seconds: list[float]) -> None:
    print(
        f"| {name} | {len(seconds)} | {1000 * statistics.median(seconds):.2f} | {1000 * max(seconds):.2f} |", flush=True
    )


def timed(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def bridge(tiny: sideloop.Handle, folder: Path) -> None:
    """The time to the first text from an idle engine, beside the same work done on the caller's own thread."""
    prompt, params = [5, 6, 7], sideloop.SamplingParams(allowed_token_ids=[100], max_tokens=1)
    model = load_model(folder, LoadOptions(num_threads=1), lambda: None)
    core = EngineCore(model.current, lambda name, target: None, model.vocabulary)

    async def unbridged() -> None:
        core.add(Mailbox(model.rules.make_request("", model.prompts.encode(prompt), params, 0)))
        await core.step()

    async def sync() -> None:
        next(tiny.stream(prompt, params))

    async def on_asyncio() -> None:
        await anext(tiny.stream(prompt, params))

    ways = {"no bridge": unbridged, "sync": sync, "asyncio": on_asyncio}
    times: dict[str, list[float]] = {name: [] for name in ways}

    async def measure() -> None:
        for name, way in list(ways.items()) * 500:
            time.sleep(0.002)
            started = time.perf_counter()
            await way()
            times[name].append(time.perf_counter() - started)

    asyncio.run(measure())
    for name, seconds in times.items():
        report(f"First text on a tiny model, {name}", seconds)


def queue(tiny: sideloop.Handle, depth: int) -> float:
    """Seconds for each request, when `depth` of them are queued before any runs."""
    started = time.perf_counter()
    hog = tiny.stream([5], n=256, priority=-1, ignore_eos=True)  # takes every seat
    futures = [tiny.submit([5, 6, 7 + i % 100], max_tokens=4, ignore_eos=True) for i in range(depth)]
    if tiny.stats().waiting < depth:
        raise RuntimeError("The queue did not build up.")
    hog.cancel()
    for future in futures:
        future.result()
    return (time.perf_counter() - started) / depth


def long_prompt() -> list[int]:
    return _rng.choices(range(1000, 30_000), k=4000)


def stopping(handle: sideloop.Handle) -> None:
    def until_idle() -> None:
        while handle.stats().running or handle.stats().waiting:
            time.sleep(0.001)

    woken, freed, interrupted = [], [], []
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        for _ in range(10):
            stream = handle.stream(long_prompt())
            reader = pool.submit(stream.result)
            time.sleep(_rng.uniform(0.3, 0.8))
            woken.append(timed(stream.cancel) + timed(reader.result))
            freed.append(woken[-1] + timed(until_idle))

            threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
            due = time.perf_counter() + 0.3
            with contextlib.suppress(KeyboardInterrupt):
                handle.generate(long_prompt())
            interrupted.append(time.perf_counter() - due)
            until_idle()
    report("Cancel in a long prefill, until the reader wakes", woken)
    report("The same, until the blocks are back", freed)
    report("Ctrl-C in a wait, until control returns", interrupted)


def death(folder: Path) -> float:
    """From a fatal error on the engine's thread until a waiter has raised."""
    died: list[float] = []

    async def die(plan: object) -> NoReturn:
        died.append(time.perf_counter())
        raise SystemExit

    with sideloop.load(folder) as handle, contextlib.suppress(sideloop.EngineError):
        handle._host.model().runner.execute = die  # type: ignore[method-assign]
        handle.generate([5])
    return time.perf_counter() - died[0]


def run_script(code: str, *arguments: object) -> float:
    done = subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode or done.stderr:
        raise RuntimeError(f"Exit status {done.returncode}: {done.stderr}")
    return float(done.stdout)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    transformers.utils.logging.disable_progress_bar()
    print("| What | runs | median (ms) | worst (ms) |\n|---|---|---|---|")
    with (
        tempfile.TemporaryDirectory() as scratch,
        sideloop.load(save_tiny_model(Path(scratch), MODEL, 256), num_threads=1) as tiny,
    ):
        bridge(tiny, Path(scratch))
        for depth in (1000, 10_000):
            report(f"Each of {depth:,} queued requests", [queue(tiny, depth) for _ in range(3)])
        report("The engine dies, until a waiter has raised and closed it", [death(Path(scratch)) for _ in range(10)])
    with sideloop.load(MODEL) as handle:
        stopping(handle)
    report(
        "Ctrl-C in `load`, until control returns", [run_script(_INTERRUPTED_LOAD, MODEL, t / 2) for t in range(1, 9)]
    )
    report(
        "A script ends mid-reply, until it has exited",
        [-run_script(_ENDS_MID_REPLY, MODEL) + time.time() for _ in range(20)],
    )


if __name__ == "__main__":
    main()
