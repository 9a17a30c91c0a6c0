"""A source's spec, or the reason why the kernels cannot run it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from ...checkpoints.nesting import is_in_tower, language_name, quantization_of
from ...checkpoints.quantized.formats import unreadable_setting
from ...errors import LoadError, UnsupportedError
from ...families.bodies import DeltaNet, Experts
from ...families.config import DeclinedError
from ...families.layers import Norm
from ...families.registry import describe, families
from ...families.spec import LayerEmbeddings, ModelSpec, difference
from ...families.wrappers import unwrapped
from ...modules.source import Source
from ...modules.stock import changed_module
from ...protocol.stage import Stage
from .ropes import check_rope, rope_table


def admit(source: Source, runner: str = "fused") -> ModelSpec:
    """The part that the source's stage runs."""
    config = unwrapped(source.config)
    try:
        _check_plain(source)
        spec = describe(config, config.architectures)
        for rope in spec.ropes:
            check_rope(rope)
        _check_cuts(spec, source.stage.of)
    except DeclinedError as error:
        raise UnsupportedError(runner, f"it does not implement {error}") from None
    if source.model is not None and (module := changed_module(source.model, spec)):
        raise UnsupportedError(runner, f"{module} has been replaced or hooked")
    if source.model is not None and (setting := _edited_setting(source.model, config, spec)):
        raise UnsupportedError(runner, f"its {setting} is not what its config says")
    return spec.cut(source.stage)


def readmit(source: Source, loaded: ModelSpec, runner: str) -> ModelSpec:
    """The spec to pack with, whose `tied` may differ. Raises unless the source is still the model that was loaded."""
    if (spec := admit(source, runner)) == loaded:
        return spec
    change = difference(loaded, spec)
    if (spec.linears, spec.head) == (loaded.linears, loaded.head):  # only a setting differs
        raise UnsupportedError(runner, change)
    raise LoadError(f"The new weights are of another model: {change}. Call sideloop.load for a new handle.")


def _check_plain(source: Source) -> None:
    config = source.config
    if own_code := (getattr(config, "auto_map", None) or {}).get("AutoModelForCausalLM"):
        # Phi-3's repositories still hold the code that has since moved into transformers, which prefers its own.
        family = families().get(config.model_type)
        if family is None or own_code.rpartition(".")[2] != family.class_name:
            raise DeclinedError("custom model code (auto_map)")
        if source.trust_remote_code:
            raise DeclinedError(
                "custom model code (auto_map), which this model does without unless trust_remote_code is on"
            )
    if (settings := quantization_of(config)) and (setting := unreadable_setting(settings)):
        raise DeclinedError(f"{setting} in a quantization_config")


def _check_cuts(spec: ModelSpec, num_stages: int) -> None:
    """Every stage checks them all, so that they agree on a runner."""
    for number in range(num_stages):
        attentions = spec.cut(Stage(number, num_stages)).attentions
        if not {a.shares for a in attentions} <= {None, *(a.name for a in attentions)}:
            raise DeclinedError("layers that share keys across the stages of a pipeline")


def _copied_settings(config: Any, spec: ModelSpec) -> Iterator[tuple[str, dict[str, Any]]]:
    """By module, the values of attributes that it may have."""
    for a in spec.attentions:
        yield a.name, {"scaling": a.scale, "sliding_window": a.window, "use_rope": bool(a.rope), "is_causal": True}
        yield a.name, {"attn_logit_softcapping": getattr(config, "attn_logit_softcapping", None)}
    for norm in spec.find(Norm):
        yield norm.name, {"variance_epsilon": norm.epsilon, "eps": norm.epsilon}
    for experts in spec.find(Experts):
        yield experts.router.name, {"top_k": experts.chosen, "norm_topk_prob": experts.renormalised}
        yield experts.name, {"alpha": experts.activation.slope, "limit": experts.activation.limit}
    for net in spec.find(DeltaNet):
        yield net.norm.name, {"activation": "silu"}
    for each in spec.find(LayerEmbeddings):
        yield "model", {"per_layer_input_scale": each.scale, "per_layer_model_projection_scale": each.projection_scale}


def _edited_setting(model: Any, config: Any, spec: ModelSpec) -> str | None:
    """Modules copy their settings from the config as they are made, and a user may have changed either since."""
    modules = {
        (language_name(f"{path}.") or path).rstrip("."): module
        for path, module in model.named_modules()
        if not is_in_tower(f"{path}.")
    }
    scales = {key: value for key, value in vars(config).items() if key.endswith(("_multiplier", "_scaling"))}
    expected = [*((path, scales) for path in modules), *_copied_settings(config, spec)]
    for rope in spec.ropes:
        (wanted, scale), prefix = rope_table(rope, config), f"{rope.layer_type}_" if rope.layer_type else ""
        name = prefix + ("original_inv_freq" if rope.kind in ("dynamic", "longrope") else "inv_freq")
        if not _is_near(getattr(modules.get(rope.name), name, wanted[:0]), wanted):
            return "inv_freq"
        expected.append((rope.name, {f"{prefix}attention_scaling": scale}))
    wanted = torch.tensor(spec.embedding_scale, dtype=torch.float32, device="cpu")
    if not _is_near(getattr(modules.get(spec.embedding.name), "embed_scale", wanted), wanted):
        return "embed_scale"
    edited = (key for path, own in expected for key, v in own.items() if getattr(modules.get(path), key, v) != v)
    return next(edited, None)


def _is_near(own: torch.Tensor, wanted: torch.Tensor) -> bool:
    """Casting a model rounds its buffers too, which a fresh load would not."""
    return own.shape == wanted.shape and torch.allclose(own.to(wanted), wanted, rtol=2**-7, atol=2**-24)
