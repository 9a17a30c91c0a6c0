"""Refusing a model that cannot fit in memory, before its weights are read."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch

from ..errors import LoadError, UnsupportedError
from ..families.spec import ModelSpec
from ..modules.source import FileSource, Source
from ..protocol.options import LoadOptions
from ..system import hardware

_INT8_BYTES = 1 + 2 / 32  # with its share of a scale
_SMALLER = {'dtype="bfloat16"': 2.0, 'quantization="int8"': _INT8_BYTES}  # bytes for a weight


def check_room_to_pack(source: Source, spec: ModelSpec, options: LoadOptions) -> None:
    def check(bytes_per_weight: float) -> None:
        if shortage := _shortage(spec.num_weights, bytes_per_weight, _SMALLER):
            if source.model is not None and not options.needs_fused:  # the next runner needs no copy
                raise UnsupportedError("fused", f"a copy of its weights needs {shortage[0]}")
            raise LoadError("The weights of {!r} need {}. {}".format(source.name, *shortage))

    check(_INT8_BYTES if options.quantization else 2)  # the least that it can be, before a long download
    if not options.quantization and options.dtype in ("auto", "float32"):
        stored = source.stored.main_dtype() if isinstance(source, FileSource) else str(source.model.dtype)
        check(2 if stored.endswith("16") else 4)


def check_room_to_copy(source: FileSource, dtype: torch.dtype) -> None:
    if getattr(source.config, "quantization_config", None):  # its tensors' shapes say little
        return
    count = sum(math.prod(tensor.shape) for tensor in source.stored.tensors.values()) // source.stage.of
    if shortage := _shortage(count, dtype.itemsize, {'dtype="bfloat16"': 2}):
        raise LoadError("The weights of {!r} need {}. {}".format(source.name, *shortage))


def _shortage(count: int, bytes_per_weight: float, smaller: Mapping[str, float]) -> tuple[str, str] | None:
    """The figures, and the way out."""
    room = hardware.obtainable_memory()
    if count * bytes_per_weight <= room:
        return None
    ways = (
        f"With {option} they need {_size(count * each)}." for option, each in smaller.items() if count * each <= room
    )
    advice = next(ways, "Free some memory, or choose a smaller model.")
    return f"{_size(count * bytes_per_weight)} of memory, and {_size(room)} is free", advice


def _size(num_bytes: float) -> str:
    return f"{num_bytes / 1e9:,.1f} GB" if num_bytes >= 1e9 else f"{num_bytes / 1e6:.3g} MB"
