"""The cuda runner, beside transformers' `generate` and its continuous batching.

It needs no network: the weights are random, in the shapes of real models. `--smoke` runs every line of it on a tiny
model, on any device, and its figures mean nothing.
"""

from __future__ import annotations

import argparse
import gc
import statistics
from functools import partial
from typing import Any

import torch
import transformers

import sideloop
from engines import generate_engine, sideloop_engine
from sideloop_apps.gpu_doctor.specimens import (
    SHAPES,
    bytes_per_token,
    numbered_tokenizer,
    random_model,
    read_bandwidth,
    shape,
)
from timing import interleave, median_ratio, report, tokens_per_second
from workloads import mixed_requests, through_continuous_batching, through_handle, throughput

_SMOKE_SHAPE = shape("qwen3", 30_000, 32, 64, 1, 2, 1, 16)


def compare(name: str, settings: dict[str, Any], device: torch.device, rounds: int, smoke: bool) -> None:
    model = random_model(settings, device)
    bandwidth = read_bandwidth(device, 2**24 if smoke else 2**31)
    count, lengths = (4, (10, 20)) if smoke else (256, (100, 1024))
    requests, warm_up = partial(mixed_requests, count, lengths, lengths), mixed_requests(count, lengths, (4, 8))
    runner = "cuda" if device.type == "cuda" else "fused"
    load = partial(sideloop.load, model, tokenizer=numbered_tokenizer(settings["vocab_size"]))
    small = {"kv_cache_memory_bytes": 2**28, "max_num_seqs": 1}
    with (
        load(runner=runner, **small) as handle,
        load(runner=runner, quantization="int4", **small) as packed,
        load(runner="paged", **small) as paged,
    ):
        handles = {"sideloop": handle, "sideloop int4": packed, "sideloop paged": paged}
        engines = {key: sideloop_engine(own) for key, own in handles.items()} | {"generate": generate_engine(model)}
        chat = interleave({k: partial(tokens_per_second, e, 16, lengths[1] // 4) for k, e in engines.items()}, rounds)
    report(f"{name}, batch 1 (tokens/s)", chat)
    share = statistics.median(chat["sideloop"]) * bytes_per_token(model) / bandwidth
    print(f"\nsideloop reads the weights at {share:.0%} of {bandwidth / 1e9:.0f} GB/s.")
    print(f"int4 is {median_ratio(chat['sideloop int4'], chat['sideloop']):.2f}x as fast.")
    print("The targets are 60% on 1B, and 70% and 2x on 8B.")
    # As much cache as the requests can use, as transformers takes too.
    with load(runner=runner, **({} if smoke else {"gpu_memory_utilization": 0.65})) as handle:
        through_handle(handle)(warm_up)
        results = {"sideloop": [throughput(through_handle(handle), requests)]}

    # One after another, since each wants the memory to itself.
    gc.collect()
    torch.cuda.empty_cache()
    greedy = transformers.GenerationConfig(do_sample=False, eos_token_id=-1, pad_token_id=0, max_new_tokens=lengths[1])
    # On a CPU it would otherwise take most of the machine's memory.
    frugal = {"continuous_batching_config": transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=64)}
    with model.continuous_batching_context_manager(greedy, **(frugal if smoke else {})) as manager:
        through_continuous_batching(manager)(warm_up)
        results["continuous batching (the target is 1.5x)"] = [
            throughput(through_continuous_batching(manager), requests)
        ]
    report(f"{name}, {count} requests of {lengths[0]} to {lengths[1]:,} tokens in and out (tokens/s)", results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=SHAPES, action="append", help="by default, each")
    parser.add_argument("--rounds", type=int, default=3, help="of the batch-1 job")
    parser.add_argument("--smoke", action="store_true")
    arguments = parser.parse_args()
    if not torch.cuda.is_available() and not arguments.smoke:
        parser.error("torch finds no GPU")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    chip = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    print(f"{chip}; torch {torch.__version__}, transformers {transformers.__version__}")
    shapes = {"tiny": _SMOKE_SHAPE} if arguments.smoke else {name: SHAPES[name] for name in arguments.model or SHAPES}
    for name, settings in shapes.items():
        compare(name, settings, device, arguments.rounds, arguments.smoke)
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
