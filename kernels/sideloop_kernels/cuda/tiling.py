"""What a chip can do, and how attention is cut up to fit it."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch

from ..paging import AttentionLayer

LAUNCH_OPTIONS = {"enable_fp_fusion": True}  # Triton's default varies by release, and 3.9 warns unless it is given
MAX_SPLITS = 32
_MIN_DOT_SIZE = 16
_DECODE_PROGRAMS_PER_PROCESSOR = 4


class Chip(NamedTuple):
    capability: tuple[int, int]
    processors: int


class Tiling(NamedTuple):
    queries: int  # per program, where a query is one head of one row
    keys: int  # per turn of the loop
    warps: int
    stages: int


@functools.cache
def chip_of(device: torch.device) -> Chip:
    if device.type != "cuda":  # Triton's interpreter, which runs programs one by one
        return Chip((8, 0), 6)
    properties = torch.cuda.get_device_properties(device)
    return Chip((properties.major, properties.minor), properties.multi_processor_count)


def power_of_two(size: int) -> int:
    """The least one that holds `size`."""
    return 1 << (size - 1).bit_length()


def dot_size(size: int) -> int:
    """`size`, padded to what `tl.dot` takes."""
    return max(_MIN_DOT_SIZE, power_of_two(size))


def supports(attention: AttentionLayer, dtype: torch.dtype, capability: tuple[int, int]) -> bool:
    """Whether the kernels can run this layer on a chip of this compute capability."""
    oldest = {torch.float16: (7, 5), torch.float32: (7, 5), torch.bfloat16: (8, 0)}
    if dtype not in oldest or capability < oldest[dtype] or attention.heads % attention.kv_heads:
        return False
    return _width(attention) <= (512 if uses_tensor_cores(dtype, capability) else 256)


def prefill_tiling(attention: AttentionLayer, dtype: torch.dtype, capability: tuple[int, int]) -> Tiling:
    """Stays within 64 KB of shared memory before sm_80, and within the 99 KB of sm_86 from there on."""
    width = _width(attention)
    if not uses_tensor_cores(dtype, capability):
        return Tiling(32, 32, 4, 1) if width <= 64 else Tiling(16, 16, 4, 1)
    # It takes three stages to prefetch keys, whose addresses are themselves loaded from a block table.
    if width <= 128:
        return Tiling(64, 64, 4, 3)
    return Tiling(32, 32, 4, 3) if width <= 256 else Tiling(16, 16, 4, 3)


def decode_tiling(attention: AttentionLayer, dtype: torch.dtype, capability: tuple[int, int]) -> Tiling:
    tiling = prefill_tiling(attention, dtype, capability)
    return tiling._replace(queries=min(tiling.queries, dot_size(attention.heads // attention.kv_heads)))


def count_splits(rows: int, kv_heads: int, processors: int) -> int:
    """Into how many parts decoding cuts each sequence. Lengths play no part: they change under a captured graph."""
    return max(1, min(MAX_SPLITS, _DECODE_PROGRAMS_PER_PROCESSOR * processors // (rows * kv_heads)))


def _width(attention: AttentionLayer) -> int:
    return dot_size(max(attention.key_size, attention.value_size))


def uses_tensor_cores(dtype: torch.dtype, capability: tuple[int, int]) -> bool:
    """Triton has no tensor-core dot for Turing, and the one for float32 would round its inputs to tf32."""
    return dtype != torch.float32 and capability >= (8, 0)
