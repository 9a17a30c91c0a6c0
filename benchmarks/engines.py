"""Each engine behind one call: a prompt's tokens in, a fixed number of greedy tokens out."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

import sideloop

Generate = Callable[[list[int], int], list[int]]


def sideloop_engine(handle: sideloop.Handle, **sampling: Any) -> Generate:
    sampling.setdefault("temperature", 0)  # as the peers run, whatever the model's default

    def generate(prompt: list[int], count: int) -> list[int]:
        stream = handle.stream(prompt, max_tokens=count, ignore_eos=True, **sampling)
        for _ in stream:  # read as a user would, so that decoding to text and the bridge are counted
            pass
        return stream.result().token_ids

    return generate


def generate_engine(model: Any) -> Generate:
    return lambda prompt, count: padded_generate(model, [prompt], count)[0]


def padded_generate(model: Any, prompts: list[list[int]], count: int) -> list[list[int]]:
    """One batch, padded on the left, in which every row runs to `count` new tokens."""
    model.generation_config.eos_token_id, width = None, max(map(len, prompts))
    inputs = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=model.device)
    output = model.generate(inputs, attention_mask=mask, max_new_tokens=count, do_sample=False, pad_token_id=0)
    return list(output[:, width:].tolist())
