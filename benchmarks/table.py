"""Labelling rows that share long instructions, beside the two loops that people write for it."""

from __future__ import annotations

import argparse
import contextlib
import random
import tempfile
import time
from pathlib import Path
from typing import Any

import sideloop
from beside_llama import download
from hosting import Hosted
from llama_tools import write_models
from timing import interleave, report

_THREADS, _REPLY_TOKENS, _SHARED_TOKENS = 2, 8, 300
_RULE = "Rule {}: if a ticket is about {}, say which team should take it, and how urgent it is. "
_TOPICS = ["billing", "a crash", "a refund", "a slow page", "a lost password", "an invoice", "a late parcel"]


def _tickets(count: int, rng: random.Random) -> list[str]:
    return [
        f"Order {rng.randrange(10**5)}: I wrote {rng.randrange(2, 9)} days ago about {rng.choice(_TOPICS)}, "
        f"and now there is also {rng.choice(_TOPICS)}. Please help."
        for _ in range(count)
    ]


class PaddedBatches:
    """It computes every row whole, so its time is in step with the rows, and a part of them shows its pace."""

    def __init__(self, folder: Path) -> None:
        import torch
        import transformers

        torch.set_num_threads(_THREADS)
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
        self._model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    def label(self, prompts: list[str], size: int = 16) -> None:
        for start in range(0, len(prompts), size):
            inputs = self._tokenizer(prompts[start : start + size], padding=True, return_tensors="pt")
            self._model.generate(**inputs, do_sample=False, max_new_tokens=_REPLY_TOKENS, min_new_tokens=_REPLY_TOKENS)

    def close(self) -> None:
        del self._model


class LlamaLoop:
    """llama-cpp-python keeps what a prompt shares with the one before."""

    def __init__(self, path: Path) -> None:
        import llama_cpp

        threads = {"n_threads": _THREADS, "n_threads_batch": _THREADS}
        self._model = llama_cpp.Llama(str(path), n_ctx=1024, verbose=False, **threads)

    def label(self, prompts: list[str]) -> None:
        for prompt in prompts:
            self._model(prompt, max_tokens=_REPLY_TOKENS, temperature=0, logit_bias={self._model.token_eos(): -1e9})

    def close(self) -> None:
        self._model.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=500)
    parser.add_argument("--transformers-rows", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    arguments, rng = parser.parse_args(), random.Random(0)
    folder = download(arguments.model)
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        handle = stack.enter_context(sideloop.load(folder, num_threads=_THREADS, speculative=False))
        padded = stack.enter_context(contextlib.closing(Hosted("table", "PaddedBatches", folder)))
        loop = stack.enter_context(
            contextlib.closing(Hosted("table", "LlamaLoop", write_models(folder, scratch)["F16"]))
        )
        tokenizer = handle.tokenizer

        def instructions() -> str:
            """New each time, so that no engine has them from an earlier round."""
            rules = "".join(_RULE.format(rng.randrange(1000), rng.choice(_TOPICS)) for _ in range(30))
            return f"{tokenizer.decode(tokenizer.encode(rules)[:_SHARED_TOKENS])}\n\n"

        def ours() -> float:
            rows, template = [{"body": text} for text in _tickets(arguments.rows, rng)], instructions() + "{body}"
            started, settings = time.perf_counter(), {"max_tokens": _REPLY_TOKENS, "ignore_eos": True, "temperature": 0}
            frame = handle.batch(rows, template=template, progress=False, **settings).to_frame()  # type: ignore[arg-type]
            if any(row["error"] for row in frame):
                raise RuntimeError("A row failed.")
            return 60 * len(rows) / (time.perf_counter() - started)

        def theirs(peer: Hosted, count: int) -> float:
            shared = instructions()
            chats = [[{"role": "user", "content": shared + text}] for text in _tickets(count, rng)]
            prompts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
            started = time.perf_counter()
            peer.label(prompts)
            return 60 * count / (time.perf_counter() - started)

        measures = {
            "sideloop": ours,
            "transformers, padded batches of 16": lambda: theirs(padded, arguments.transformers_rows),
            "a loop over llama-cpp-python, F16": lambda: theirs(loop, arguments.rows),
        }
        report(f"{arguments.model} (rows a minute)", interleave(measures, arguments.rounds, warm_up=False))


if __name__ == "__main__":
    main()
