"""Today's families on `fused`: real models beside llama.cpp F16, and random weights beside the memory's limit."""

from __future__ import annotations

import argparse
import contextlib
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
from huggingface_hub import snapshot_download

import footprint
import sideloop
from bandwidth import Bandwidth
from engines import sideloop_engine
from gguf_export import write_float16
from hosting import Hosted
from shapes import SHAPES, numbered_tokenizer, random_model
from sideloop_engine.families.layers import count_weights
from timing import interleave, median_ratio, report, tokens_per_second
from workloads import mixed_requests, through_handle, throughput

MODELS = ("ibm-granite/granite-4.0-350m", "ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM3-3B")
JOBS = ("chat", "prefill", "batch", "memory")
_OURS, _LIMIT, _BATCH_SIZE = "sideloop", "memory's limit", 16


def memory_limit(handle: sideloop.Handle) -> Callable[[], float]:
    """Tokens a second, if reading the 16-bit weights that a token uses were all."""
    runner: Any = handle._host.model().runner
    bandwidth, used = Bandwidth(), 2 * (runner._spec.weights_per_token + count_weights([runner._spec.head]))
    return lambda: bandwidth.bytes_per_second() / used


def real_model(name: str, jobs: list[str], threads: int, rounds: int, scratch: Path) -> dict[str, float]:
    folder, figures = Path(snapshot_download(name, allow_patterns=["*.json", "*.jinja", "model*.safetensors"])), {}
    if "memory" in jobs:
        stored = sum(path.stat().st_size for path in folder.glob("model*.safetensors"))
        figures["Peak memory, against the checkpoint"] = footprint.extra_peak_bytes(folder, scratch, None) / stored
    path = write_float16(folder, scratch / "model.gguf")
    with contextlib.ExitStack() as stack:
        handle = stack.enter_context(sideloop.load(folder, num_threads=threads, speculative=False))
        single, batched = {_OURS: sideloop_engine(handle, temperature=0)}, {_OURS: through_handle(handle)}
        for flash in (False, True):
            peer = Hosted("llama_peer", "LlamaCpp", path, threads, flash, _BATCH_SIZE)
            stack.callback(peer.close)
            label = "llama.cpp F16" + ", flash attention" * flash
            single[label], batched[label] = peer.generate, peer.serve
        prompt = handle.tokenizer.encode("One, two, three, four,")
        if len(replies := {tuple(generate(prompt, 6)) for generate in single.values()}) > 1:
            raise RuntimeError(f"The engines do not run the same model: {replies}")
        for serve in batched.values():
            serve(mixed_requests(_BATCH_SIZE, (4, 4), (2, 2)))
        requests = partial(mixed_requests, _BATCH_SIZE, (32, 32), (32, 32))
        measures: dict[str, dict[str, Callable[[], float]]] = {
            "chat": {key: partial(tokens_per_second, generate, 16, 64) for key, generate in single.items()},
            "prefill": {key: partial(tokens_per_second, generate, 512, 1) for key, generate in single.items()},
            "batch": {key: partial(throughput, serve, requests) for key, serve in batched.items()},
        }
        measures["chat"][_LIMIT] = memory_limit(handle)
        for job in filter(jobs.__contains__, measures):
            report(f"{name}: {job}", speeds := interleave(measures[job], rounds, warm_up=False))
            ratios = {key: median_ratio(speeds[_OURS], speeds[key]) for key in speeds if key != _OURS}
            if _LIMIT in ratios:
                figures["Chat, of memory bandwidth"] = ratios.pop(_LIMIT)
            figures[f"{job.capitalize()}, against llama.cpp F16"] = min(ratios.values())
    return figures


def random_weights(name: str, threads: int, rounds: int) -> str:
    shape = SHAPES[name]
    tokenizer = numbered_tokenizer(shape.sizes[0])
    with sideloop.load(
        random_model(shape), tokenizer=tokenizer, runner="fused", num_threads=threads, speculative=False
    ) as handle:

        def decoding() -> float:
            return handle.generate([5], max_tokens=24, ignore_eos=True, temperature=1).metrics.tokens_per_second or 0

        decoding()
        speeds = interleave({_OURS: decoding, _LIMIT: memory_limit(handle)}, rounds, warm_up=False)
    blocks, share = f"{shape.blocks} of {shape.published_blocks}", median_ratio(speeds[_OURS], speeds[_LIMIT])
    return f"| {name} | {blocks} | {statistics.median(speeds[_OURS]):.1f} | {share:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", choices=[*MODELS, *SHAPES], help="by default, each")
    parser.add_argument("--job", action="append", choices=JOBS, help="for the real models; by default, each")
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    transformers.utils.logging.disable_progress_bar()
    torch.set_num_threads(arguments.threads)
    chosen = arguments.model or [*MODELS, *SHAPES]
    for name in filter(MODELS.__contains__, chosen):
        with tempfile.TemporaryDirectory() as scratch:
            figures = real_model(name, arguments.job or list(JOBS), arguments.threads, arguments.rounds, Path(scratch))
        print(f"\n| {name} | |\n|---|---|", *(f"| {work} | {value:.2f} |" for work, value in figures.items()), sep="\n")
    if shapes := [name for name in chosen if name in SHAPES]:
        print("\n| Shape | Blocks | Decoding (tokens/s) | Of memory bandwidth |\n|---|---|---|---|")
    for name in shapes:
        print(random_weights(name, arguments.threads, arguments.rounds), flush=True)


if __name__ == "__main__":
    main()
