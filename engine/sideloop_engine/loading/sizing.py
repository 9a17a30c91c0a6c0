"""Choosing the context length and the size of the KV cache."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..errors import LoadError
from ..families.lengths import Lengths
from ..protocol.options import LoadOptions
from ..runners.base import Runner
from ..scheduling.scheduler import SchedulerConfig
from ..system import hardware


@dataclass(frozen=True)
class Memory:
    """A device's bytes."""

    total: int
    free: int
    default_cache_bytes: int

    @classmethod
    def of_host(cls) -> Memory:
        return cls(hardware.total_memory(), hardware.available_memory(), 2 * 2**30)


def memory_of(device: torch.device) -> Memory:
    if device.type != "cuda":
        return Memory.of_host()
    free, total = torch.cuda.mem_get_info(device)
    return Memory(total, free, default_cache_bytes=total)


@dataclass(frozen=True)
class Sizes:
    num_blocks: int
    context_length: int
    how_to_lengthen: str  # ends the error for a prompt that is too long


class Placement(NamedTuple):
    """A runner that has accepted a model, and the limits that it was built for."""

    runner: Runner
    scheduling: SchedulerConfig
    sizes: Sizes
    vocab_size: int


def schedule_for(options: LoadOptions, sizes: Sizes, *, shares_prefixes: bool = True) -> SchedulerConfig:
    capacity = sizes.num_blocks * options.block_size  # no step can have more tokens than the cache
    return SchedulerConfig(
        num_blocks=sizes.num_blocks,
        block_size=options.block_size,
        max_num_seqs=min(options.max_num_seqs, sizes.num_blocks),
        max_num_batched_tokens=min(options.max_num_batched_tokens, capacity),
        enable_prefix_caching=shares_prefixes and options.enable_prefix_caching is not False,
    )


def choose_sizes(
    options: LoadOptions, lengths: Lengths, bytes_per_token: int, weight_bytes: int, memory: Memory
) -> Sizes:
    """Any sequence within the context length fits the cache alone."""
    length = lengths.choose(options)
    block_bytes = options.block_size * bytes_per_token
    one_context = -(-length // options.block_size) * block_bytes

    if options.kv_cache_memory_bytes is not None:
        budget, source = options.kv_cache_memory_bytes, "kv_cache_memory_bytes"
        if budget > memory.total:
            raise LoadError(f"kv_cache_memory_bytes is {budget:,}, and the device has {memory.total:,}.")
    elif options.gpu_memory_utilization is not None:
        budget = int(options.gpu_memory_utilization * memory.total) - weight_bytes
        source = "gpu_memory_utilization"
    else:
        # A quarter of what is free leaves room for the user's own work, unless they asked for a length.
        free = memory.free
        wanted = max(one_context, min(memory.default_cache_bytes, options.max_num_seqs * one_context))
        budget = min(wanted, max(free // 4, min(free, one_context) if options.max_model_len else 0))
        source = "kv_cache_memory_bytes"

    num_blocks = max(0, budget // block_bytes)
    capacity = num_blocks * options.block_size
    if capacity < (options.max_model_len or 2):
        need = (
            f"max_model_len={length:,} needs {one_context:,}"
            if options.max_model_len
            else f"a block needs {block_bytes:,}"
        )
        raise LoadError(f"The KV cache would have {max(0, budget):,} bytes, and {need}. Raise {source}.")
    if capacity < length:
        return Sizes(num_blocks, capacity, f", or load with a higher {source}: the KV cache sets this limit")
    return Sizes(num_blocks, length, ", or load with a higher max_model_len" if length < lengths.longest else "")
