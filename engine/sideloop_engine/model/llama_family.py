"""Recognising the models whose every operation we know, and so may replace with kernels of our own."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from .tensors import Terms
from .twin import named_weights, own_weights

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
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    replaced = "forward" in vars(module) and "_original_forward" not in vars(module)
    return not replaced and all(getattr(hook, "__module__", "").startswith(_HARMLESS_HOOKS) for hook in hooks)


def has_stock_layers(model: Any) -> bool:
    """Whether all is as transformers made it, apart from what lies within the projections."""
    family = model.config.model_type
    return type(model).__name__ == f"{FAMILIES.get(family)}ForCausalLM" and all(
        _is_untouched(module, family)
        for path, module in model.named_modules()
        if not any(part.endswith(_PROJECTIONS) for part in path.split("."))
    )


def changed_module(model: Any) -> str | None:
    """The first module that is neither as transformers made it nor a plain LoRA layer."""
    skipped: tuple[str, ...] = ()
    for path, module in model.named_modules():
        if _is_plain_lora(module):
            skipped += (f"{path}.",)
        elif not path.startswith(skipped) and not _is_untouched(module, model.config.model_type):
            return f"{path or 'the model'} ({type(module).__name__})"
    return None


def _is_plain_lora(module: Any) -> bool:
    return (
        (type(module).__module__, type(module).__name__) == ("peft.tuners.lora.layer", "Linear")
        and type(module.base_layer) is nn.Linear
        and not module.lora_variant
        and not any(module.lora_bias.values())
        and not (module.merged and module.disable_adapters)
        and all(map(_has_no_hook, module.modules()))
    )


def split_adapters(model: Any, overlay: dict[str, Tensor]) -> dict[str, tuple[Tensor, Terms]]:
    """Each tensor by its checkpoint name, with the (down, up, scale) of each LoRA adapter that acts on it now."""
    weights = dict(named_weights(model))
    tied = {id(weights[name]): tensor for name, tensor in overlay.items()}
    weights = {name: overlay.get(name, tied.get(id(tensor), tensor)) for name, tensor in weights.items()}
    adapted = {path: module for path, module in model.named_modules() if _is_plain_lora(module)}
    inside = tuple(f"{path}." for path in adapted)
    result: dict[str, tuple[Tensor, Terms]] = {}
    result |= {name: (tensor, []) for name, tensor in weights.items() if not name.startswith(inside)}
    for path, module in adapted.items():
        active = [] if module.merged or module.disable_adapters else module.active_adapters
        terms = [
            (weights[f"{path}.lora_A.{name}.weight"], weights[f"{path}.lora_B.{name}.weight"], module.scaling[name])
            for name in active
            if name in module.lora_A
        ]
        for name, _ in own_weights(module.base_layer):
            result[f"{path}.{name}"] = weights[f"{path}.base_layer.{name}"], terms if name == "weight" else []
    return result
