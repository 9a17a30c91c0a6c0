"""The paged runner on a GPU, beside transformers' `generate` and its continuous batching.

It needs no network: the weights are random, in the shapes of real models. `--smoke` runs every line of it on a tiny
model, on any device, and its figures mean nothing.
"""

from __future__ import annotations

import argparse
import copy
import gc
import statistics
import time
from functools import partial
from typing import Any

import torch
import transformers

import sideloop
from engines import generate_engine, sideloop_engine
from shapes import numbered_tokenizer
from timing import interleave, report, tokens_per_second
from workloads import mixed_requests, through_continuous_batching, through_handle, through_padded_batches, throughput

_FIELDS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_FIELDS_OF_HEADS = ("num_key_value_heads", "head_dim")
SHAPES = {
    "Qwen3-0.6B": ("qwen3", 151_936, 1024, 3072, 28, 16, 8, 128),
    "Llama-3.2-1B": ("llama", 128_256, 2048, 8192, 16, 32, 8, 64),
}
_SMOKE_SHAPE = ("qwen3", 30_000, 32, 64, 1, 2, 1, 16)


def random_model(shape: tuple[Any, ...], device: torch.device) -> Any:
    sizes = dict(zip(_FIELDS + _FIELDS_OF_HEADS, shape[1:], strict=True))
    config = transformers.AutoConfig.for_model(
        shape[0], tie_word_embeddings=True, max_position_embeddings=4096, **sizes
    )
    has_bfloat16 = device.type == "cpu" or torch.cuda.get_device_capability(device) >= (8, 0)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16 if has_bfloat16 else torch.float16
        )
    return model.eval()


def read_bandwidth(device: torch.device, size: int) -> float:
    """Bytes a second, as the best of several sums over a tensor far larger than any cache."""
    values, rates = torch.ones(size // 4, dtype=torch.float32, device=device), []
    for _ in range(10):
        started = time.perf_counter()
        sum(values.sum() for _ in range(10)).item()  # type: ignore[union-attr]
        rates.append(10 * size / (time.perf_counter() - started))
    return max(rates)


def compare(name: str, shape: tuple[Any, ...], device: torch.device, rounds: int, smoke: bool) -> None:
    model = random_model(shape, device)
    bandwidth = read_bandwidth(device, 2**24 if smoke else 2**31)
    count, lengths = (4, (10, 20)) if smoke else (256, (100, 1024))
    requests, warm_up = partial(mixed_requests, count, lengths, lengths), mixed_requests(count, lengths, (4, 8))
    with sideloop.load(model, tokenizer=numbered_tokenizer(shape[1]), runner="paged") as handle:
        engines = {"sideloop": sideloop_engine(handle), "generate": generate_engine(model)}
        chat = interleave({k: partial(tokens_per_second, e, 16, lengths[1] // 4) for k, e in engines.items()}, rounds)
        report(f"{name}, batch 1 (tokens/s; the target is 3x)", chat)
        share = statistics.median(chat["sideloop"]) * sum(p.nbytes for p in model.parameters()) / bandwidth
        print(f"\nAt batch 1, sideloop reads the weights at {share:.0%} of the measured {bandwidth / 1e9:.0f} GB/s.")
        through_handle(handle)(warm_up)
        results = {"sideloop": [throughput(through_handle(handle), requests)]}

    # One after another, since each wants the memory to itself.
    results["padded generate, 128 at a time"] = [throughput(through_padded_batches(model, 128), requests)]
    gc.collect()
    torch.cuda.empty_cache()
    settings = transformers.GenerationConfig(
        do_sample=False, eos_token_id=-1, pad_token_id=0, max_new_tokens=lengths[1]
    )
    # On a CPU it would otherwise take most of the machine's memory.
    small = {"continuous_batching_config": transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=64)}
    with copy.deepcopy(model).continuous_batching_context_manager(settings, **(small if smoke else {})) as manager:
        through_continuous_batching(manager)(warm_up)
        results["continuous batching (the target is 1.3x)"] = [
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
    for name, shape in shapes.items():
        compare(name, shape, device, arguments.rounds, arguments.smoke)
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
