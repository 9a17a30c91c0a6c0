"""Recognising the models whose every operation we know, and so may replace with kernels of our own."""

from __future__ import annotations

from typing import Any

from torch import nn

from ..families.config import DeclinedError
from ..families.registry import describe
from ..families.spec import ModelSpec
from .peft_layers import inseparable_layer, peft_layers

_PLAIN = {"Linear", "Embedding", "ModuleList", "SiLU", "SiLUActivation"}
# Their hooks collect outputs or prepare gradients, and change no value.
_HARMLESS_HOOKS = ("transformers.", "peft.", "sideloop_engine.")


def _is_untouched(module: nn.Module, model_type: str) -> bool:
    home, name = type(module).__module__, type(module).__name__
    is_plain = name in _PLAIN and home.startswith(("torch.nn.modules.", "transformers.activations"))
    return (is_plain or home == f"transformers.models.{model_type}.modeling_{model_type}") and _has_no_hook(module)


def _has_no_hook(module: nn.Module) -> bool:
    replaced = "forward" in vars(module) and "_original_forward" not in vars(module)
    return not replaced and not has_users_hook(module)


def has_users_hook(module: nn.Module) -> bool:
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    homes = [getattr(getattr(hook, "func", hook), "__module__", "") for hook in hooks]  # a partial has a `func`
    return not all(str(home).startswith(_HARMLESS_HOOKS) for home in homes)


def stock_spec(model: Any) -> ModelSpec | None:
    """Its spec, if all is as transformers made it, apart from what lies within the linear layers."""
    try:
        spec = describe(model.config, [type(model).__name__])
    except DeclinedError:
        return None
    free = tuple(f"{linear.name}." for linear in (*spec.linears, spec.embedding, spec.head))
    modules = [module for path, module in model.named_modules() if not f"{path}.".startswith(free)]
    is_stock = all(_is_untouched(module, model.config.model_type) for module in modules)
    return spec if is_stock and not hasattr(model, "stage_layers") else None


def changed_module(model: Any) -> str | None:
    """The first module that is neither as transformers made it nor a plain LoRA layer."""
    skipped = () if inseparable_layer(model) else tuple(f"{path}." for path in peft_layers(model))
    for path, module in model.named_modules():
        if not f"{path}.".startswith(skipped) and not _is_untouched(module, model.config.model_type):
            return f"{path or 'the model'} ({type(module).__name__})"
    return None
