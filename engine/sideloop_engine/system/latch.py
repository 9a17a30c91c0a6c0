"""Lock-free signalling between threads.

Finalizers and signal handlers can call in while the same thread is in the middle of a call, so nothing here
takes a lock. Each step is one operation on a built-in container, which is atomic.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Listeners(set[Callable[[], None]]):
    """Callbacks that are quick, never raise, and do no harm when called again."""

    def notify(self) -> None:
        for listener in self.copy():
            listener()


class Latch(Generic[T]):
    """A value that is set once: the first setter wins."""

    def __init__(self) -> None:
        self._slot: dict[None, T] = {}
        self.listeners = Listeners()

    @property
    def value(self) -> T | None:
        return self._slot.get(None)

    def is_set(self) -> bool:
        return bool(self._slot)

    def set(self, value: T) -> T:
        """Return the winning value. Losers notify too, in case an interrupt cut the winner short."""
        winner = self._slot.setdefault(None, value)
        self.listeners.notify()
        return winner
