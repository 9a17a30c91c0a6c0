"""Hidden states and steering, beside hooks on the transformers model."""

from __future__ import annotations

import argparse
import contextlib
import random
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import sideloop
from hosting import Hosted
from timing import interleave, median_ratio, report

_THREADS, _TOKENS = 2, 96
_QUESTION = [{"role": "user", "content": "Tell me a long story about a lighthouse."}]
_WORDS = "the film was a long slow warm bright story about two old friends who never quite say what they mean".split()  # noqa: SIM905


class Hooked:
    def __init__(self, name: str, layer: int) -> None:
        import torch
        import transformers

        torch.set_num_threads(_THREADS)
        torch.set_grad_enabled(False)
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self._model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        self._block = self._model.model.layers[layer]

    def mean_states(self, texts: list[str], size: int) -> Any:
        """At its best: sorted by length, so that there is little padding, and with neither a head nor a cache."""
        found, seen = [], list[Any]()
        order = sorted(range(len(texts)), key=lambda index: len(self._tokenizer.encode(texts[index])))
        with self._block.register_forward_hook(lambda module, arguments, output: seen.append(output)):
            for start in range(0, len(texts), size):
                batch = [texts[i] for i in order[start : start + size]]
                inputs = self._tokenizer(batch, padding=True, return_tensors="pt")
                self._model.model(**inputs, use_cache=False)
                mask = inputs.attention_mask[..., None]
                found.append(((seen.pop() * mask).sum(1) / mask.sum(1)).numpy())
        return np.concatenate(found)[np.argsort(order)]

    def chat(self, vector: Any) -> None:
        import torch

        added = torch.tensor(vector)
        inputs: Any = self._tokenizer.apply_chat_template(_QUESTION, add_generation_prompt=True, return_tensors="pt")
        with self._block.register_forward_hook(lambda module, arguments, output: output + added):
            self._model.generate(**inputs, do_sample=False, max_new_tokens=_TOKENS, min_new_tokens=_TOKENS)

    def close(self) -> None:
        del self._model


def _rate(count: int, work: Callable[..., object], *arguments: Any, **keywords: Any) -> float:
    started = time.perf_counter()
    work(*arguments, **keywords)
    return count / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--texts", type=int, default=500)
    parser.add_argument("--sizes", type=int, nargs="+", default=[16, 64])
    parser.add_argument("--rounds", type=int, default=3)
    arguments, rng = parser.parse_args(), random.Random(0)
    texts = [" ".join(rng.choices(_WORDS, k=rng.randint(5, 20))) for _ in range(arguments.texts)]
    with (
        sideloop.load(arguments.model, num_threads=_THREADS, speculative=False, enable_prefix_caching=False) as handle,
        contextlib.closing(Hosted("inside", "Hooked", arguments.model, -1)) as peer,
    ):
        ours = partial(handle.hidden_states, layers=[-1], pooling="mean", raw=True)
        theirs = peer.mean_states(texts[:8], 8)
        np.testing.assert_allclose(ours(texts[:8])[-1], theirs, atol=1e-3 * abs(theirs).max())
        pooled = {"sideloop": partial(_rate, len(texts), ours, texts)}
        for size in arguments.sizes:
            pooled[f"transformers, batches of {size}"] = partial(_rate, len(texts), peer.mean_states, texts, size)
        report(f"{arguments.model}, mean states (texts/s)", interleave(pooled, arguments.rounds, warm_up=False))

        vector = np.random.default_rng(0).normal(size=handle.hidden_size).astype(np.float32)
        chat = partial(_rate, _TOKENS, handle.generate, _QUESTION, max_tokens=_TOKENS, ignore_eos=True, temperature=0)
        steered = partial(chat, steer=sideloop.Steering(vector, -1))
        hooked = {"sideloop": steered, "generate with a hook": partial(_rate, _TOKENS, peer.chat, vector)}
        report("steered chat (tokens/s)", interleave(hooked, arguments.rounds))
        speeds = interleave({"sideloop": steered, "not steered": chat}, 3 * arguments.rounds)
        print(f"\nSteered, it has {median_ratio(speeds['sideloop'], speeds['not steered']):.3f} of its plain speed.")


if __name__ == "__main__":
    main()
