"""A quantized checkpoint's tensors, as arrays of their stored types."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from sideloop_kernels.cpu.codings import widen

from ...errors import LoadError
from ..bit_fields import bit_fields
from ..tensors import DTYPES, Readable

Array = NDArray[Any]
_ARRAY_TYPES = DTYPES | {
    name: np.dtype(kind)
    for names, kind in (
        ("I8 int8", "i1"),
        ("U8 uint8 F8_E4M3 float8_e4m3fn F8_E8M0", "u1"),
        ("I32 int32", "i4"),
        ("I64 int64", "i8"),
    )
    for name in names.split()
}


def read_array(tensor: Readable, first: int = 0, end: int | None = None) -> Array:
    """Some rows, in the stored type."""
    if (dtype := _ARRAY_TYPES.get(tensor.dtype)) is None:
        raise LoadError(f"A quantized layer in {tensor.origin} has the type {tensor.dtype}, which is not supported.")
    rows, *rest = tensor.shape or (1,)
    row_bytes, end = dtype.itemsize * math.prod(rest), rows if end is None else end
    return np.frombuffer(tensor.read(first * row_bytes, (end - first) * row_bytes), dtype).reshape(-1, *rest)


def read_floats(tensor: Readable, first: int = 0, end: int | None = None) -> NDArray[np.float32]:
    values = read_array(tensor, first, end)
    if tensor.dtype in ("F8_E4M3", "float8_e4m3fn"):
        table = torch.arange(256, dtype=torch.uint8, device="cpu").view(torch.float8_e4m3fn).float().numpy()
        return np.asarray(table[values])
    return 2 * widen(values, "exponent") if values.dtype == np.uint8 else widen(values, tensor.dtype)


def unpack_codes(words: Array, bits: int) -> NDArray[np.uint8]:
    """Along the last axis, the lowest first."""
    return bit_fields(words, bits, 1).reshape(*words.shape[:-1], -1)


class Stored:
    """Readers take each layer's tensors out of `rest`. `settings` are the `quantization_config`."""

    def __init__(self, tensors: Mapping[str, Readable], settings: Mapping[str, Any]) -> None:
        self.rest, self.settings = dict(tensors), settings
        # A slab of rows needs all of most tensors, and the layers are read one after another.
        self._recent = functools.lru_cache(4)(lambda make: make())

    def once(self, make: Callable[[], Array]) -> Callable[[], Array]:
        return lambda: self._recent(make)

    def take(self, name: str, *shape: int) -> Readable:
        if (tensor := self.rest.pop(name, None)) is None:
            raise LoadError(f"The checkpoint lacks {name}, which its quantization_config calls for.")
        if shape and tensor.shape != shape:
            raise LoadError(f"{name} in {tensor.origin} has the shape {tensor.shape}, and its layer implies {shape}.")
        return tensor

    def block_size(self, count: int, blocks: int, axis: int) -> int:
        """How many of `count` outputs (axis 0) or inputs (1) share a scale. The last block may be short."""
        groups = (self.settings.get("config_groups") or {}).values()
        schemes = [self.settings, *(group.get("weights") or {} for group in groups if isinstance(group, dict))]
        shapes = (s.get("weight_block_size") or s.get("block_structure") or (1, s.get("group_size")) for s in schemes)
        named = (own for shape in shapes if isinstance(own := shape[axis], int) and own > 0)
        if (size := next((size for size in named if -(-count // size) == blocks), None)) is None and count % blocks:
            raise LoadError(f"{count} weights have {blocks} scales, which the quantization_config does not explain.")
        return size or count // blocks
