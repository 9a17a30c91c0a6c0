"""Passing activations from stage to stage, in a process group that torch's default one knows nothing of."""

from __future__ import annotations

import datetime
import itertools
import queue
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import torch
import torch.distributed
from torch import Tensor

from ..protocol.stage import Stage
from . import wire

distributed: Any = torch.distributed
_T = TypeVar("_T")
_CONNECT_TIMEOUT = datetime.timedelta(seconds=30)
_NO_TIMEOUT = datetime.timedelta(days=20)  # the driver judges whether a stage is stuck


def host_store(host: str) -> Any:
    """On a socket of our own, since left to itself the store listens on every interface."""
    listener = wire.listen(host, 0)
    port = listener.getsockname()[1]
    return distributed.TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach(), timeout=_CONNECT_TIMEOUT
    )


def join_store(host: str, port: int) -> Any:
    return distributed.TCPStore(host, port, is_master=False, timeout=_CONNECT_TIMEOUT)


class Group:
    """gloo's thread polls for as long as its group lives, so an idle pipeline leaves the group and later joins anew."""

    def __init__(self, store: Any, stage: Stage, backend: str, host: str, device: torch.device) -> None:
        self._store, self._stage, self._backend, self._host = store, stage, backend, host
        self._device = device if backend == "nccl" else torch.device("cpu")
        self._sends: deque[tuple[Any, Tensor]] = deque()
        self._group: Any = None
        self._generations = itertools.count()
        # Not an executor, which takes no more work once Python's main thread has ended.
        self._actions: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        threading.Thread(target=self._run_ahead, daemon=True).start()

    def ahead(self, action: Callable[[], _T]) -> Callable[[], _T]:
        """Start an action, after the earlier ones, while the stage still computes. The call returned waits for it.

        NCCL is not safe from two threads, so there the action is left for that call.
        """
        if self._backend != "gloo":
            return action
        future: Future[_T] = Future()
        self._actions.put((action, future))
        return future.result

    def _run_ahead(self) -> None:
        while True:
            action, future = self._actions.get()
            try:
                future.set_result(action())
            except Exception as error:
                future.set_exception(error)

    def join(self) -> None:
        """Every stage must call this and `leave` at the same point among the plans."""
        if self._group is not None:
            return
        generation = next(self._generations)
        store = distributed.PrefixStore(str(generation), self._store)
        if generation:  # from now on the driver keeps time, and it knows when the delay is its own
            self._store.set_timeout(_NO_TIMEOUT)
        if self._backend == "nccl":
            options = distributed.ProcessGroupNCCL.Options()
            options._timeout = _NO_TIMEOUT
            self._group = distributed.ProcessGroupNCCL(store, self._stage.number, self._stage.of, options)
        else:
            options = distributed.ProcessGroupGloo._Options()
            options._devices = [distributed.ProcessGroupGloo.create_device(hostname=self._host)]
            options._timeout, options._threads = _NO_TIMEOUT if generation else _CONNECT_TIMEOUT, 1
            self._group = distributed.ProcessGroupGloo(store, self._stage.number, self._stage.of, options)

    def leave(self) -> None:
        if self._backend == "gloo":  # an NCCL group takes seconds to make
            while self._sends:
                self._wait(self._sends.popleft()[0])
            self._group = None

    def receive(self, shape: list[int], dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=self._device)
        self._wait(self._group.recv([tensor], self._stage.number - 1, 0))
        if tensor.is_cuda:  # the runner reads it on a stream of its own
            torch.cuda.current_stream(self._device).synchronize()
        return tensor

    def send(self, tensor: Tensor) -> None:
        """Returns at once, so that this stage can go on to its next plan."""
        while len(self._sends) > self._stage.of:  # the driver has had those plans' results
            self._wait(self._sends.popleft()[0])
        tensor = tensor.to(self._device).contiguous()
        self._sends.append((self._group.send([tensor], self._stage.number + 1, 0), tensor))

    def _wait(self, work: Any) -> None:
        work.wait(*(() if self._device.type == "cuda" else (_NO_TIMEOUT,)))
