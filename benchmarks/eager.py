"""The paged and native runners on the CPU, beside transformers' `generate` on the same float32 weights."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial

import torch
import transformers

import sideloop
from engines import generate_engine, sideloop_engine
from timing import beside_busy_thread, interleave, report, tokens_per_second
from workloads import mixed_requests, through_handle, through_padded_batches, throughput


def compare(name: str, rounds: int) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    threads = torch.get_num_threads()
    with (
        sideloop.load(name, runner="paged", device="cpu", num_threads=threads) as paged,
        sideloop.load(name, runner="native", device="cpu", num_threads=threads) as native,
    ):
        engines = {
            "sideloop": sideloop_engine(paged),
            "native": sideloop_engine(native),
            "generate": generate_engine(model),
        }
        chat: dict[str, Callable[[], float]] = {
            label: partial(tokens_per_second, generate, 16, 48) for label, generate in engines.items()
        }
        chat["paged, busy main thread"] = partial(beside_busy_thread, chat["sideloop"])
        chat["native, busy main thread"] = partial(beside_busy_thread, chat["native"])
        report(f"{name} on paged: 16 in and 48 out (tokens/s)", interleave(chat, rounds))
        requests = partial(mixed_requests, 16, (16, 256), (8, 64))
        servers = {"sideloop": through_handle(paged), "padded generate": through_padded_batches(model, 16)}
        batch = {label: partial(throughput, serve, requests) for label, serve in servers.items()}
        report("16 requests, 16 to 256 in and 8 to 64 out (tokens/s)", interleave(batch, rounds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    transformers.utils.logging.disable_progress_bar()
    for name in arguments.models:
        compare(name, arguments.rounds)


if __name__ == "__main__":
    main()
