"""Free prose with a draft model, beside the same model without one and beside llama.cpp F16."""

from __future__ import annotations

import argparse
import contextlib
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import sideloop
from beside_llama import download
from engines import Generate, sideloop_engine
from hosting import Hosted
from llama_tools import write_models
from timing import cpu_name, interleave, median_ratio

QUESTIONS = (
    "Explain in detail why cats purr.",
    "Write a short story about a lighthouse keeper.",
    "What should I think about before I move to another country?",
)
_TOKENS = 96


def rate(generate: Generate, prompts: list[list[int]], end_token: int) -> float:
    """The prompts' time included."""
    started = time.perf_counter()
    tokens = [token for prompt in prompts for token in generate(prompt, _TOKENS)]
    seconds = time.perf_counter() - started
    if end_token in tokens:
        raise RuntimeError("A reply ended early, and what a model writes after its end is no fair text.")
    return len(tokens) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    folder = download(arguments.model)
    load = partial(sideloop.load, folder, num_threads=arguments.threads, enable_prefix_caching=False)
    with contextlib.ExitStack() as stack:
        path = write_models(folder, Path(stack.enter_context(tempfile.TemporaryDirectory())))["F16"]
        plain = stack.enter_context(load(speculative=False))
        drafted = stack.enter_context(load(draft_model=arguments.draft))
        peer = stack.enter_context(
            contextlib.closing(Hosted("llama_peer", "LlamaCpp", path, arguments.threads, True, 1))
        )
        prompts = [plain.generate(question, max_tokens=1).prompt_token_ids for question in QUESTIONS]
        engines: dict[str, Generate] = {
            "with the draft": sideloop_engine(drafted, temperature=0),
            "with the draft, at temperature 0.7": sideloop_engine(drafted, temperature=0.7, top_p=0.9, seed=0),
            "without": sideloop_engine(plain, temperature=0),
            "llama.cpp F16": peer.generate,
        }
        replies = {name: generate(prompts[0], 16) for name, generate in engines.items()}
        if replies["with the draft"] != replies["without"]:
            raise RuntimeError("The draft changed a reply.")
        measures: dict[str, Callable[[], float]] = {
            name: partial(rate, own, prompts, plain.tokenizer.eos_token_id) for name, own in engines.items()
        }
        speeds = interleave(measures, arguments.rounds, warm_up=False)
    print(f"\n{arguments.model} with {arguments.draft}, on {arguments.threads} threads of {cpu_name()}\n")
    print("| Chat | Tokens/s | Against none | Against llama.cpp |\n|---|---|---|---|")
    for name, own in speeds.items():
        ratios = " | ".join(f"{median_ratio(own, speeds[other]):.2f}" for other in ("without", "llama.cpp F16"))
        print(f"| {name} | {statistics.median(own):.1f} ({min(own):.1f} to {max(own):.1f}) | {ratios} |")


if __name__ == "__main__":
    main()
