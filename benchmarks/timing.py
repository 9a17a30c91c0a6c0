"""Timing engines in turns, and reporting the ratios."""

from __future__ import annotations

import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from engines import Generate

_SETTLE_SECONDS = 0.3  # lets the previous engine's threads stop spinning
_SPINNER = """
import os
parent = os.getppid()
os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
print(flush=True)
while os.getppid() == parent:
    sum(range(100_000))
"""
_prompts = random.Random(0)


def random_prompt(length: int) -> list[int]:
    return _prompts.choices(range(1000, 30_000), k=length)  # never the same twice, so no cache helps


def tokens_per_second(generate: Generate, prompt_length: int, count: int) -> float:
    """New tokens a second, the prompt's time included. With one new token, prompt tokens a second."""
    prompt = random_prompt(prompt_length)
    started = time.perf_counter()
    if len(generate(prompt, count)) != count:
        raise RuntimeError("An engine stopped early.")
    return (count if count > 1 else prompt_length) / (time.perf_counter() - started)


def beside_busy_thread(measure: Callable[[], float]) -> float:
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(measure)
        while not result.done():
            for _ in range(10_000):
                pass
    return result.result()


def beside_busy_process(measure: Callable[[], float]) -> float:
    """The process spins on one core, and only Linux can keep it there."""
    with subprocess.Popen([sys.executable, "-c", _SPINNER], stdout=subprocess.PIPE) as spinner:
        try:
            if not (spinner.stdout and spinner.stdout.readline()):
                raise RuntimeError("The busy process did not start.")
            return measure()
        finally:
            spinner.kill()


def interleave(
    measures: Mapping[str, Callable[[], float]], rounds: int, *, warm_up: bool = True
) -> dict[str, list[float]]:
    """Take turns, in a rotating order. `warm_up` adds a first round that does not count."""
    names = list(measures)
    results: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds + warm_up):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            time.sleep(_SETTLE_SECONDS)
            results[name].append(measures[name]())
    return {name: values[warm_up:] for name, values in results.items()}


def report(title: str, results: Mapping[str, list[float]]) -> None:
    print(f"\n| {title} | median | range | sideloop / this |\n|---|---|---|---|")
    ours = statistics.median(results["sideloop"])
    for name, values in results.items():
        median = statistics.median(values)
        print(f"| {name} | {median:.1f} | {min(values):.1f} to {max(values):.1f} | {ours / median:.2f} |", flush=True)


def median_ratio(ours: list[float], theirs: list[float]) -> float:
    """Round by round, since a shared machine's speed drifts."""
    return statistics.median(a / b for a, b in zip(ours, theirs, strict=True))
