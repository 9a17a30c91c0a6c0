"""Recognising the models whose every operation we know, and so may replace with kernels of our own."""

from __future__ import annotations

from typing import Any

from torch import nn

from .peft_layers import inseparable_layer, peft_layers

FAMILIES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}
_PLAIN = {"Linear", "Embedding", "ModuleList", "SiLU", "SiLUActivation"}
_PROJECTIONS = ("_proj", "lm_head", "embed_tokens")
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


def has_stock_layers(model: Any) -> bool:
    """Whether all is as transformers made it, apart from what lies within the projections."""
    family = model.config.model_type
    return (
        type(model).__name__ == f"{FAMILIES.get(family)}ForCausalLM"
        and not hasattr(model, "stage_layers")
        and all(
            _is_untouched(module, family)
            for path, module in model.named_modules()
            if not any(part.endswith(_PROJECTIONS) for part in path.split("."))
        )
    )


def changed_module(model: Any) -> str | None:
    """The first module that is neither as transformers made it nor a plain LoRA layer."""
    skipped = () if inseparable_layer(model) else tuple(f"{path}." for path in peft_layers(model))
    for path, module in model.named_modules():
        if not f"{path}.".startswith(skipped) and not _is_untouched(module, model.config.model_type):
            return f"{path or 'the model'} ({type(module).__name__})"
    return None
