"""From process start to the first token, beside llama-cpp-python, and what mapping the weights does to decoding."""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from subprocess import PIPE

import psutil
from huggingface_hub import snapshot_download

import sideloop
import sideloop.models
from footprint import seconds_to_first_token
from llama_tools import convert
from timing import interleave, median_ratio, tokens_per_second

_MODELS = ("HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct")
_IDLE = "import sys, sideloop; (h := sideloop.load(sys.argv[1])).generate('a', max_tokens=1); input('\\n')"


def first_start(model: str) -> float:
    sideloop.models.clear_cache(model)
    return seconds_to_first_token("sideloop", model)


def starts(model: str, gguf: Path, rounds: int) -> None:
    measures = {
        "sideloop, writing its cache": partial(first_start, model),
        "sideloop": partial(seconds_to_first_token, "sideloop", model),
        "sideloop, cache=False": partial(seconds_to_first_token, "sideloop without its cache", model),
        "llama-cpp-python F16": partial(seconds_to_first_token, "llama-cpp-python", str(gguf)),
    }
    results = interleave(measures, rounds)
    print(f"\n| {model}, seconds | median | range | sideloop / this |\n|---|---|---|---|")
    for name, values in results.items():
        ratio = median_ratio(results["sideloop"], values)
        print(f"| {name} | {statistics.median(values):.2f} | {min(values):.2f} to {max(values):.2f} | {ratio:.2f} |")


def speed(handle: sideloop.Handle) -> float:
    return tokens_per_second(lambda prompt, n: handle.generate(prompt, max_tokens=n, ignore_eos=True).token_ids, 4, 48)


def decoding(model: str, rounds: int) -> None:
    load = partial(sideloop.load, model, speculative=False)
    with load() as mapped, load(cache=False) as packed:
        results = interleave({"mapped": partial(speed, mapped), "packed": partial(speed, packed)}, 2 * rounds)
    ratio = median_ratio(results["mapped"], results["packed"])
    print(f"\nDecoding: {statistics.median(results['mapped']):.1f} tokens/s, {ratio:.2f} of that with cache=False.")


def sharing(model: str) -> None:
    start = partial(subprocess.Popen, [sys.executable, "-c", _IDLE, model], stdin=PIPE, stdout=PIPE)
    with start() as first, start() as second:
        for process in (first, second):
            assert process.stdout is not None
            process.stdout.readline()
        usage = [psutil.Process(process.pid).memory_full_info() for process in (first, second)]
        for process in (first, second):
            process.kill()
    print(f"Two processes: {sum(u.pss for u in usage) / 1e6:,.0f} MB together, and one has {usage[0].rss / 1e6:,.0f}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=_MODELS)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    for model in arguments.models:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["SIDELOOP_CACHE"] = scratch
            folder = Path(snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.txt", "*.jinja"]))
            starts(model, convert(folder, Path(scratch, "model.gguf")), arguments.rounds)
            decoding(model, arguments.rounds)
            sharing(model)


if __name__ == "__main__":
    main()
