"""Recognising the models whose every operation we know, and so may replace with kernels of our own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from ..checkpoints.nesting import is_in_tower
from ..families.config import DeclinedError
from ..families.layers import GELU_TANH, SILU, Activation
from ..families.registry import describe
from ..families.spec import ModelSpec
from ..system.libraries import private_member
from .bnb_layers import bits_of
from .copies import has_trainers_forward
from .internals import forward_hooks
from .peft_layers import inseparable_layer, peft_layers

_PLAIN = {"Linear", "Embedding", "ModuleList", "Conv1d", "Dropout"}
_ACTIVATIONS = {"SiLU": SILU, "SiLUActivation": SILU, "GELUTanh": GELU_TANH}
# Their hooks collect outputs or prepare gradients, and change no value.
_HARMLESS_HOOKS = ("transformers.", "peft.", "sideloop_engine.")
_GLOBAL_HOOKS = ("_global_forward_hooks", "_global_forward_pre_hooks")


def _untouched_in(model: Any, spec: ModelSpec) -> Callable[[nn.Module], bool]:
    configs = (model.config, model.config.get_text_config())
    homes = {type(config).__module__.replace(".configuration_", ".modeling_") for config in configs}
    plain = _PLAIN | {name for name, activation in _ACTIVATIONS.items() if activation in spec.find(Activation)}

    def is_untouched(module: nn.Module) -> bool:
        home, name = type(module).__module__, type(module).__name__
        is_plain = name in plain and home.startswith(("torch.nn.modules.", "transformers.activations"))
        return (is_plain or (home in homes and home.startswith("transformers.models."))) and _has_no_hook(module)

    return is_untouched


def _has_no_hook(module: nn.Module) -> bool:
    replaced = "forward" in vars(module) and not has_trainers_forward(module)
    return not replaced and not has_users_hook(module)


def has_users_hook(module: nn.Module) -> bool:
    hooks = forward_hooks(module).values()
    homes = [getattr(getattr(hook, "func", hook), "__module__", "") for hook in hooks]  # a partial has a `func`
    return not all(str(home).startswith(_HARMLESS_HOOKS) for home in homes)


def has_global_hook() -> bool:
    """Whether a forward hook is registered for all modules. If torch does not show that, there may be one."""
    return any(private_member(f"torch.nn.modules.module:{name}") != {} for name in _GLOBAL_HOOKS)


def stock_spec(model: Any) -> ModelSpec | None:
    """Its spec, if all is as transformers made it, apart from what lies within the linear layers."""
    try:
        spec = describe(model.config, [type(model).__name__])
    except DeclinedError:
        return None
    free = tuple(f"{linear.name}." for linear in (*spec.linears, spec.embedding, spec.head))
    modules = [module for path, module in model.named_modules() if not f"{path}.".startswith(free)]
    is_stock = all(map(_untouched_in(model, spec), modules))
    return spec if is_stock and not hasattr(model, "stage_layers") else None


def changed_module(model: Any, spec: ModelSpec) -> str | None:
    """The first module that text goes through, and that is neither as transformers made it nor a plain LoRA layer."""
    skipped = () if inseparable_layer(model) else tuple(f"{path}." for path in peft_layers(model))
    is_untouched = _untouched_in(model, spec)
    for path, module in model.named_modules():
        is_lora = f"{path}.".startswith(skipped) and not bits_of(module)
        if not (is_lora or is_in_tower(f"{path}.") or is_untouched(module)):
            return f"{path or 'the model'} ({type(module).__name__})"
    return None
