"""Today's families on `fused`: real models beside llama.cpp F16, and random weights beside the memory's limit."""

from __future__ import annotations

import argparse
import statistics
import tempfile
from pathlib import Path

import psutil
import torch
import transformers

import footprint
import sideloop
from beside_llama import LIMIT, OURS, download, memory_limit, print_figures, race
from llama_tools import convert
from shapes import SHAPES, random_model
from sideloop_apps.gpu_doctor.specimens import numbered_tokenizer
from timing import interleave, median_ratio

MODELS = ("ibm-granite/granite-4.0-350m", "ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM3-3B")
JOBS = ("chat", "prefill", "batch", "memory")


def real_model(name: str, jobs: list[str], threads: int, rounds: int, scratch: Path) -> dict[str, float]:
    folder, figures = download(name), {}
    if "memory" in jobs:
        stored = sum(path.stat().st_size for path in folder.glob("model*.safetensors"))
        figures["Peak memory, against the checkpoint"] = footprint.extra_peak_bytes(folder, scratch, None) / stored
    path = convert(folder, scratch / "model.gguf")
    with sideloop.load(folder, num_threads=threads, speculative=False) as handle:
        return figures | race(handle, path, f"{name} in 16 bits", jobs, threads, rounds)


def random_weights(name: str, threads: int, rounds: int) -> str:
    shape = SHAPES[name]
    tokenizer = numbered_tokenizer(shape.sizes[0])
    with sideloop.load(
        random_model(shape), tokenizer=tokenizer, runner="fused", num_threads=threads, speculative=False
    ) as handle:

        def decoding() -> float:
            return handle.generate([5], max_tokens=24, ignore_eos=True, temperature=1).metrics.tokens_per_second or 0

        decoding()
        speeds = interleave({OURS: decoding, LIMIT: memory_limit(handle)}, rounds, warm_up=False)
    blocks, share = f"{shape.blocks} of {shape.published_blocks}", median_ratio(speeds[OURS], speeds[LIMIT])
    return f"| {name} | {blocks} | {statistics.median(speeds[OURS]):.1f} | {share:.2f} |"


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
        print_figures(name, figures)
    if shapes := [name for name in chosen if name in SHAPES]:
        print("\n| Shape | Blocks | Decoding (tokens/s) | Of memory bandwidth |\n|---|---|---|---|")
    for name in shapes:
        print(random_weights(name, arguments.threads, arguments.rounds), flush=True)


if __name__ == "__main__":
    main()
