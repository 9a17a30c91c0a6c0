"""Finding how much of a GPU's memory is free, and how much a model takes besides its weights and cache."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import LoadError
from ..protocol.options import LoadOptions
from ..protocol.plan import Chunk, Sample, Sampling
from ..runners.eager.context import give_back_idle_memory
from ..runners.eager.probing import CAN_SPY, OperationSpy
from ..runners.eager.sampling import sample_on_device
from ..runners.paged.forward import CacheLayout, Forward
from ..runners.paged.packing import Packing
from .sizing import Memory, Sizes, schedule_for

_MARGIN = 1.25  # for the allocator's rounding and holes, and for what an operation allocates within itself
_LATER_BYTES = 2**28  # cuBLAS's workspaces, the graphs themselves, and kernels that load at their first use
# CUDA's context and libraries. No call tells them from other processes' memory, which is no part of our share.
_MOST_CONTEXT_BYTES = 2**30
_DEAREST_SAMPLE = Sample(Sampling(temperature=1.0, top_p=0.9, logit_bias={0: 1.0}, logprobs=1))


def measure_memory(
    device: torch.device, options: LoadOptions, layout: CacheLayout, forward: Forward, context_length: int
) -> Memory:
    """For `choose_sizes`, once the weights are in place and `options` has its defaults. Call it as a step is called."""
    limits = schedule_for(options, Sizes(options.max_num_seqs * -(-context_length // layout.block_size), 0, ""))

    def step(lengths: Sequence[int], num_logits: int) -> Tensor:
        table = [0] * -(-context_length // layout.block_size)  # the results do not matter, so one block serves
        inputs = Packing([Chunk([0] * n, 0, table, None) for n in lengths], layout.block_size).upload(device)
        wanted = torch.arange(min(num_logits, sum(lengths)), device=device)
        return forward(inputs._replace(wanted=wanted), layout.allocate(1)).logits

    def largest_step() -> Tensor:
        count = limits.max_num_batched_tokens
        lengths = [min(context_length, count - start) for start in range(0, count, context_length)]
        return step(lengths, limits.max_logit_rows)

    def graphs() -> Tensor:
        rows = min(limits.max_num_seqs, limits.max_num_batched_tokens)
        return step([1] * rows, rows).clone()

    return measure_steps(device, options, largest_step, graphs)


def measure_steps(
    device: torch.device,
    options: LoadOptions,
    largest_step: Callable[[], Tensor],
    graphs: Callable[[], object] = lambda: None,
) -> Memory:
    """The same for any runner. `largest_step` gives its logits, and `graphs` takes what captured steps would keep."""
    if not _is_gpu(device):
        return Memory.of_host()
    step_bytes = 0
    if options.gpu_memory_utilization is not None:  # the default cache leaves most of the memory free anyway
        if not CAN_SPY:
            raise LoadError(
                "gpu_memory_utilization needs a step's memory, which cannot be measured under torch "
                f"{torch.__version__}. Pass kv_cache_memory_bytes instead."
            )
        try:
            peaks = peak_bytes(device, lambda: _sample(largest_step())), peak_bytes(device, graphs)
        except torch.OutOfMemoryError:
            raise LoadError(
                f"A step of max_num_batched_tokens={options.max_num_batched_tokens:,} and "
                f"max_num_seqs={options.max_num_seqs:,} does not fit in the GPU's memory. Lower them."
            ) from None
        step_bytes = int(_MARGIN * sum(peaks)) + _LATER_BYTES
        give_back_idle_memory(device)  # the engine's stream could not reuse what this one has left
    return dataclasses.replace(memory_now(device), step_bytes=step_bytes)


def memory_now(device: torch.device) -> Memory:
    if not _is_gpu(device):
        return Memory.of_host()
    (unused, total), stats = torch.cuda.mem_get_info(device), torch.cuda.memory_stats(device)
    reserved, active, stuck = (
        stats.get(f"{name}_bytes.all.current", 0) for name in ("reserved", "active", "inactive_split")
    )
    free = unused + max(0, reserved - active - stuck)  # torch gives up its idle blocks when it must
    context_bytes = min(max(0, total - unused - reserved), _MOST_CONTEXT_BYTES)
    return Memory(total, free, total, context_bytes=context_bytes, is_lazy=False)


def _is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def _sample(logits: Tensor) -> None:
    sample_on_device(logits, [(_DEAREST_SAMPLE, 0)] * len(logits))


def peak_bytes(device: torch.device, work: Callable[[], object]) -> int:
    """The most that the tensors made by `work` take at once.

    torch's own peak is the user's to reset, and takes in what their threads allocate meanwhile.
    """
    with _Tally(device) as tally:
        work()
    return int(tally.peak)


class _Tally(OperationSpy):
    def __init__(self, device: torch.device) -> None:
        super().__init__(lambda *_: None)
        self.peak, self._kind = 0, device.type
        self._sizes: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for storage in self._storages(result) - self._storages((args, kwargs)):  # a view takes nothing
            self._sizes[storage] = storage.nbytes()
        self.peak = max(self.peak, sum(self._sizes.values()))
        return result

    def _storages(self, values: object) -> set[torch.UntypedStorage]:
        return {tensor.untyped_storage() for tensor in _tensors_in(values) if tensor.device.type == self._kind}


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(member)
