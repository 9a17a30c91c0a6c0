"""sideloop beside transformers and llama.cpp, on the same weights and threads, interleaved in one run."""

from __future__ import annotations

import argparse
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.metadata import version
from pathlib import Path

import psutil
import transformers
from huggingface_hub import snapshot_download

import footprint
import sideloop
from engines import Generate, llama_cpp_engine, sideloop_engine, transformers_engine

_SETTLE_SECONDS = 0.3  # lets the previous engine's threads stop spinning
_prompts = random.Random(0)


def tokens_per_second(generate: Generate, prompt_length: int, count: int) -> float:
    """New tokens a second, the prompt's time included. With one new token, prompt tokens a second."""
    prompt = _prompts.choices(range(1000, 30_000), k=prompt_length)  # never the same twice, so no cache helps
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


def interleave(measures: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Take turns, in a rotating order, after one round of warm-up."""
    names = list(measures)
    results: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds + 1):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            time.sleep(_SETTLE_SECONDS)
            results[name].append(measures[name]())
    return {name: values[1:] for name, values in results.items()}


def report(title: str, results: Mapping[str, list[float]]) -> None:
    print(f"\n| {title} | median | range | sideloop / this |\n|---|---|---|---|")
    ours = statistics.median(results["sideloop"])
    for name, values in results.items():
        median = statistics.median(values)
        print(f"| {name} | {median:.1f} | {min(values):.1f} to {max(values):.1f} | {ours / median:.2f} |", flush=True)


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
