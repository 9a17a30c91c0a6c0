"""Five-shot multiple choice through lm-eval, beside its `hf` backend in float32 at its best batch size."""

from __future__ import annotations

import argparse
import logging
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import datasets
import torch
import transformers
from lm_eval.api.task import ConfigurableTask
from lm_eval.models.huggingface import HFLM

import sideloop
from sideloop.lm_eval import Model
from sideloop_engine.system.hardware import default_threads
from sideloop_kernels.cpu.jit import host_cpu

_PEOPLE = ["Ada", "Boris", "Chen", "Dara", "Emil", "Farah", "Gus", "Hana"]
_THINGS = ["apples", "books", "candles", "marbles", "pencils", "stamps", "tickets"]
_TEXTS = {"doc_to_text": "Question: {{question}}\nAnswer:", "doc_to_choice": "choices"}
_LETTERS = {
    "doc_to_text": "{{question}}\n{% for c in choices %}{{'ABCD'[loop.index0]}}. {{c}}\n{% endfor %}Answer:",
    "doc_to_choice": list("ABCD"),
}
_TASKS: dict[str, dict[str, Any]] = {
    "whole answers, drawn examples (as ARC)": _TEXTS,
    "letters, fixed examples (as MMLU)": _LETTERS | {"fewshot_config": {"sampler": "first_n"}},
    "letters, drawn examples": _LETTERS,  # nothing to share: `hf` too reads each context once
}


def question(draw: random.Random) -> dict[str, Any]:
    person, things, had, label = draw.choice(_PEOPLE), draw.choice(_THINGS), draw.randint(5, 6), draw.randrange(4)
    given = draw.randint(1, 2)
    return {
        "question": f"{person} has {had} {things} and gives {given} of them away. How many are left?",
        "choices": [f"{had - given - label + i} {things}" for i in range(4)],
        "label": label,
    }


def requests_of(form: dict[str, Any], count: int) -> list[Any]:
    draw = random.Random(0)
    sizes = {"train": 100, "test": count}
    splits = {name: datasets.Dataset.from_list([question(draw) for _ in range(size)]) for name, size in sizes.items()}
    config = {
        "task": "sums",
        "custom_dataset": lambda **_: splits,
        "output_type": "multiple_choice",
        "fewshot_split": "train",
        "test_split": "test",
        "num_fewshot": 5,
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    task = ConfigurableTask(config=config | form)
    task.set_fewshot_seed(0)
    task.build_all_requests(rank=0, world_size=1)
    return list(task.instances)


def timed(model: Any, requests: list[Any], clock: Callable[[], float]) -> tuple[float, list[float]]:
    if isinstance(model, Model):
        model.handle.sleep()  # empties the prefix cache
    started = clock()
    results = model.loglikelihood(requests, disable_tqdm=True)
    return clock() - started, [logprob for logprob, _ in results]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--questions", type=int, default=4)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 4, 16])
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with --threads 1")
    arguments = parser.parse_args()
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    transformers.utils.logging.disable_progress_bar()
    torch.set_num_threads(arguments.threads)
    measure = partial(timed, clock=time.process_time if arguments.cpu_time else time.perf_counter)
    tasks = {title: requests_of(form, arguments.questions) for title, form in _TASKS.items()}
    weights = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)

    with sideloop.load(arguments.model, device="cpu", num_threads=arguments.threads) as handle:
        models = {size: HFLM(weights, tokenizer=handle.tokenizer, batch_size=size) for size in arguments.batch_sizes}
        ours = Model(handle)
        for model in (ours, models[arguments.batch_sizes[0]]):
            measure(model, next(iter(tasks.values()))[:1])
        print(f"\n{arguments.model} on {host_cpu()}, {arguments.threads} threads, {arguments.questions} questions\n")
        print(
            "| Five-shot task | sideloop, questions/s | `hf` (best batch size) | Ratio | Largest logprob difference |"
        )
        print("|---|---|---|---|---|")
        for title, requests in tasks.items():
            rounds = [
                {size: measure(model, requests) for size, model in ({0: ours} | models).items()}
                for _ in range(arguments.rounds)
            ]
            speeds = {size: arguments.questions / statistics.median(r[size][0] for r in rounds) for size in rounds[0]}
            best = max(models, key=speeds.__getitem__)
            difference = max(abs(a - b) for a, b in zip(rounds[0][0][1], rounds[0][best][1], strict=True))
            figures = f"{speeds[0]:.2f} | {speeds[best]:.2f} ({best}) | {speeds[0] / speeds[best]:.2f}x"
            print(f"| {title} | {figures} | {difference:.0e} |", flush=True)


if __name__ == "__main__":
    main()
