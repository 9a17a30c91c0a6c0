"""Refusing a model that cannot fit in memory, before its weights are read."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch

from ..checkpoints.computed import CodedTensor, JoinedTensor, widened_from
from ..checkpoints.gguf.tensors import FLOAT_TYPES
from ..checkpoints.nesting import is_in_tower, quantization_of
from ..checkpoints.tensors import Readable
from ..errors import LoadError, UnsupportedError
from ..families.spec import ModelSpec
from ..modules.gguf_source import GgufSource
from ..modules.source import FileSource, Source
from ..protocol.options import LoadOptions
from ..system import hardware
from ..system.progress import notify, size_text

ROUNDED_BYTES = {"int8": 1 + 2 / 32, "int4": 0.65}  # for a weight, with its share of the scales
_SMALLER = {'dtype="bfloat16"': 2.0} | {f'quantization="{name}"': size for name, size in ROUNDED_BYTES.items()}


def check_room_to_pack(source: Source, spec: ModelSpec, options: LoadOptions, gpu_bytes: int | None = None) -> None:
    """On the host, or with `gpu_bytes` on a GPU that has this many free."""

    def check(bytes_per_weight: float, smaller: Mapping[str, float] = _SMALLER) -> None:
        if shortage := _shortage(spec.num_weights, bytes_per_weight, smaller, gpu_bytes):
            if source.model is not None and not options.needs_kernels:  # the next runner needs no copy
                raise UnsupportedError("fused", f"a copy of its weights needs {shortage[0]}")
            raise LoadError("The weights of {!r} need {}. {}".format(source.name, *shortage))

    if holds_codes(source):
        # Before a download.
        if quantization_of(source.config) and (shortage := _shortage(spec.num_weights, 1 / 2, {}, gpu_bytes)):
            raise LoadError("The weights of {!r} need at least {}. {}".format(source.name, *shortage))
        tensors = [
            t for name, t in source.checkpoint(spec, {}).tensors.items() if len(t.shape) == 2 and not is_in_tower(name)
        ]
        parts = [
            part for tensor in tensors for part in (tensor.parts if isinstance(tensor, JoinedTensor) else [tensor])
        ]
        average = sum(math.prod(p.shape) * _packed_bytes(p, options) for p in parts) / sum(
            math.prod(p.shape) for p in parts
        )
        check(average, {"a Q4_K_M file": ROUNDED_BYTES["int4"]})
        if kinds := sorted({kind for part in parts if (kind := widened_from(part))}):
            notify(
                f"the kernels lack {' and '.join(kinds)}, so those weights of {source.name!r} become floats. "
                f"It takes {size_text(average * spec.num_weights)} of memory."
            )
        return
    check(ROUNDED_BYTES.get(options.quantization or "", 2))
    if not options.quantization and options.dtype in ("auto", "float32"):
        stored = source.stored.main_dtype() if isinstance(source, FileSource) else str(source.model.dtype)
        check(2 if stored.endswith("16") else 4)


def holds_codes(source: Source) -> bool:
    if isinstance(source, GgufSource):
        return any(entry.kind not in FLOAT_TYPES for entry in source.file.entries.values())
    return quantization_of(source.config) is not None


def _packed_bytes(tensor: Readable, options: LoadOptions) -> float:
    """For each weight."""
    from ..runners.packed.packing import float_form  # imports Numba

    if isinstance(tensor, CodedTensor):
        return tensor.coding.span_bytes / tensor.coding.span
    return 4 if float_form(tensor, options.dtype) == "float32" else 2


def check_room_to_copy(source: FileSource, device: torch.device, dtype: torch.dtype) -> None:
    """The host holds the weights first, whatever the device."""
    if quantization_of(source.config):  # its tensors' shapes say little
        return
    count = sum(math.prod(tensor.shape) for tensor in source.stored.tensors.values()) // source.stage.of
    smaller = {'dtype="bfloat16"': 2.0}
    if isinstance(source, GgufSource) and source.spec:
        smaller['runner="fused" on the CPU'] = (
            sum(e.num_rows * e.row_bytes for e in source.file.entries.values()) / count
        )
    if (device.type == "cpu" or isinstance(source, GgufSource)) and (
        shortage := _shortage(count, dtype.itemsize, smaller)
    ):
        raise LoadError("The weights of {!r} need {}. {}".format(source.name, *shortage))
    if holds_codes(source):
        notify(
            f"off the fused and cuda runners, the weights of {source.name!r} become "
            f"{str(dtype).removeprefix('torch.')}. It takes {size_text(count * dtype.itemsize)} of memory."
        )


def _shortage(
    count: int, bytes_per_weight: float, smaller: Mapping[str, float], gpu_bytes: int | None = None
) -> tuple[str, str] | None:
    """The figures, and the way out."""
    room, kind = (hardware.obtainable_memory(), "memory") if gpu_bytes is None else (gpu_bytes, "GPU memory")
    if count * bytes_per_weight <= room:
        return None
    ways = (
        f"With {option} they need {size_text(count * each)}."
        for option, each in smaller.items()
        if count * each <= room
    )
    advice = next(ways, "Free some memory, or choose a smaller model.")
    advice += "" if gpu_bytes is None else ' Or pass device="cpu".'
    return f"{size_text(count * bytes_per_weight)} of {kind}, and {size_text(room)} is free", advice
