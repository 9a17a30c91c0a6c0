"""Chat, prefill and a batch, in turns with llama.cpp on one GGUF file."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

import sideloop
from bandwidth import Bandwidth
from engines import Generate, sideloop_engine
from hosting import Hosted
from timing import interleave, median_ratio, report, tokens_per_second
from workloads import mixed_requests, through_handle, throughput

OURS, LIMIT, BATCH_SIZE = "sideloop", "memory's limit", 16


def download(name: str) -> Path:
    return Path(snapshot_download(name, allow_patterns=["*.json", "*.jinja", "*.txt", "model*.safetensors"]))


def bytes_per_token(handle: sideloop.Handle) -> float:
    """Of the weights that a token uses."""
    runner: Any = handle._host.model().runner
    return float(runner._weights.bytes_per_token(runner._spec))


def memory_limit(handle: sideloop.Handle) -> Callable[[], float]:
    """Tokens a second, if reading the weights were all."""
    used, bandwidth = bytes_per_token(handle), Bandwidth()
    return lambda: bandwidth.bytes_per_second() / used


def llama_peers(stack: contextlib.ExitStack, path: Path, threads: int) -> dict[str, Hosted]:
    """Without flash attention and with it, since either may be the faster."""
    return {
        "llama.cpp" + ", flash attention" * flash: stack.enter_context(
            contextlib.closing(Hosted("llama_peer", "LlamaCpp", path, threads, flash))
        )
        for flash in (False, True)
    }


def check_same_model(handle: sideloop.Handle, engines: Mapping[str, Generate]) -> None:
    """On a text so plain that rounding changes no token."""
    prompt = handle.tokenizer.encode("A, B, C, D, E, F, G, H, I, J, K,")
    replies = {name: tuple(generate(prompt, 4)) for name, generate in engines.items()}
    if len(set(replies.values())) > 1:
        raise RuntimeError(f"The engines do not run the same model: {replies}")


def race(
    handle: sideloop.Handle, path: Path, title: str, jobs: list[str], threads: int, rounds: int
) -> dict[str, float]:
    """Ratios to llama.cpp with or without flash attention, whichever is faster."""
    figures = {}
    with contextlib.ExitStack() as stack:
        single, batched = {OURS: sideloop_engine(handle, temperature=0)}, {OURS: through_handle(handle)}
        for label, peer in llama_peers(stack, path, threads).items():
            single[label], batched[label] = peer.generate, peer.serve
        check_same_model(handle, single)
        for serve in batched.values():
            serve(mixed_requests(BATCH_SIZE, (4, 4), (2, 2)))
        requests = partial(mixed_requests, BATCH_SIZE, (32, 32), (32, 32))
        measures: dict[str, dict[str, Callable[[], float]]] = {
            "chat": {key: partial(tokens_per_second, generate, 16, 64) for key, generate in single.items()},
            "prefill": {key: partial(tokens_per_second, generate, 512, 1) for key, generate in single.items()},
            "batch": {key: partial(throughput, serve, requests) for key, serve in batched.items()},
        }
        measures["chat"][LIMIT] = memory_limit(handle)
        for job in filter(jobs.__contains__, measures):
            report(f"{title}: {job}", speeds := interleave(measures[job], rounds, warm_up=False))
            ratios = {key: median_ratio(speeds[OURS], speeds[key]) for key in speeds if key != OURS}
            if LIMIT in ratios:
                figures["Chat, of memory bandwidth"] = ratios.pop(LIMIT)
            figures[f"{job.capitalize()}, against llama.cpp"] = min(ratios.values())
    return figures


def print_figures(title: str, figures: dict[str, float]) -> None:
    rows = (f"| {work} | {value:#.3g} |" for work, value in figures.items())
    print(f"\n| {title} | |\n|---|---|", *rows, sep="\n", flush=True)
