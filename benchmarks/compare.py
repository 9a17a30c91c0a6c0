"""sideloop beside transformers and llama.cpp, on the same weights and threads, interleaved in one run."""

from __future__ import annotations

import argparse
import sys
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from importlib.metadata import version
from pathlib import Path

import psutil
import transformers
from huggingface_hub import snapshot_download

import footprint
import sideloop
from engines import Generate, llama_cpp_engine, sideloop_engine, transformers_engine
from timing import beside_busy_thread, interleave, report, tokens_per_second


def check_agreement(engines: Mapping[str, Generate], prompt: list[int]) -> None:
    replies = {name: generate(prompt, 8) for name, generate in engines.items()}
    if any(reply != replies["sideloop"] for reply in replies.values()):
        raise RuntimeError(f"The engines do not run the same model: {replies}")


def compare_speed(folder: Path, threads: int, rounds: int, scratch: Path) -> None:
    with sideloop.load(folder, num_threads=threads) as handle:
        engines = {
            "sideloop": sideloop_engine(handle),
            "llama.cpp F16": llama_cpp_engine(folder, threads, scratch, flash_attention=False),
            "llama.cpp F16, flash attention": llama_cpp_engine(folder, threads, scratch, flash_attention=True),
            "transformers float32": transformers_engine(folder, threads),
        }
        check_agreement(engines, handle.tokenizer.encode("One, two, three, four,"))
        chat: dict[str, Callable[[], float]] = {
            name: partial(tokens_per_second, generate, 16, 64) for name, generate in engines.items()
        }
        sampled = partial(tokens_per_second, sideloop_engine(handle, temperature=0.7, top_p=0.9), 16, 64)
        chat["sideloop, sampling"] = sampled
        chat["sideloop, busy main thread"] = partial(beside_busy_thread, chat["sideloop"])
        chat["sideloop, sampling, busy main thread"] = partial(beside_busy_thread, sampled)
        report("Chat, 16 in and 64 out (tokens/s)", interleave(chat, rounds))
        prefill = {name: partial(tokens_per_second, generate, 512, 1) for name, generate in engines.items()}
        report("Prefill, 512 in (tokens/s)", interleave(prefill, rounds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama model on the Hub")
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    transformers.utils.logging.disable_progress_bar()
    folder = Path(snapshot_download(arguments.model, allow_patterns=["*.json", "model.safetensors"]))
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "llama-cpp-python", "numba"))
    print(f"{arguments.model}, {arguments.threads} threads, {arguments.rounds} rounds; {packages}")

    with tempfile.TemporaryDirectory() as scratch:
        compare_speed(folder, arguments.threads, arguments.rounds, Path(scratch))
        starts = {name: partial(footprint.seconds_to_first_token, name, str(folder)) for name in footprint.STARTERS}
        report("Process start to first token (s)", interleave(starts, arguments.rounds))
        if sys.platform == "linux":
            extra, size = (
                footprint.extra_peak_bytes(folder, Path(scratch)),
                (folder / "model.safetensors").stat().st_size,
            )
            print(f"\nPeak memory above a tiny model: {extra / 1e6:.0f} MB, {extra / size:.2f}x the checkpoint.")


if __name__ == "__main__":
    main()
