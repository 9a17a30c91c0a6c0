"""Two Ray replicas of one core each beside one replica, on a local cluster of two nodes."""

from __future__ import annotations

import argparse
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import sideloop
from processor import cpu_name
from ray_cluster import local_cluster
from timing import interleave, median_ratio

_TEMPLATE = "Summarize this ticket in one sentence.\n\n{text}"
_WORDS = "order refund late broken invoice password login parcel screen charge account cancel missing update".split()  # noqa: SIM905
_WORDS_IN_A_ROW, _NEW_TOKENS = 40, 24


def job_seconds(model: str, num_rows: int, replicas: int, replies: set[tuple[str, ...]]) -> float:
    """From the call to the last row, with the start of the actors and their loads."""
    import ray.data

    from sideloop.ray import map_dataset

    words = random.Random(0)  # each job has new engines, so no cache helps
    dataset = ray.data.from_items(
        [{"text": " ".join(words.choices(_WORDS, k=_WORDS_IN_A_ROW))} for _ in range(num_rows)]
    )
    settings: dict[str, Any] = {"max_tokens": _NEW_TOKENS, "ignore_eos": True, "temperature": 0, "runner": "fused"}
    started = time.perf_counter()
    rows = map_dataset(dataset, model, template=_TEMPLATE, replicas=replicas, **settings).take_all()
    seconds = time.perf_counter() - started
    replies.add(tuple(row["text_2"] for row in rows))
    if len(rows) != num_rows or any(row["error"] for row in rows) or len(replies) > 1:
        raise RuntimeError("A job lost a row, or its replies differ from another's.")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=1)
    arguments = parser.parse_args()
    with sideloop.load(arguments.model, runner="fused") as handle:  # downloads, compiles and fills the prepared cache
        handle.generate("Hi", max_tokens=2)

    with local_cluster(num_nodes=2, cpus_per_node=1):
        job_seconds(arguments.model, 2, 2, set())  # Ray Data starts helpers of its own, once
        overheads = {replicas: job_seconds(arguments.model, 2, replicas, set()) for replicas in (1, 2)}
        replies: set[tuple[str, ...]] = set()
        jobs: dict[str, Callable[[], float]] = {
            str(replicas): partial(job_seconds, arguments.model, arguments.rows, replicas, replies)
            for replicas in (1, 2)
        }
        one, two = interleave(jobs, arguments.rounds, warm_up=False).values()

    print(
        f"\n{cpu_name()}: {arguments.model}, {arguments.rows} rows of {_WORDS_IN_A_ROW} words, {_NEW_TOKENS} new tokens"
    )
    print("\n| Replicas of one core | job (s) | rows/s | a job of two rows (s) |\n|---|---|---|---|")
    for replicas, seconds in ((1, statistics.median(one)), (2, statistics.median(two))):
        print(f"| {replicas} | {seconds:.1f} | {arguments.rows / seconds:.1f} | {overheads[replicas]:.1f} |")
    running = median_ratio([seconds - overheads[1] for seconds in one], [seconds - overheads[2] for seconds in two])
    print(
        f"\nTwo replicas are {median_ratio(one, two):.2f}x one, and {running:.2f}x less the time of a job of two rows."
    )
    print("Their replies are the same.")


if __name__ == "__main__":
    main()
