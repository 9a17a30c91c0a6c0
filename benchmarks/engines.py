"""Each engine behind one call: a prompt's tokens in, a fixed number of greedy tokens out."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import sideloop

Generate = Callable[[list[int], int], list[int]]


def sideloop_engine(handle: sideloop.Handle, **sampling: Any) -> Generate:
    def generate(prompt: list[int], count: int) -> list[int]:
        stream = handle.stream(prompt, max_tokens=count, ignore_eos=True, **sampling)
        for _ in stream:  # read as a user would, so that decoding to text and the bridge are counted
            pass
        return stream.result().token_ids

    return generate


def transformers_engine(folder: Path, threads: int) -> Generate:
    torch.set_num_threads(threads)
    return generate_engine(transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32))


def generate_engine(model: Any) -> Generate:
    return lambda prompt, count: padded_generate(model, [prompt], count)[0]


def padded_generate(model: Any, prompts: list[list[int]], count: int) -> list[list[int]]:
    """One batch, padded on the left, in which every row runs to `count` new tokens."""
    model.generation_config.eos_token_id, width = None, max(map(len, prompts))
    inputs = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=model.device)
    output = model.generate(inputs, attention_mask=mask, max_new_tokens=count, do_sample=False, pad_token_id=0)
    return list(output[:, width:].tolist())


def llama_cpp_engine(folder: Path, threads: int, scratch: Path, *, flash_attention: bool) -> Generate:
    import llama_cpp

    from gguf_export import export

    path = scratch / "model.gguf"
    if not path.exists():
        export(folder, path)
    model = llama_cpp.Llama(
        str(path), n_ctx=1024, n_threads=threads, n_threads_batch=threads, flash_attn=flash_attention, verbose=False
    )

    def generate(prompt: list[int], count: int) -> list[int]:
        # Its leanest path: evaluate, then take the largest logit, with no sampler chain and no text.
        model.reset()
        tokens: list[int] = []
        while len(tokens) < count:
            model.eval(tokens[-1:] or prompt)
            logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(model.ctx, -1), (model.n_vocab(),))
            tokens.append(int(logits.argmax()))
        return tokens

    return generate
