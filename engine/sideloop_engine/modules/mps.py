"""torch's MPS backend can abort the process when two threads use it at once."""

from __future__ import annotations

import contextlib
import threading
import time
from typing import Any

import torch

_lock = threading.RLock()


def one_thread_at_a_time(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return _lock if device.type == "mps" else contextlib.nullcontext()


def give_way(device: torch.device) -> None:
    """Within `one_thread_at_a_time`: let a thread that waits have a turn."""
    if device.type == "mps":
        _lock.release()
        try:
            time.sleep(0.001)
        finally:
            _lock.acquire()
