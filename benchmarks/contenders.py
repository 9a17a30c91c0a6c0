"""Every engine of the comparison, loaded on the same weights and threads."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import sideloop
from engines import Generate, sideloop_engine
from hosting import Hosted
from llama_tools import write_models
from workloads import Serve, through_handle

OURS, OURS_INT8, REFERENCE = "sideloop", "sideloop int8", "transformers float32"
BATCH_SIZE = 16


@dataclass
class Contenders:
    handles: dict[str, sideloop.Handle] = field(default_factory=dict)
    peers: dict[str, Hosted] = field(default_factory=dict)
    single: dict[str, Generate] = field(default_factory=dict)
    batched: dict[str, Serve] = field(default_factory=dict)


def is_8_bit(name: str) -> bool:
    return "int8" in name or "Q8_0" in name


def _peers(folder: Path, threads: int, scratch: Path) -> Iterator[tuple[str, tuple[Any, ...]]]:
    for precision, path in write_models(folder, scratch, "Q8_0").items():
        for flash in (False, True):
            name = f"llama.cpp {precision}" + ", flash attention" * flash
            yield name, ("llama_peer", "LlamaCpp", path, threads, flash)
    for precision in ("float32", "int8"):
        yield f"CTranslate2 {precision}", ("peers", "CTranslate2", folder, threads, scratch, precision)
    yield REFERENCE, ("peers", "Transformers", folder, threads, BATCH_SIZE, False)
    yield "transformers continuous batching", ("peers", "Transformers", folder, threads, BATCH_SIZE, True)


@contextlib.contextmanager
def load_all(folder: Path, threads: int, scratch: Path) -> Iterator[Contenders]:
    all_ = Contenders()
    with contextlib.ExitStack() as stack:
        for name, quantization in ((OURS, None), (OURS_INT8, "int8")):
            handle = sideloop.load(folder, num_threads=threads, quantization=quantization, speculative=False)
            all_.handles[name] = stack.enter_context(handle)
            all_.single[name], all_.batched[name] = sideloop_engine(handle), through_handle(handle)
        for name, recipe in _peers(folder, threads, scratch):
            all_.peers[name] = peer = stack.enter_context(contextlib.closing(Hosted(*recipe)))
            all_.batched[name] = peer.serve
            if "batching" not in name:
                all_.single[name] = peer.generate
        yield all_
