"""Choosing the context length and the size of the KV cache."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

from ..errors import LoadError
from ..families.lengths import Lengths
from ..protocol.options import LoadOptions
from ..runners.base import Runner
from ..scheduling.memories import SLOTS_PER_SEQUENCE, CacheNeeds
from ..scheduling.scheduler import SchedulerConfig
from ..system import hardware
from ..system.progress import size_text

_SPECULATIVE_SLOTS = 16


@dataclass(frozen=True)
class Memory:
    """A device's bytes."""

    total: int
    free: int
    default_cache_bytes: int
    step_bytes: int = 0  # that steps will take, out of what is free
    context_bytes: int = 0  # that this process already takes outside torch
    is_lazy: bool = True  # a cache takes memory only as it is written

    @classmethod
    def of_host(cls, mapped_bytes: int = 0) -> Memory:
        return cls(hardware.total_memory(), hardware.available_memory(mapped_bytes), 2 * 2**30)


@dataclass(frozen=True)
class Sizes:
    num_blocks: int
    context_length: int
    how_to_lengthen: str  # ends the error for a prompt that is too long
    num_window_blocks: int = 0
    num_slots: int = 0


class Placement(NamedTuple):
    """A runner that has accepted a model, and the limits that it was built for."""

    runner: Runner
    scheduling: SchedulerConfig
    sizes: Sizes
    vocab_size: int
    reason: str | None = None  # why a faster runner did not take it


def with_cache_dtype(options: LoadOptions, *, is_gguf: bool) -> LoadOptions:
    """Beside weights that are rounded so far, a float32 cache would gain nothing for its size."""
    if options.kv_cache_dtype == "auto" and (options.quantization == "int4" or is_gguf):
        return dataclasses.replace(options, kv_cache_dtype="float16")
    return options


def schedule_for(options: LoadOptions, sizes: Sizes, *, shares_prefixes: bool = True) -> SchedulerConfig:
    capacity = sizes.num_blocks * options.block_size  # no step can have more tokens than the cache
    return SchedulerConfig(
        num_blocks=sizes.num_blocks,
        block_size=options.block_size,
        max_num_seqs=min(options.max_num_seqs, sizes.num_blocks),
        max_num_batched_tokens=min(options.max_num_batched_tokens, capacity),
        enable_prefix_caching=shares_prefixes and options.enable_prefix_caching is not False,
        num_window_blocks=sizes.num_window_blocks,
        num_slots=sizes.num_slots,
    )


def choose_sizes(options: LoadOptions, lengths: Lengths, needs: CacheNeeds, weight_bytes: int, memory: Memory) -> Sizes:
    """Any sequence within the context length fits the cache alone."""
    length, size, seats = lengths.choose(options), options.block_size, options.max_num_seqs
    whole_block, window_block = size * needs.bytes_per_token, size * needs.window_bytes_per_token
    context_blocks = -(-length // size)
    reach = min(context_blocks, -(-(needs.window + options.max_num_batched_tokens) // size) + 1)  # in window blocks
    parts = (context_blocks * whole_block, reach * window_block)
    one_context = sum(parts)

    advice = ""
    if options.kv_cache_memory_bytes is not None:
        budget, source = options.kv_cache_memory_bytes, "kv_cache_memory_bytes"
        if budget > memory.total:
            raise LoadError(f"kv_cache_memory_bytes is {budget:,}, and the device has {memory.total:,}.")
        if budget > memory.free and not memory.is_lazy:
            raise LoadError(f"kv_cache_memory_bytes is {budget:,}, and the device has {memory.free:,} free. Lower it.")
    elif options.gpu_memory_utilization is not None:
        budget, source = _left_of_share(options.gpu_memory_utilization, weight_bytes, memory), "gpu_memory_utilization"
        if memory.step_bytes:
            advice = f" A step takes {size_text(memory.step_bytes)}, and less with a lower max_num_batched_tokens."
    else:
        # A quarter of what is free leaves room for the user's own work, unless they asked for a length.
        free = memory.free
        wanted = sum(max(part, min(memory.default_cache_bytes, seats * part)) for part in parts)
        budget = min(wanted, max(free // 4, min(free, one_context) if options.max_model_len else 0))
        source = "kv_cache_memory_bytes"

    num_window_blocks = 0
    if window_block:
        # At least what a whole context takes of it, and if it can be spared, enough for many short sequences.
        spare = budget - parts[0] if options.max_model_len else budget
        share = max(budget * parts[1] // one_context, min(budget // 2, memory.default_cache_bytes, spare))
        num_window_blocks = max(0, min(max(reach, share // window_block), budget // (whole_block + window_block)))
    if whole_block:
        num_blocks = max(0, (budget - num_window_blocks * window_block) // whole_block)
    else:  # they take no memory, and only name prefixes
        num_blocks = max(num_window_blocks, seats * context_blocks)
    capacity = size * (num_window_blocks if window_block and num_window_blocks < reach else num_blocks)
    if capacity < (options.max_model_len or 2):
        need = (
            f"max_model_len={length:,} needs {one_context:,}"
            if options.max_model_len
            else f"a block needs {whole_block + window_block:,}"
        )
        raise LoadError(f"The KV cache would have {max(0, budget):,} bytes, and {need}. Raise {source}.{advice}")
    advice = ", or load with a higher max_model_len" if length < lengths.longest else ""
    if capacity < length:
        advice = f", or load with a higher {source}: the KV cache sets this limit"
    return Sizes(num_blocks, min(capacity, length), advice, num_window_blocks, _count_slots(needs, seats, memory))


def _left_of_share(share: float, weight_bytes: int, memory: Memory) -> int:
    taken = weight_bytes + memory.context_bytes
    wanted = int(share * memory.total) - taken
    if wanted > memory.free and not memory.is_lazy:
        raise LoadError(
            f"gpu_memory_utilization is {share}, which needs {size_text(wanted)} more, and {size_text(memory.free)} "
            f"is free. Lower it to {100 * (taken + memory.free) // memory.total / 100}, or free some memory."
        )
    return wanted - memory.step_bytes


def _count_slots(needs: CacheNeeds, seats: int, memory: Memory) -> int:
    """Beside the KV cache's own budget. Each sequence may leave as many snapshots as it has slots while it runs."""
    if not needs.bytes_per_slot:
        return 0
    affordable = min(memory.default_cache_bytes, memory.free // 8) // needs.bytes_per_slot
    return max(3 * SLOTS_PER_SEQUENCE, min(affordable, 2 * SLOTS_PER_SEQUENCE * seats + _SPECULATIVE_SLOTS))
