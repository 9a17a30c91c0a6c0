"""Choosing the context length and the size of the KV cache."""

from __future__ import annotations

from dataclasses import dataclass

from .. import hardware
from ..errors import LoadError
from ..options import LoadOptions

_DEFAULT_CACHE_BYTES = 2 * 2**30


@dataclass(frozen=True)
class Sizes:
    num_blocks: int
    context_length: int
    how_to_lengthen: str  # ends the error for a prompt that is too long


def choose_sizes(
    options: LoadOptions, usual_length: int, longest_length: int, bytes_per_token: int, weight_bytes: int
) -> Sizes:
    """Any sequence within the context length fits the cache alone."""
    length = options.max_model_len or usual_length
    if length > longest_length:
        raise LoadError(f"max_model_len is {length:,}, and this model can take {longest_length:,} tokens at most.")
    block_bytes = options.block_size * bytes_per_token
    one_context = -(-length // options.block_size) * block_bytes

    if options.kv_cache_memory_bytes is not None:
        budget, source = options.kv_cache_memory_bytes, "kv_cache_memory_bytes"
        if budget > hardware.total_memory():
            raise LoadError(f"kv_cache_memory_bytes is {budget:,}, and the machine has {hardware.total_memory():,}.")
    elif options.gpu_memory_utilization is not None:
        budget = int(options.gpu_memory_utilization * hardware.total_memory()) - weight_bytes
        source = "gpu_memory_utilization"
    else:
        # A quarter of what is free leaves room for the user's own work, unless they asked for a length.
        free = hardware.available_memory()
        wanted = max(one_context, min(_DEFAULT_CACHE_BYTES, options.max_num_seqs * one_context))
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
    return Sizes(num_blocks, length, ", or load with a higher max_model_len" if length < longest_length else "")
