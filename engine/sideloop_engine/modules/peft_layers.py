"""Telling a live model's LoRA layers from its own weights, so that a request can have either."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..protocol.adapter import MAX_RANK, Factors
from .bnb_layers import bits_of
from .internals import forward_hooks

_WITHIN_ONE_BLOCK = re.compile(r"(?:[^.]*[^.\d][^.]*\.)*\d+(?:\.[^.]*[^.\d][^.]*)+")
_LORA_LAYERS = {"peft.tuners.lora.layer.Linear", "peft.tuners.lora.bnb.Linear4bit", "peft.tuners.lora.bnb.Linear8bitLt"}


def lies_in_one_block(path: str) -> bool:
    """Such a module sees every token. A head sees only some, and so does an expert, which has a second number."""
    return _WITHIN_ONE_BLOCK.fullmatch(path) is not None


def peft_layers(model: nn.Module) -> dict[str, Any]:
    return {path: module for path, module in model.named_modules() if hasattr(type(module), "adapter_layer_names")}


def inseparable_layer(model: nn.Module) -> str | None:
    """Why the model's adapter is not plain LoRA that our kernels can apply, if it is not."""
    for path, layer in peft_layers(model).items():
        plain = (
            f"{type(layer).__module__}.{type(layer).__name__}" in _LORA_LAYERS
            and (type(layer.base_layer).__name__ in ("Linear", "Conv1D") or bits_of(layer.base_layer))
            and lies_in_one_block(path)
            and not (layer.lora_variant or any(layer.lora_bias.values()) or (layer.merged and layer.disable_adapters))
            and sum(layer.r.get(name, 0) for name in layer.active_adapters) <= MAX_RANK
            and not any(map(forward_hooks, layer.modules()))
        )
        if not plain:
            return f"{path} ({type(layer).__name__}) is not plain LoRA on a linear layer within a block"
    return None


def is_merged(model: nn.Module) -> str | None:
    merged = next((path for path, layer in peft_layers(model).items() if getattr(layer, "merged", False)), None)
    return merged and f"it is merged into {merged}"


def active_factors(model: nn.Module, overlay: Mapping[str, Tensor]) -> Factors:
    """A copy of the adapters that are switched on, side by side as one."""

    def weight(name: str) -> Tensor:
        return overlay.get(name, model.get_parameter(name)).detach().to("cpu", torch.float32)

    factors = {}
    for path, layer in peft_layers(model).items():
        active = [] if layer.merged or layer.disable_adapters else layer.active_adapters
        if names := [name for name in active if name in layer.lora_A]:
            factors[path] = (
                torch.cat([weight(f"{path}.lora_A.{name}.weight") for name in names]),
                torch.cat([weight(f"{path}.lora_B.{name}.weight") * layer.scaling[name] for name in names], 1),
            )
    return factors


def base_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The model's own tensors, under the names that they have without an adapter."""
    layers = tuple(f"{path}." for path in peft_layers(model))
    own = {name: tensor for name, tensor in weights.items() if ".base_layer." in name or not name.startswith(layers)}
    return {name.replace(".base_layer.", "."): tensor for name, tensor in own.items()}


def remove_layers(model: nn.Module) -> None:
    for path, layer in peft_layers(model).items():
        model.set_submodule(path, layer.base_layer)
