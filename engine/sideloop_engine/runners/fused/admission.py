"""A source's spec, or the reason why the kernels cannot run it."""

from __future__ import annotations

from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ...errors import UnsupportedError
from ...families.config import DeclinedError
from ...families.registry import describe
from ...families.spec import ModelSpec, Rope
from ...modules.source import Source
from ...modules.stock import changed_module

# "dynamic" starts to rescale only past max_position_embeddings, which is as far as we let it go.
_ROPE_KINDS = ("default", "linear", "llama3", "yarn", "dynamic")
_ROPE_SETTINGS = {
    *("rope_theta", "factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor", "beta_fast"),
    *("beta_slow", "attention_factor", "mscale", "mscale_all_dim", "truncate"),
}


def admit(source: Source) -> ModelSpec:
    """The part that the source's stage runs."""
    config = source.config
    try:
        _check_plain(config)
        _check_ropes(spec := describe(config, config.architectures))
    except DeclinedError as error:
        raise UnsupportedError("fused", f"it does not implement {error}") from None
    if source.model is not None and (module := changed_module(source.model)):
        raise UnsupportedError("fused", f"{module} has been replaced or hooked")
    if source.model is not None and (setting := _edited_setting(source.model, spec)):
        raise UnsupportedError("fused", f"its {setting} is not what its config says")
    return spec.cut(source.stage)


def _check_plain(config: Any) -> None:
    if "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or ()):
        raise DeclinedError("custom model code (auto_map)")
    if getattr(config, "quantization_config", None):
        raise DeclinedError("quantized weights (quantization_config)")


def _check_ropes(spec: ModelSpec) -> None:
    for rope in ropes_of(spec):
        if rope.kind not in _ROPE_KINDS:
            raise DeclinedError(f"rope_type={rope.kind!r}")
        if unknown := dict(rope.settings).keys() - _ROPE_SETTINGS:
            raise DeclinedError(f"the RoPE settings {sorted(unknown)}")


def ropes_of(spec: ModelSpec) -> list[Rope]:
    return list({attention.rope.name: attention.rope for attention in spec.attentions if attention.rope}.values())


def rope_table(rope: Rope, config: Any) -> tuple[torch.Tensor, float]:
    """The frequencies and the scale. In torch, like the model's: at a far position, the last bit of one shows."""
    if rope.kind == "default":
        exponents = torch.arange(0, rope.size, 2, dtype=torch.float32, device="cpu") / rope.size
        return 1.0 / dict(rope.settings)["rope_theta"] ** exponents, 1.0
    frequencies, scale = ROPE_INIT_FUNCTIONS[rope.kind](config)
    return frequencies.to("cpu", torch.float32), float(scale)


def _edited_setting(model: Any, spec: ModelSpec) -> str | None:
    """Modules copy their settings from the config as they are made, and a user may have changed either since."""
    modules = dict(model.named_modules())
    scales = {key: value for key, value in vars(model.config).items() if key.endswith(("_multiplier", "_scaling"))}
    expected: list[tuple[str, dict[str, Any]]] = [(path, scales) for path in modules]
    expected += [(a.name, {"scaling": a.scale, "sliding_window": a.window}) for a in spec.attentions]
    expected += [(norm.name, {"variance_epsilon": norm.epsilon}) for norm in spec.norms]
    for rope in ropes_of(spec):
        wanted, scale = rope_table(rope, model.config)
        own = getattr(modules.get(rope.name), "original_inv_freq" if rope.kind == "dynamic" else "inv_freq", wanted[:0])
        # Casting a model rounds its frequencies too, which a fresh load would not.
        if own.shape != wanted.shape or not torch.allclose(own.to(wanted), wanted, rtol=2**-7, atol=2**-24):
            return "inv_freq"
        expected.append((rope.name, {"attention_scaling": scale}))
    edited = (key for path, own in expected for key, v in own.items() if getattr(modules.get(path), key, v) != v)
    return next(edited, None)
