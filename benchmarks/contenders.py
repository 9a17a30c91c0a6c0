"""Every engine of the comparison, loaded on the same weights and threads."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ctranslate2
import torch
import transformers

import sideloop
from engines import Generate, generate_engine, sideloop_engine
from llama_peer import LlamaCpp, write_models
from workloads import Requests, Serve, through_continuous_batching, through_handle, through_padded_batches

OURS, OURS_INT8 = "sideloop", "sideloop int8"
BATCH_SIZE, LONGEST_CONTEXT = 16, 4352


@dataclass
class Contenders:
    reference: Any  # transformers' float32 model
    handles: dict[str, sideloop.Handle] = field(default_factory=dict)
    llamas: dict[str, LlamaCpp] = field(default_factory=dict)
    single: dict[str, Generate] = field(default_factory=dict)
    batched: dict[str, Serve] = field(default_factory=dict)


def is_8_bit(name: str) -> bool:
    return "int8" in name or "Q8_0" in name


def _add_ctranslate2(all_: Contenders, folder: Path, threads: int, scratch: Path) -> None:
    converted = ctranslate2.converters.TransformersConverter(str(folder)).convert(str(scratch / "ct2"), None, "float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def add(precision: str) -> None:
        generator = ctranslate2.Generator(converted, compute_type=precision, intra_threads=threads)

        def replies(prompts: list[list[int]], count: int) -> list[list[int]]:
            texts = [tokenizer.convert_ids_to_tokens(prompt) for prompt in prompts]
            results = generator.generate_batch(texts, max_length=count, end_token=[], include_prompt_in_result=False)
            return [result.sequences_ids[0] for result in results]

        def serve(requests: Requests) -> list[int]:
            return list(map(len, replies([prompt for prompt, _ in requests], requests[0][1])))

        all_.single[f"CTranslate2 {precision}"] = lambda prompt, count: replies([prompt], count)[0]
        all_.batched[f"CTranslate2 {precision}"] = serve

    add("float32")
    add("int8")


@contextlib.contextmanager
def load_all(folder: Path, threads: int, scratch: Path) -> Iterator[Contenders]:
    torch.set_num_threads(threads)
    all_ = Contenders(model := transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32))
    with contextlib.ExitStack() as stack:
        for name, quantization in ((OURS, None), (OURS_INT8, "int8")):
            handle = sideloop.load(folder, num_threads=threads, quantization=quantization, speculative=False)
            all_.handles[name] = stack.enter_context(handle)
            all_.single[name], all_.batched[name] = sideloop_engine(handle), through_handle(handle)
        for precision, path in write_models(folder, scratch).items():
            for flash in (False, True):
                name = f"llama.cpp {precision}" + ", flash attention" * flash
                alone, together = (
                    stack.enter_context(contextlib.closing(LlamaCpp(path, threads, flash, *size)))
                    for size in ((1, LONGEST_CONTEXT), (BATCH_SIZE, 256))
                )
                all_.llamas[name], all_.single[name], all_.batched[name] = alone, alone.generate, together.serve
        _add_ctranslate2(all_, folder, threads, scratch)
        all_.single["transformers float32"] = generate_engine(model)
        all_.batched["transformers float32"] = through_padded_batches(model, BATCH_SIZE)

        settings = transformers.GenerationConfig(do_sample=False, eos_token_id=-1, pad_token_id=0)
        # On a CPU it would otherwise take most of the machine's memory.
        sizes = transformers.ContinuousBatchingConfig(num_blocks=4 * BATCH_SIZE, max_batch_tokens=512)
        batching = copy.deepcopy(model).continuous_batching_context_manager(settings, continuous_batching_config=sizes)
        all_.batched["transformers continuous batching"] = through_continuous_batching(stack.enter_context(batching))
        yield all_
