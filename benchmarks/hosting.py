"""An object in a process of its own.

Peers must not share a process: once OpenMP's threads outnumber the cores it stops spinning, which slows llama.cpp by
a quarter even though the other threads are asleep.
"""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

_hosted: list[Any] = []


def _create(module: str, name: str, *arguments: Any) -> None:
    _hosted.append(getattr(__import__(module), name)(*arguments))


def _call(method: str, *arguments: Any) -> Any:
    return getattr(_hosted[0], method)(*arguments)


class Hosted:
    """Its methods are those of `module.name(*arguments)`."""

    def __init__(self, module: str, name: str, *arguments: Any) -> None:
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._process.submit(_create, module, name, *arguments).result()

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._ask, method)

    def _ask(self, method: str, *arguments: Any) -> Any:
        return self._process.submit(_call, method, *arguments).result()

    def close(self) -> None:
        try:
            self._ask("close")
        finally:
            self._process.shutdown()
