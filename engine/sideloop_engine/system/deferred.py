"""A value that takes seconds to make, mostly by importing torch or transformers, and that many programs never need."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")
RunApart = Callable[[Callable[[], Any]], Any]  # runs work where an interrupt cannot leave a library half imported


def run_here(work: Callable[[], T]) -> T:
    return work()


class Deferred(Generic[T]):
    """Any thread may use it. After an error, the next `get` tries again."""

    def __init__(self, make: Callable[[], T], run_apart: RunApart = run_here) -> None:
        self.value: T | None = None
        self._make: Callable[[], T] | None = make
        self._run_apart = run_apart
        self._locks: dict[int, threading.Lock] = {}  # by process id

    @classmethod
    def ready(cls, value: T) -> Deferred[T]:
        (deferred := cls(lambda: value)).get()
        return deferred

    def get(self) -> T:
        if self.value is None:
            self._run_apart(self._make_once)
        assert self.value is not None
        return self.value

    def _make_once(self) -> None:
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if self._make is not None:
                self.value = self._make()
                self._make = None
