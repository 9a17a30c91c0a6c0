"""GRPO rollouts through `sideloop.trl.Rollouts`, with the weight update counted, beside TRL's own generation."""

from __future__ import annotations

import argparse
import importlib
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import peft
import psutil
import torch
import transformers

from processor import cpu_name
from sideloop.trl import Rollouts
from timing import interleave, report

_TOPICS = ["the sea", "how bees make honey", "the history of the printing press", "prime numbers"]


def make_trainer(arguments: argparse.Namespace, folder: str, adapter: peft.LoraConfig | None) -> Any:
    trl, datasets = map(importlib.import_module, ("trl", "datasets"))
    config = trl.GRPOConfig(
        folder,
        num_generations=arguments.generations,
        per_device_train_batch_size=arguments.generations * len(_TOPICS),
        max_completion_length=arguments.tokens,
        generation_kwargs={"min_new_tokens": arguments.tokens},  # the same work for both, which suits a padded batch
        model_init_kwargs={"dtype": arguments.dtype},
        bf16=arguments.dtype == "bfloat16",
        pad_to_multiple_of=None,  # the default pads prompts to 128 tokens, which slows TRL on a CPU
        use_cpu=True,
        report_to="none",
    )
    data = datasets.Dataset.from_dict({"prompt": _TOPICS})
    return trl.GRPOTrainer(
        arguments.model, lambda prompts, **_: [0.0] * len(prompts), config, data, peft_config=adapter
    )


def tokens_per_second(trainer: Any, rollouts: Rollouts | None, clock: Callable[[], float], repeats: int) -> float:
    """Of the trainer's whole generation phase, just after its weights have changed."""
    with torch.no_grad():
        for parameter in trainer.model.parameters():
            if parameter.requires_grad:
                parameter.add_(1e-6)
    trainer.state.global_step += 1
    trainer.rollout_func = rollouts
    prompts = [[{"role": "user", "content": f"Tell me about {topic}."}] for topic in _TOPICS for _ in range(repeats)]
    started = clock()
    completion_ids = trainer._generate(prompts)[1]
    return sum(map(len, completion_ids)) / (clock() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--generations", type=int, default=4, help=f"for each of {len(_TOPICS)} prompts")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=psutil.cpu_count(logical=False))
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with --threads 1")
    arguments = parser.parse_args()
    transformers.utils.logging.disable_progress_bar()
    torch.set_num_threads(arguments.threads)
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    print(
        f"{arguments.model} in {arguments.dtype}: {len(_TOPICS)} prompts x {arguments.generations} completions of "
        f"{arguments.tokens} tokens, on {arguments.threads} threads of {cpu_name()}"
    )
    for title, adapter in [
        ("LoRA of rank 16", peft.LoraConfig(r=16, target_modules="all-linear")),
        ("All weights", None),
    ]:
        with tempfile.TemporaryDirectory() as folder, Rollouts(num_threads=arguments.threads) as rollouts:
            measure = partial(tokens_per_second, make_trainer(arguments, folder, adapter))
            measure(rollouts, clock, 1)  # the first rollout loads the handle
            measures = {
                name: partial(measure, function, clock, arguments.generations)
                for name, function in [("sideloop", rollouts), ("TRL's own", None)]
            }
            report(f"{title} (tokens/s)", interleave(measures, arguments.rounds, warm_up=False))


if __name__ == "__main__":
    main()
