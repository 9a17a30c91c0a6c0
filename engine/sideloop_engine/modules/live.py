"""Accepting a model or a state dict that the user holds in memory."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import LoadError
from ..protocol.checks import brief
from .bnb_layers import bits_of, bnb_layers, check_layers
from .copies import has_trainers_forward, named_weights

_WRAPPER_PREFIX = re.compile(r"^(module\.|_orig_mod\.|base_model\.model\.)+")


def unwrap(model: nn.Module) -> Any:
    """The transformers model inside PEFT, torch.compile or DistributedDataParallel. PEFT's layers lie within it."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap(model.module)
    if (compiled := dict(model.named_children()).get("_orig_mod")) is not None:
        return unwrap(compiled)
    if hasattr(type(model), "get_base_model"):
        _check_adapters(model)
        return unwrap(model.get_base_model())  # type: ignore[operator]
    return model


def _check_adapters(model: Any) -> None:
    for name in model.active_adapters:
        config = model.peft_config[name]
        kind = "aLoRA" if getattr(config, "alora_invocation_tokens", None) else config.peft_type.value
        if config.is_prompt_learning or kind in ("aLoRA", "XLORA", "POLY"):
            raise LoadError(
                f"The adapter {name!r} is of the kind {kind}, which works outside the model's layers and is not "
                "supported. LoRA and the other kinds that change a layer are."
            )


def check_servable(model: Any) -> None:
    name = type(model).__name__
    if not hasattr(model, "config") or not hasattr(model, "can_generate") or not model.can_generate():
        raise LoadError(f"model must be a transformers causal language model, and a {name} cannot generate.")
    if model.config.is_encoder_decoder:
        raise LoadError(f"{name} is an encoder-decoder model, and only causal language models are supported.")
    for path, tensor in named_weights(model):
        if tensor.is_meta:
            raise LoadError(f"{path} of this {name} is on the meta device. Offloaded weights are not supported.")
    if method := _quantization(model):
        raise LoadError(
            f"This {name} is quantized or sharded ({method}), and only bitsandbytes' linear layers can be served live. "
            "Pass a whole, dequantized copy."
        )
    check_layers(model)
    for path, module in model.named_modules():
        if inspect.isfunction(vars(module).get("forward")) and not has_trainers_forward(module):
            raise LoadError(
                f"{path or name} has its forward replaced by a function, which would still run your own modules in "
                "your own mode. Use a forward hook or a subclass instead."
            )


def _quantization(model: Any) -> str | None:
    if quantizer := getattr(model, "hf_quantizer", None):
        method = quantizer.quantization_config.quant_method
        if (method := str(getattr(method, "value", method))) != "bitsandbytes":
            return method
    for module in model.modules():
        # Sharding leaves a 4-bit layer its state, and a plain tensor for a weight.
        if ".quantized" in type(module).__module__ or ("quant_state" in vars(module) and not bits_of(module)):
            return f"{type(module).__module__}.{type(module).__name__}"
    served = {f"{path}.weight" for path in bnb_layers(model)}
    for name, parameter in model.named_parameters():
        if name in served:
            continue
        if type(parameter) is not nn.Parameter:
            return f"{name} is a {type(parameter).__name__}"
        if parameter.ndim > 1 and parameter.dtype.itemsize == 1:
            return f"{name} is {parameter.dtype}"
    return None


def accept_state_dict(given: Mapping[Any, Any]) -> dict[str, Tensor]:
    if not given:
        raise LoadError("The state dict is empty.")
    for name, tensor in given.items():
        if not isinstance(name, str) or type(tensor) not in (Tensor, nn.Parameter) or tensor.is_meta:
            raise LoadError(f"A state dict maps names to plain tensors, and this has {brief(name)}: {brief(tensor)}.")
        if tensor.ndim > 1 and tensor.dtype.itemsize == 1 and tensor.dtype != torch.bool:
            raise LoadError(
                f"{name} in the state dict is {tensor.dtype}. Quantized weights are not supported there. "
                "For bitsandbytes, pass the model."
            )
    return {_WRAPPER_PREFIX.sub("", name): tensor.detach() for name, tensor in given.items()}
