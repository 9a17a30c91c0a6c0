"""Telling the user about slow or costly work."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any


def notify(message: str) -> None:
    print(f"sideloop: {message}", file=sys.stderr, flush=True)


def size_text(num_bytes: float) -> str:
    return f"{num_bytes / 1e9:,.1f} GB" if num_bytes >= 1e9 else f"{num_bytes / 1e6:.3g} MB"


def cancellable_bar(check_cancelled: Callable[[], None], *, quiet: bool = False) -> type[Any]:
    """A tqdm class. Hugging Face's switch for progress bars turns it off too."""
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled
    from tqdm.auto import tqdm

    class CancellableBar(tqdm):  # type: ignore[type-arg]
        monitor_interval = 0  # tqdm's monitor thread would outlive the work

        def __init__(self, *args: Any, **options: Any) -> None:
            options["disable"] = quiet or are_progress_bars_disabled()
            options["desc"] = (options.get("desc") or "").rpartition("/")[2]  # without the Hub's commit
            super().__init__(*args, **options)

        def update(self, n: float | None = 1) -> bool | None:
            check_cancelled()
            return super().update(n)

    return CancellableBar
