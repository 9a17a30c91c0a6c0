"""Two stages of one thread each beside one stage, from a synchronous caller; and how soon a lost stage is noticed."""

from __future__ import annotations

import argparse
import contextlib
import time
from functools import partial
from typing import Any

import psutil

import sideloop
from timing import interleave, report
from workloads import mixed_requests, through_handle, throughput


def _runner(handle: sideloop.Handle) -> Any:
    return handle._host.model().runner


def seconds_to_notice_a_kill(handle: sideloop.Handle, worker: psutil.Process) -> float:
    stream = handle.stream([1000], max_tokens=1000, ignore_eos=True)
    next(stream.outputs())
    started = time.perf_counter()
    worker.kill()
    with contextlib.suppress(sideloop.EngineError):
        stream.result()
    return time.perf_counter() - started


def compare(name: str, runner: str, rounds: int) -> None:
    with (
        sideloop.load(name, runner=runner, device="cpu", num_threads=1, pipeline_parallel_size=2) as staged,
        sideloop.load(name, runner=runner, device="cpu", num_threads=1) as single,
        sideloop.load(name, runner=runner, device="cpu", num_threads=2) as threaded,
    ):
        handles = {"sideloop": staged, "one stage, one thread": single, "one stage, two threads": threaded}
        requests = partial(mixed_requests, 16, (32, 32), (32, 32))
        speeds = interleave({k: partial(throughput, through_handle(h), requests) for k, h in handles.items()}, rounds)
        report(f"{name} on {staged.runner}, two stages: 16 x (32 in, 32 out) (tokens/s)", speeds)
        shares = [stage["weight_bytes"] / _runner(single).weight_bytes for stage in _runner(staged).stages]
        print(f"\nThe stages hold {shares[0]:.0%} and {shares[1]:.0%} of the weights.")
        workers = [psutil.Process(link.local.process.pid) for link in _runner(staged)._links.links]
        print("Their processes have", " and ".join(f"{w.memory_info().rss / 1e6:.0f}" for w in workers), "MB resident.")
        before = sum(sum(worker.cpu_times()[:2]) for worker in workers)
        time.sleep(10)
        print(f"Idle, they use {(sum(sum(w.cpu_times()[:2]) for w in workers) - before) / 10:.1%} of a core together.")
        print(f"A killed stage was noticed after {seconds_to_notice_a_kill(staged, workers[0]):.2f} s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--runner", default="auto")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    compare(arguments.model, arguments.runner, arguments.rounds)


if __name__ == "__main__":
    main()
