"""Replaying decode steps as CUDA graphs, one for each bucket of batch sizes."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...protocol.plan import Plan
from ..eager.probing import OperationSpy
from .forward import CacheLayout, Forward
from .packing import Inputs, Packing, most_words

_LARGEST_BUCKET = 512
# Operations that read a value back to the host, or whose result's size depends on one.
_SYNCING = {
    "_local_scalar_dense",
    "item",
    "is_nonzero",
    "equal",
    "nonzero",
    "nonzero_numpy",
    "masked_select",
    "bincount",
}
_SYNCING |= {"_unique2", "unique_dim", "unique_consecutive", "argwhere", "one_hot", "allclose"}


class Recorder:
    """Captures on the current stream, into one memory pool, without holding up other threads' CUDA work."""

    def __init__(self, device: torch.device) -> None:
        self._pool, self._generator = torch.cuda.graph_pool_handle(), torch.cuda.default_generators[device.index]

    def capture(self, work: Callable[[], object]) -> Callable[[], None]:
        # Not `torch.cuda.graph`, which synchronizes the whole device and empties the user's allocator cache.
        graph, users_state = torch.cuda.CUDAGraph(), self._generator.graphsafe_get_state()
        # A capture locks the random state that it finds, which would make dropout fail on other threads.
        self._generator.graphsafe_set_state(self._generator.clone_state())
        try:
            graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
        finally:
            self._generator.graphsafe_set_state(users_state)
        try:
            work()
        finally:
            graph.capture_end()
        return graph.replay


def waits_for_device(forward: Forward, layout: CacheLayout, cache: Sequence[Tensor]) -> bool:
    """Whether a decode step needs the host midway. To learn that from a failed capture could upset CUDA."""
    found = []

    def inspect(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        name = operation.overloadpacket.__name__
        indices = args[1] if name in ("index", "index_put", "index_put_") else ()
        by_mask = any(index is not None and index.dtype == torch.bool for index in indices)
        places = [arg.device if isinstance(arg, Tensor) else arg for arg in (*args, *kwargs.values())]
        devices = {place.type for place in places if isinstance(place, torch.device)}
        crosses = name in ("to", "_to_copy", "copy_") and len(devices) > 1
        uploads = name == "lift_fresh" and devices != {"cpu"}
        counts = name == "repeat_interleave" and isinstance(args[:2][-1], Tensor) and not kwargs.get("output_size")
        if name in _SYNCING or by_mask or crosses or uploads or counts or (name == "where" and len(args) == 1):
            found.append(name)

    inputs = Packing([], layout.block_size, padded_rows=2).upload(layout.device)
    forward(inputs, cache)  # first alone: a kernel's first launch does work of its own
    with OperationSpy(inspect):
        forward(inputs, cache)
    return bool(found)


def buckets_up_to(most_rows: int) -> list[int]:
    most_rows = min(most_rows, _LARGEST_BUCKET)
    return [size for size in (1, 2, 4, 8, 16, *range(32, most_rows, 32)) if size < most_rows] + [most_rows]


class Graphs:
    """The graphs read the weights, the cache and one buffer of inputs at fixed addresses."""

    def __init__(
        self,
        forward: Forward,
        layout: CacheLayout,
        cache: Sequence[Tensor],
        most_rows: int,
        context_length: int,
        adapted: bool = False,
    ) -> None:
        self._adapted = adapted
        self._layout, self._buckets = layout, buckets_up_to(most_rows)
        size = most_words(self._buckets[-1], -(-context_length // layout.block_size))
        self._buffer = torch.zeros(size, dtype=torch.int64, device=layout.device)
        self._logits = logits = torch.empty_like(forward(self._load([], self._buckets[-1]), cache).logits)
        self._replays: dict[int, Callable[[], None]] = {}
        recorder = Recorder(layout.device)
        for rows in reversed(self._buckets):  # the largest first, so that the others fit in its memory
            inputs = self._load([], rows)  # all padding, which leaves the cache alone

            def work(inputs: Inputs = inputs, rows: int = rows) -> None:
                logits[:rows].copy_(forward(inputs, cache).logits)

            work()  # compiling and tuning cannot happen in a capture
            self._replays[rows] = recorder.capture(work)

    def _load(self, plan: Plan, rows: int) -> Inputs:
        return Packing(plan, self._layout.block_size, rows, adapted=self._adapted).upload(
            self._layout.device, self._buffer
        )

    def covers(self, plan: Plan) -> bool:
        if any(c.image_span and (c.image_span.embeddings or c.image_span.rope_positions) for c in plan):
            return False
        return len(plan) <= self._buckets[-1] and all(len(c.token_ids) == 1 and not c.pooled_rows for c in plan)

    def replay(self, plan: Plan) -> Tensor:
        """Valid until the next replay."""
        rows = self._buckets[bisect.bisect_left(self._buckets, len(plan))]
        self._load(plan, rows)
        self._replays[rows]()
        return self._logits[: sum(bool(chunk.sample or chunk.scoring) for chunk in plan)]
