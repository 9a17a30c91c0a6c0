"""bitsandbytes' linear layers, which keep scales outside their parameters and change both as they run.

They are known by their weights' class, so bitsandbytes is never imported here.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import LoadError
from .internals import parameters_of

_BITS = {"Params4bit": 4, "Int8Params": 8}
# Attributes that tell only of the machine, or of whether the layer has run.
INCIDENTAL = {"support_avx512bf16_for_cpu", "compute_type_is_set", "quant_state"}


def bits_of(module: nn.Module) -> int | None:
    """None unless it is such a layer."""
    return _BITS.get(type(parameters_of(module).get("weight")).__name__) if isinstance(module, nn.Linear) else None


def bnb_layers(model: nn.Module) -> dict[str, Any]:
    return {path: module for path, module in model.named_modules() if bits_of(module)}


def check_layers(model: nn.Module) -> None:
    for path, layer in bnb_layers(model).items():
        if bits_of(layer) == 8 and layer.state.has_fp16_weights:
            raise LoadError(
                f"{path} has has_fp16_weights=True, and in eval mode bitsandbytes would not follow changes to it. "
                "Load the model without llm_int8_has_fp16_weight."
            )
        if not scales_of(layer):
            raise LoadError(f"{path} has not been quantized yet. bitsandbytes does that in model.to(device).")


def check_not_replaced(model: nn.Module, names: Collection[str]) -> None:
    """Codes mean nothing without their scales, and floats cannot take their place."""
    layers = bnb_layers(model)
    for name in names:
        if name.removesuffix(".SCB").partition(".weight")[0] in layers:
            raise LoadError(f"{name} is quantized by bitsandbytes, so a state dict cannot replace it. Pass the model.")


def scales_of(module: Any) -> dict[str, Tensor]:
    """The tensors besides its weight that a layer needs to read it."""
    if (bits := bits_of(module)) == 4:
        return dict(_tensors_in(module.weight.quant_state, "weight."))
    if bits == 8:  # the first call moves them from the weight to the state
        return next(({"SCB": held.SCB} for held in (module.weight, module.state) if held.SCB is not None), {})
    return {}


def _tensors_in(state: Any, prefix: str) -> Iterator[tuple[str, Tensor]]:
    """Double quantization nests a second state."""
    for field, value in list(getattr(state, "__dict__", {}).items()):
        if isinstance(value, Tensor):
            yield prefix + field, value
        elif field == "state2":
            yield from _tensors_in(value, f"{prefix}nested_")


def held_tensors(module: Any) -> list[Tensor]:
    """Those that a deep copy of a layer would reach, besides its parameters."""
    if not (bits := bits_of(module)):
        return []
    return [tensor for _, tensor in _tensors_in(module.quant_state if bits == 4 else module.state, "")]


def layer_settings(layer: Any) -> list[object]:
    if bits_of(layer) == 8:
        return [layer.state.threshold]
    state = layer.weight.quant_state
    return [str(layer.compute_dtype), getattr(state, "quant_type", None), getattr(state, "blocksize", None)]


def precision_of(layer: Any) -> torch.dtype:
    """The coarsest that its arithmetic adds. An 8-bit layer rounds its inputs too."""
    return torch.bfloat16 if bits_of(layer) == 8 or _is_repacked(layer) else layer.compute_dtype or torch.float32


def _is_repacked(layer: Any) -> bool:
    return getattr(getattr(layer.weight, "quant_state", None), "packing_format_for_cpu", False)


def rewrap(layer: Any, device: torch.device, cast_to: torch.dtype | None, inputs: torch.dtype, private: bool) -> None:
    """Give a copied layer a weight and a state of its own, on the same memory, so that its calls change only those."""
    if _is_repacked(layer) and device.type != "cpu":
        raise LoadError(
            f"device is {str(device)!r}, and bitsandbytes has repacked this model's weights for the CPU. "
            "Drop device=, or load the model on that device."
        )

    def place(tensor: Tensor) -> Tensor:
        return tensor.detach().to(device, copy=private)

    if bits_of(layer) == 4:
        _rewrap_4bit(layer, place)
        layer.compute_dtype = cast_to or layer.compute_dtype
    else:
        _rewrap_8bit(layer, place)
    if layer.bias is not None:  # a call would convert it unseen, and it would then no longer follow the user's
        layer.bias.data = layer.bias.data.to(getattr(layer, "compute_dtype", None) or inputs)


def _rewrap_4bit(layer: Any, place: Callable[[Tensor], Tensor]) -> None:
    old, scales = layer.weight, scales_of(layer).values()
    layer.quant_state = copy.deepcopy(old.quant_state, {id(tensor): place(tensor) for tensor in scales})
    kept = {name: getattr(old, name) for name in ("blocksize", "compress_statistics", "quant_type", "quant_storage")}
    layer.weight = type(old)(place(old), requires_grad=False, quant_state=layer.quant_state, bnb_quantized=True, **kept)
    layer.support_avx512bf16_for_cpu = False  # or its first call would repack the weight into a copy


def _rewrap_8bit(layer: Any, place: Callable[[Tensor], Tensor]) -> None:
    """As after a first call. Later copies share the weight, and only one of them could take the scales from it."""
    layer.state.SCB = place(scales_of(layer)["SCB"])
    layer.state.CB = layer.weight = type(layer.weight)(place(layer.weight), requires_grad=False)
