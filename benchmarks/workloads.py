"""Many requests of mixed lengths, through each engine's own way of batching."""

from __future__ import annotations

import random
import time
from collections.abc import Callable
from typing import Any

import sideloop
from engines import padded_generate

Requests = list[tuple[list[int], int]]  # each a prompt and its number of new tokens
Serve = Callable[[Requests], list[int]]  # returns how many tokens each got

_tokens = random.Random(1)


def mixed_requests(count: int, prompt_lengths: tuple[int, int], reply_lengths: tuple[int, int]) -> Requests:
    """The same lengths at every call, but new tokens, so that no cache helps."""
    lengths = random.Random(0)
    return [
        (_tokens.choices(range(1000, 30_000), k=lengths.randint(*prompt_lengths)), lengths.randint(*reply_lengths))
        for _ in range(count)
    ]


def throughput(serve: Serve, make_requests: Callable[[], Requests]) -> float:
    """Wanted new tokens a second, the prompts' time included."""
    requests, started = make_requests(), time.perf_counter()
    counts, seconds = serve(requests), time.perf_counter() - started
    if counts != [count for _, count in requests]:
        raise RuntimeError("An engine stopped early.")
    return sum(counts) / seconds


def through_handle(handle: sideloop.Handle) -> Serve:
    def serve(requests: Requests) -> list[int]:
        futures = [
            handle.submit(prompt, max_tokens=count, ignore_eos=True, temperature=0) for prompt, count in requests
        ]
        return [len(future.result().token_ids) for future in futures]

    return serve


def through_padded_batches(model: Any, batch_size: int) -> Serve:
    def serve(requests: Requests) -> list[int]:
        counts = []
        for start in range(0, len(requests), batch_size):
            batch = requests[start : start + batch_size]
            rows = padded_generate(model, [prompt for prompt, _ in batch], max(count for _, count in batch))
            counts += [len(row[:count]) for row, (_, count) in zip(rows, batch, strict=True)]
        return counts

    return serve


def through_continuous_batching(manager: Any) -> Serve:
    """`manager` is transformers' ContinuousBatchingManager, already started."""

    def serve(requests: Requests) -> list[int]:
        names = [manager.add_request(prompt, max_new_tokens=count) for prompt, count in requests]
        counts: dict[str, int] = {}
        while len(counts) < len(names):
            result = manager.get_result(timeout=1)
            if result is None and not manager.is_running():
                raise RuntimeError("transformers' continuous batching has stopped.")
            if result is not None:
                counts[result.request_id] = len(result.generated_tokens)
        return [counts[name] for name in names]

    return serve
