"""The memory and accuracy of GGUF files, beside llama.cpp on the same files, and of int4 beside Q4_K_M."""

from __future__ import annotations

import argparse
import contextlib
import tempfile
import time
from pathlib import Path
from typing import cast

import psutil
import torch
import transformers

import footprint
import sideloop
from beside_llama import download, print_figures
from divergence import mean_divergence, our_logits, passages
from hosting import Hosted
from llama_tools import write_models
from sideloop_engine.runners.fused.runner import FusedRunner

MODELS = (
    "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "ibm-granite/granite-4.0-350m",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
)
KINDS, JOBS = ("Q4_K_M", "Q4_0"), ("memory", "quality")


def quality(folder: Path, files: dict[str, Path], threads: int) -> dict[str, float]:
    """KL divergences from the checkpoint as it is stored, computed in float32."""
    with sideloop.load(folder, num_threads=threads) as handle:
        exact, figures = our_logits(handle, texts := passages(handle.tokenizer)), dict[str, float]()
    for kind, path in files.items():
        with contextlib.closing(Hosted("llama_peer", "LlamaCpp", path, threads, False)) as peer:
            theirs = mean_divergence(exact, [torch.from_numpy(peer.logits(text)) for text in texts])
        with sideloop.load(path, num_threads=threads) as handle:
            ours = mean_divergence(exact, our_logits(handle, texts))
        figures |= {
            f"{kind} on llama.cpp": theirs,
            f"{kind} on sideloop": ours,
            f"{kind}, against llama.cpp": ours / theirs,
        }
    started = time.perf_counter()
    with sideloop.load(folder, num_threads=threads, quantization="int4") as handle:
        figures["Seconds to load in int4"] = time.perf_counter() - started
        figures["int4"] = mean_divergence(exact, our_logits(handle, texts))
        size = cast(FusedRunner, handle._host.model().runner).weight_bytes
    if "Q4_K_M" in files:
        figures["int4, against Q4_K_M on llama.cpp"] = figures["int4"] / figures["Q4_K_M on llama.cpp"]
        figures["Bytes of int4, against the Q4_K_M file"] = size / files["Q4_K_M"].stat().st_size
    return figures


def measure(name: str, kinds: list[str], jobs: list[str], threads: int, scratch: Path) -> None:
    files = write_models(folder := download(name), scratch, *kinds)
    files.pop("F16").unlink()
    if "memory" in jobs:
        shares = {
            kind: footprint.extra_peak_bytes(folder, scratch, None, path) / path.stat().st_size
            for kind, path in files.items()
        }
        print_figures(f"{name}: peak memory, against the file", shares)
    if "quality" in jobs:
        print_figures(f"{name}: KL divergence", quality(folder, files, threads))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", help="by default, three")
    parser.add_argument(
        "--kind", action="append", help=f"llama.cpp's name for a mix; by default, {' and '.join(KINDS)}"
    )
    parser.add_argument("--job", action="append", choices=JOBS, help="by default, each")
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    arguments = parser.parse_args()
    transformers.utils.logging.disable_progress_bar()
    kinds, jobs = arguments.kind or list(KINDS), arguments.job or list(JOBS)
    for name in arguments.model or MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            measure(name, kinds, jobs, arguments.threads, Path(scratch))


if __name__ == "__main__":
    main()
