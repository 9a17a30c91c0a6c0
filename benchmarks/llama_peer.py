"""llama.cpp on its leanest path: its C calls, then the largest logit, with no sampler chain and no text."""

from __future__ import annotations

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from llama_tools import start_llama_cpp
from workloads import Requests

_BATCH_TOKENS = 512
_LONGEST_CONTEXT = 4352

Row = tuple[int, int, int, bool]  # a sequence, a position, its token, and whether its logits are wanted


class LlamaCpp:
    def __init__(self, path: Path, threads: int, flash_attention: bool, batch_size: int) -> None:
        start_llama_cpp()
        self._model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        alone = _Context(self._model, threads, flash_attention, 1, _LONGEST_CONTEXT)
        together = _Context(self._model, threads, flash_attention, batch_size, 256)
        self._contexts, self.serve = (alone, together), together.serve
        self.generate, self.decoding_speed, self.logits = alone.generate, alone.decoding_speed, alone.logits

    def close(self) -> None:
        for context in self._contexts:
            context.close()
        llama_cpp.llama_model_free(self._model)


class _Context:
    def __init__(self, model: Any, threads: int, flash_attention: bool, sequences: int, length: int) -> None:
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max, settings.n_batch = sequences * length, sequences, _BATCH_TOKENS
        settings.n_threads = settings.n_threads_batch = threads
        settings.flash_attn_type = int(flash_attention)
        self._context = llama_cpp.llama_init_from_model(model, settings)
        self._memory = llama_cpp.llama_get_memory(self._context)
        self._batch = llama_cpp.llama_batch_init(_BATCH_TOKENS, 0, 1)
        self._vocab_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        self._held: list[int] = []

    def close(self) -> None:
        llama_cpp.llama_batch_free(self._batch)
        llama_cpp.llama_free(self._context)

    def _decode(self, rows: Sequence[Row]) -> list[NDArray[Any]]:
        """The wanted logits, which hold until the next call."""
        batch = self._batch
        for i, (sequence, position, token, wanted) in enumerate(rows):
            batch.token[i], batch.pos[i], batch.logits[i] = token, position, wanted
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, sequence
        batch.n_tokens = len(rows)
        if status := llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}.")
        pointers = [llama_cpp.llama_get_logits_ith(self._context, i) for i, row in enumerate(rows) if row[3]]
        return [np.ctypeslib.as_array(pointer, (self._vocab_size,)) for pointer in pointers]

    def _start(self, prompts: Sequence[list[int]]) -> list[int]:
        llama_cpp.llama_memory_clear(self._memory, False)
        self._held = []
        rows = [(s, i, token, i == len(p) - 1) for s, p in enumerate(prompts) for i, token in enumerate(p)]
        starts = range(0, len(rows), _BATCH_TOKENS)
        return [int(logits.argmax()) for i in starts for logits in self._decode(rows[i : i + _BATCH_TOKENS])]

    def _go_on(self, lengths: list[int], firsts: list[int], count: int) -> list[list[int]]:
        replies = [[token] for token in firsts]
        for step in range(count - 1):
            rows = [(s, lengths[s] + step, reply[-1], True) for s, reply in enumerate(replies)]
            for reply, logits in zip(replies, self._decode(rows), strict=True):
                reply.append(int(logits.argmax()))
        return replies

    def generate(self, prompt: list[int], count: int) -> list[int]:
        return self._go_on([len(prompt)], self._start([prompt]), count)[0]

    def serve(self, requests: Requests) -> list[int]:
        prompts = [prompt for prompt, _ in requests]
        replies = self._go_on(list(map(len, prompts)), self._start(prompts), max(count for _, count in requests))
        return list(map(len, replies))

    def decoding_speed(self, prompt: list[int], count: int) -> float:
        """Tokens a second after a prompt, which stays in the cache from call to call."""
        if self._held != prompt:
            self._start([prompt])
            self._held = prompt
        llama_cpp.llama_memory_seq_rm(self._memory, 0, len(prompt), -1)
        started = time.perf_counter()
        self._go_on([len(prompt)], prompt[:1], count)
        return (count - 1) / (time.perf_counter() - started)

    def logits(self, tokens: list[int]) -> NDArray[Any]:
        llama_cpp.llama_memory_clear(self._memory, False)
        self._held = []
        return np.stack(self._decode([(0, i, token, True) for i, token in enumerate(tokens)]))
