"""Choosing the device, and the precision of the weights on it."""

from __future__ import annotations

import math
import warnings

import torch

from ..checkpoints.nesting import quantization_of
from ..errors import LoadError
from ..protocol.options import LoadOptions
from ..system import hardware
from ..system.progress import notify, size_text
from .source import FileSource, LiveSource, Source

# Their activations outgrow float16 on some prompts, which no short trial need show.
_OVERFLOW_FLOAT16 = {"gemma2", "gemma3", "gemma3_text", "glm4", "plamo2"}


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


def choose_dtypes(
    source: Source, device: torch.device, options: LoadOptions, *, quiet: bool = False
) -> list[torch.dtype | None]:
    """The precisions to try, in order. None leaves a live model's tensors as they are."""
    config = source.config
    overflows = not _OVERFLOW_FLOAT16.isdisjoint(c.model_type for c in (config, config.get_text_config(decoder=True)))
    if options.dtype == "float16" and overflows and not quiet:
        warnings.warn(
            f"{source.name!r} is of a family that overflows float16, so some requests may fail. "
            'Drop dtype="float16" to be safe.',
            RuntimeWarning,
            stacklevel=1,
        )
    if options.dtype != "auto":
        return [getattr(torch, options.dtype)]
    if isinstance(source, LiveSource):
        return [None]
    stored = getattr(torch, source.stored.main_dtype())
    if device.type == "cpu":
        # Most CPUs multiply 16-bit floats many times slower, so widen them if there is room.
        return [torch.float32 if _widened_bytes(source) < 0.7 * hardware.available_memory() else stored]
    if device.type != "cuda" or stored == torch.float32:
        return [stored]
    if torch.cuda.get_device_capability(device) >= (8, 0):
        return [torch.bfloat16 if overflows else stored]
    if not overflows:
        return [stored] if stored == torch.float16 else [torch.float16, torch.float32]
    if not quiet:
        size = "" if quantization_of(config) else f", {size_text(_widened_bytes(source))}"
        notify(
            f"this GPU lacks bfloat16 and {source.name!r} overflows float16, so it runs in float32, which takes "
            f'twice the memory{size}. dtype="bfloat16" halves that, and is slower here.'
        )
    return [torch.float32]


def _widened_bytes(source: FileSource) -> float:
    return 4 * sum(math.prod(tensor.shape) for tensor in source.stored.tensors.values()) / source.stage.of
