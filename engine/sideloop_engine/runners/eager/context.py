"""What holds on a thread while it runs a model for us."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from sideloop_kernels.c_queue import SimpleQueue

from ...modules.internals import hooks_before_forward
from ...modules.mps import one_thread_at_a_time
from ..base import Spawn


class _Current(threading.local):
    callbacks: tuple[Callable[[], None], ...] = ()


_current = _Current()

# Held for each CUDA graph capture. One swaps the device's random state, and two at once could lose the user's.
CAPTURE_LOCK = threading.RLock()


def between_layers(*_: object) -> None:
    """Each layer's pre-forward hook: the chance to give up a step, or to notice starvation."""
    for callback in _current.callbacks:
        callback()


@contextlib.contextmanager
def also_between_layers(callback: Callable[[], None] | None) -> Iterator[None]:
    outer = _current.callbacks
    _current.callbacks = (*outer, callback) if callback else outer
    try:
        yield
    finally:
        _current.callbacks = outer


def hook_layers(module: nn.Module) -> None:
    if not isinstance(module, nn.ModuleList):
        for child in module.children():
            hook_layers(child)
        return
    for layer in module.children():
        if between_layers not in hooks_before_forward(layer).values():
            layer.register_forward_pre_hook(between_layers)


class DeviceContext:
    """A device, with a CUDA stream of our own so that the user's work on it is not held up."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._process_id = device, os.getpid()
        # torch deals streams out of a small pool for each priority, and users seldom draw on this one.
        self.stream: Any = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None

    @property
    def is_forked(self) -> bool:
        return os.getpid() != self._process_id

    def check_usable(self) -> None:
        if self.device.type != "cpu" and self.is_forked:
            raise RuntimeError(f"{self.device} does not work in a forked process. Load after the fork, or use spawn")

    @contextlib.contextmanager
    def running(self, on_layer: Callable[[], None] | None = None) -> Iterator[None]:
        with torch.inference_mode(), also_between_layers(on_layer), contextlib.ExitStack() as stack:
            stack.enter_context(one_thread_at_a_time(self.device))
            if self.stream is not None:
                stack.enter_context(torch.cuda.device(self.device))
                stack.enter_context(torch.cuda.stream(self.stream))
            yield

    def synchronize(self) -> None:
        """Wait for our own work alone."""
        if self.stream is not None:
            self.stream.synchronize()

    def return_free_memory(self) -> None:
        give_back_idle_memory(self.device)


def give_back_idle_memory(device: torch.device) -> None:
    if device.type != "cpu":
        # During a capture torch would keep its cache, and free dead graphs' pools, which waits for the whole device.
        with CAPTURE_LOCK:
            torch.get_device_module(device).empty_cache()


def set_own_thread_count(count: int, spawn: Spawn) -> None:
    """Size this thread's torch pool. The call also sets the default for later threads, which a spare one puts back."""
    if count == torch.get_num_threads():
        return
    answers: SimpleQueue[int] = SimpleQueue()
    orders: SimpleQueue[None] = SimpleQueue()

    def restore() -> None:
        default = torch.get_num_threads()
        answers.put(default)
        orders.get()
        torch.set_num_threads(default)
        answers.put(default)

    spawn("threads", restore)
    answers.get()
    try:
        torch.set_num_threads(count)
    finally:
        orders.put(None)
    answers.get()
