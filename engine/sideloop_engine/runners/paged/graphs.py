"""Replaying decode steps as CUDA graphs, one for each bucket of batch sizes."""

from __future__ import annotations

import bisect
import contextlib
import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ...protocol.plan import Plan
from ..eager.context import CAPTURE_LOCK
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
    "grouped_mm_fallback",
}
_SYNCING |= {"_unique2", "unique_dim", "unique_consecutive", "argwhere", "one_hot", "allclose"}
_SYNCING |= {"int8_mixed_scaled_mm"}  # bitsandbytes calls it once it has looked for outliers, within an op of its own


class Recorder:
    """Captures on the current stream, into one memory pool, without holding up other threads' CUDA work."""

    def __init__(self, device: torch.device) -> None:
        self._generator, self._scrap = torch.cuda.default_generators[device.index], torch.zeros(1, device=device)
        self._graphs: list[torch.cuda.CUDAGraph] = []  # which keep the pool alive

    def capture(self, work: Callable[[], object]) -> Callable[[], None]:
        """`work` must have run once on this thread. After running out of memory, the recorder can still be used."""
        pool = self._graphs[0].pool() if self._graphs else None
        with CAPTURE_LOCK, _collector_paused():
            try:
                self._drop_workspace()
                graph = self._record(work, pool)
            except torch.OutOfMemoryError:
                graph = None
            if graph is None:  # torch gives up its idle cache to make room, but never within a capture
                torch.cuda.empty_cache()
                self._drop_workspace()
                graph = self._record(work, pool)
        self._graphs.append(graph)
        return graph.replay

    def _drop_workspace(self) -> None:
        """Make cuBLAS take a new workspace in the next capture, and so from our pool.

        torch keeps one for each stream, and frees it at anyone's request while graphs still hold its address.
        Freed into our pool, it can go to nobody else.
        """
        if torch.__version__ < "2.12":
            torch._C._cuda_clearCublasWorkspaces()
        else:  # a reset drops this stream's alone, and the user's own graphs may depend on the others
            self._record(self._scrap.zero_, None).reset()

    def _record(self, work: Callable[[], object], pool: Any) -> torch.cuda.CUDAGraph:
        # Not `torch.cuda.graph`, which synchronizes the whole device and empties the user's allocator cache.
        graph, users_state = torch.cuda.CUDAGraph(), self._generator.graphsafe_get_state()
        # A capture locks the random state that it finds, which would make dropout fail on other threads.
        self._generator.graphsafe_set_state(self._generator.clone_state())
        try:
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        finally:
            self._generator.graphsafe_set_state(users_state)
        try:
            work()
        except BaseException:
            with contextlib.suppress(RuntimeError):  # the first error says more
                graph.capture_end()
            graph.reset()  # now, since the traceback could keep it and its memory for any time
            raise
        graph.capture_end()
        return graph


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """A collection could destroy anyone's graph or Triton kernel on this thread, which CUDA forbids in a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def waits_for_device(forward: Forward, layout: CacheLayout, cache: Sequence[Tensor], rows: int = 2) -> bool:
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
        loops = name == "_grouped_mm" and not _has_grouped_kernel(args[0])
        if name in _SYNCING or by_mask or crosses or uploads or counts or loops or (name == "where" and len(args) == 1):
            found.append(name)

    inputs = Packing([], layout.block_size, padded_rows=rows).upload(layout.device)
    forward(inputs, cache)  # first alone: a kernel's first launch does work of its own
    with OperationSpy(inspect):
        forward(inputs, cache)
    return bool(found)


def _has_grouped_kernel(x: Tensor) -> bool:
    """Without one, torch reads each expert's share of the rows back to the host, and loops."""
    return x.is_cuda and x.dtype == torch.bfloat16 and torch.cuda.get_device_capability(x.device)[0] in (9, 10)


def buckets_up_to(most_rows: int) -> list[int]:
    most_rows = min(most_rows, _LARGEST_BUCKET)
    return [size for size in (1, 2, 4, 8, 16, *range(32, most_rows, 32)) if size < most_rows] + [most_rows]


class Graphs:
    """The graphs read the weights, the cache and one buffer of inputs at fixed addresses.

    A bucket is left out if it does not fit in memory, or if its step waits for the device. Experts do so in larger
    steps, and to avoid it under capture transformers would copy their weights for each token.
    """

    def __init__(
        self,
        forward: Forward,
        layout: CacheLayout,
        cache: Sequence[Tensor],
        most_rows: int,
        context_length: int,
        adapted: bool = False,
    ) -> None:
        self._layout, self._adapted, wanted = layout, adapted, buckets_up_to(most_rows)
        size = most_words(wanted[-1], -(-context_length // layout.block_size))
        self._buffer = torch.zeros(size, dtype=torch.int64, device=layout.device)
        self._replays: dict[int, Callable[[], None]] = {}
        recorder, unfit = Recorder(layout.device), []
        for rows in reversed(wanted):  # the largest first, so that the others fit in its memory
            try:
                if self._replays or not waits_for_device(forward, layout, cache, rows):
                    self._capture(recorder, forward, cache, rows)
            except RuntimeError as error:
                if "out of memory" not in str(error) or (rows == 1 and not self._replays):
                    raise
                unfit.append(rows)
        self._buckets = sorted(self._replays)
        if unfit:
            warnings.warn(
                f"The GPU has no room for a CUDA graph of {unfit[-1]} requests, so steps of that many are slower. "
                "Free some of its memory, or lower kv_cache_memory_bytes, gpu_memory_utilization or max_num_seqs.",
                RuntimeWarning,
                stacklevel=1,
            )

    def _capture(self, recorder: Recorder, forward: Forward, cache: Sequence[Tensor], rows: int) -> None:
        inputs = self._load([], rows)  # all padding, which leaves the cache alone
        warm_up = forward(inputs, cache).logits  # compiling and tuning cannot happen in a capture
        if not self._replays:
            self._logits = torch.empty_like(warm_up)
        logits = self._logits[:rows].copy_(warm_up)
        del warm_up
        self._replays[rows] = recorder.capture(lambda: logits.copy_(forward(inputs, cache).logits))

    def _load(self, plan: Plan, rows: int) -> Inputs:
        return Packing(plan, self._layout.block_size, rows, adapted=self._adapted).upload(
            self._layout.device, self._buffer
        )

    def covers(self, plan: Plan) -> bool:
        if any(c.image_span and (c.image_span.embeddings or c.image_span.rope_positions) for c in plan):
            return False
        fits = len(plan) <= max(self._buckets, default=0)
        return fits and all(len(c.token_ids) == 1 and not c.pooled_rows for c in plan)

    def replay(self, plan: Plan) -> Tensor:
        """Valid until the next replay."""
        rows = self._buckets[bisect.bisect_left(self._buckets, len(plan))]
        self._load(plan, rows)
        self._replays[rows]()
        return self._logits[: sum(bool(chunk.sample or chunk.scoring) for chunk in plan)]
