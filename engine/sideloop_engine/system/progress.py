"""Telling the user about slow or costly work."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple


class Step(NamedTuple):
    text: str
    fraction: float | None = None


Watcher = Callable[[Step | None], None]  # None when a step is over
_watcher: ContextVar[Watcher] = ContextVar("progress_watcher", default=lambda _: None)
_printed: ContextVar[set[str]] = ContextVar("printed_notices")


@contextlib.contextmanager
def watched(watcher: Watcher) -> Iterator[None]:
    """Besides the terminal, `watcher` is told of the work that starts within, on any thread."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


@contextlib.contextmanager
def without_repeats() -> Iterator[None]:
    """Within it, each notice is printed once. A watcher shows only the latest step, so it still hears of them all."""
    token = _printed.set(set())
    try:
        yield
    finally:
        _printed.reset(token)


def notify(message: str) -> None:
    _watcher.get()(Step(message[0].upper() + message[1:]))
    if message not in (printed := _printed.get(set())):
        printed.add(message)
        print(f"sideloop: {message}", file=sys.stderr, flush=True)


def size_text(num_bytes: float) -> str:
    return f"{num_bytes / 1e9:,.1f} GB" if num_bytes >= 1e9 else f"{num_bytes / 1e6:.3g} MB"


def cancellable_bar(check_cancelled: Callable[[], None], *, quiet: bool = False) -> type[Any]:
    """A tqdm class. Hugging Face's switch for progress bars turns it off too."""
    from huggingface_hub.utils import are_progress_bars_disabled  # type: ignore[attr-defined]
    from tqdm.auto import tqdm

    watcher = _watcher.get()  # here, since a download's own threads have another context
    furthest = 0.0  # a Xet download has one bar for the bytes that arrive, and one for those that are written

    class CancellableBar(tqdm):  # type: ignore[type-arg]
        monitor_interval = 0  # tqdm's monitor thread would outlive the work

        def __init__(self, *args: Any, **options: Any) -> None:
            options["disable"] = quiet or are_progress_bars_disabled()
            options["desc"] = (options.get("desc") or "").rpartition("/")[2]  # without the Hub's commit
            self._title, self._counts_bytes = options["desc"].partition(": ")[0], options.get("unit") == "B"
            self._total, self._done = options.get("total"), options.get("initial", 0)
            super().__init__(*args, **options)

        def update(self, n: float | None = 1) -> bool | None:
            nonlocal furthest
            check_cancelled()
            self._done += n or 0  # a bar that is turned off does not count
            if self._total and not quiet and self._done > furthest:
                furthest, sizes = self._done, f"{size_text(self._done)} of {size_text(self._total)}"
                text = f"Downloading {self._title}: {sizes}" if self._counts_bytes else self._title
                watcher(Step(text, self._done / self._total) if self._done < self._total else None)
            return super().update(n)

    return CancellableBar
