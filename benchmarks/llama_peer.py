"""llama.cpp on its leanest path: its C calls, then the largest logit, with no sampler chain and no text."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from llama_tools import start_llama_cpp

if TYPE_CHECKING:
    from workloads import Requests

_BATCH_TOKENS = 512
_PADDING = 256  # llama.cpp rounds a context up to a multiple of this

Row = tuple[int, int, int, bool]  # a sequence, a position, its token, and whether its logits are wanted


class LlamaCpp:
    def __init__(self, path: Path, threads: int, flash_attention: bool) -> None:
        start_llama_cpp()
        self._model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        if not self._model:
            raise RuntimeError(f"llama.cpp could not load {path}.")
        self._settings = threads, flash_attention
        self._contexts: dict[tuple[int, int], _Context] = {}

    def _context(self, sequences: int, length: int) -> _Context:
        """Made at first use, which is a warm-up's, since a context takes all its memory at once."""
        if (size := (sequences, length)) not in self._contexts:
            self._contexts[size] = _Context(self._model, *self._settings, *size)
        return self._contexts[size]

    def generate(self, prompt: list[int], count: int) -> list[int]:
        return self._context(1, 2 * _BATCH_TOKENS).generate(prompt, count)

    def logits(self, tokens: list[int]) -> NDArray[Any]:
        return self._context(1, 2 * _BATCH_TOKENS).logits(tokens)

    def serve(self, requests: Requests) -> list[int]:
        return self._context(len(requests), _PADDING).serve(requests)

    def decoding_speed(self, prompt: list[int], count: int, copies: int = 1) -> float:
        return self._context(1, len(prompt) * copies + _PADDING).decoding_speed(prompt, count, copies)

    def close(self) -> None:
        for context in self._contexts.values():
            context.close()
        llama_cpp.llama_model_free(self._model)


class _Context:
    def __init__(self, model: Any, threads: int, flash_attention: bool, sequences: int, length: int) -> None:
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max, settings.n_batch = sequences * length, sequences, _BATCH_TOKENS
        if sequences == 1:  # `_repeat` needs a spare sequence among the same cells
            settings.n_seq_max, settings.kv_unified = 2, True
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

    def _repeat(self, length: int, copies: int) -> None:
        """Fill the cache with moved copies of its first tokens. Each has its own cells, and costs as much to read."""
        size = llama_cpp.llama_state_seq_get_size(self._context, 0)
        llama_cpp.llama_state_seq_get_data(self._context, state := (ctypes.c_uint8 * size)(), size, 0)
        for copy in range(1, copies):
            if not llama_cpp.llama_state_seq_set_data(self._context, state, size, 1):
                raise RuntimeError("llama.cpp could not copy its cache.")
            llama_cpp.llama_memory_seq_add(self._memory, 1, -1, -1, copy * length)
            llama_cpp.llama_memory_seq_cp(self._memory, 1, 0, -1, -1)
            llama_cpp.llama_memory_seq_rm(self._memory, 1, -1, -1)

    def decoding_speed(self, prompt: list[int], count: int, copies: int) -> float:
        """Tokens a second after copies of a prompt, which stay in the cache from call to call."""
        if self._held != (whole := prompt * copies):
            self._start([prompt])
            self._repeat(len(prompt), copies)
            self._go_on([len(whole)], prompt[:1], 2)  # the first step turns the moved keys
            self._held = whole
        llama_cpp.llama_memory_seq_rm(self._memory, 0, len(whole), -1)
        started = time.perf_counter()
        self._go_on([len(whole)], prompt[:1], count)
        return (count - 1) / (time.perf_counter() - started)

    def logits(self, tokens: list[int]) -> NDArray[Any]:
        llama_cpp.llama_memory_clear(self._memory, False)
        self._held = []
        return np.stack(self._decode([(0, i, token, True) for i, token in enumerate(tokens)]))
