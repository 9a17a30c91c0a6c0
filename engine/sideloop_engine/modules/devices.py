"""Choosing the device, and the precision of the weights on it."""

from __future__ import annotations

import math

import torch

from ..errors import LoadError
from ..protocol.options import LoadOptions
from ..system import hardware
from .source import LiveSource, Source


def choose_device(source: Source, options: LoadOptions) -> torch.device:
    """The device for a runner other than `fused`."""
    if options.device != "auto":
        return _checked(torch.device(options.device))
    if isinstance(source, LiveSource):
        return _checked(next(source.model.parameters()).device)
    kind = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    return _checked(torch.device(kind))


def _checked(device: torch.device) -> torch.device:
    if device.type == "cpu":
        return torch.device("cpu")
    count = torch.get_device_module(device).device_count() if device.type in ("cuda", "mps") else 0
    if (device.index or 0) >= count:
        raise LoadError(f"device is {str(device)!r}, and torch {torch.__version__} finds {count} of that kind here.")
    return torch.device(device.type, device.index or 0)


def choose_dtypes(source: Source, device: torch.device, options: LoadOptions) -> list[torch.dtype | None]:
    """The precisions to try, in order. None leaves a live model's tensors as they are."""
    if options.dtype != "auto":
        return [getattr(torch, options.dtype)]
    if isinstance(source, LiveSource):
        return [None]
    stored = getattr(torch, source.stored.main_dtype())
    if device.type == "cpu":
        # Most CPUs multiply 16-bit floats many times slower, so widen them if there is room.
        widened_bytes = 4 * sum(math.prod(tensor.shape) for tensor in source.stored.tensors.values()) / source.stage.of
        return [torch.float32 if widened_bytes < 0.7 * hardware.available_memory() else stored]
    if stored == torch.bfloat16 and device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        return [torch.float16, torch.float32]  # a T4 has no bfloat16, and some models overflow float16
    return [stored]
