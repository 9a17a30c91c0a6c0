"""What the kernels need to know of a config, and the reasons to decline one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from sideloop_kernels.cpu.attention import Heads

from ...errors import UnsupportedError
from ...families.lengths import Lengths, read_lengths
from ...modules.source import Source
from ...modules.stock import FAMILIES, changed_module
from ...protocol.checks import brief
from ...protocol.stage import Stage

# "dynamic" starts to rescale only past max_position_embeddings, which is as far as we let it go.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "dynamic")
_ROPE_KEYS = {
    *("rope_type", "type", "rope_theta", "factor", "partial_rotary_factor", "original_max_position_embeddings"),
    *("low_freq_factor", "high_freq_factor", "beta_fast", "beta_slow", "attention_factor", "mscale", "mscale_all_dim"),
    *("truncate", "finetuned"),
}


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    heads: Heads
    windows: tuple[int | None, ...]  # one for each layer
    epsilon: float
    biased: frozenset[str]  # the projections that have a bias
    has_qk_norm: bool
    tied_embeddings: bool
    rope_frequencies: NDArray[np.float32]
    rope_scale: float
    lengths: Lengths
    stage: Stage

    @property
    def layers(self) -> range:
        """Those of this stage."""
        return self.stage.layers(len(self.windows), self.vocab_size * self.hidden_size / self.layer_weights)

    @property
    def layer_weights(self) -> int:
        return self.hidden_size * (2 * (self.heads.count + self.heads.kv_count) * self.heads.size + 3 * self.mlp_size)

    def difference(self, other: Architecture) -> str | None:
        """Tied or not, embeddings need the same kernels and cache."""
        for name, value in vars(self).items():
            if name != "tied_embeddings" and not np.array_equal(value, vars(other)[name]):
                return f"{name} is {brief(vars(other)[name])}, and was {brief(value)}"
        return None

    @property
    def bytes_per_token(self) -> int:
        return len(self.layers) * 2 * self.heads.kv_count * self.heads.size * 4


def describe_architecture(source: Source) -> Architecture:
    config = source.config
    if obstacle := _obstacle(config):
        raise UnsupportedError("fused", f"it does not implement {obstacle}")
    if source.model is not None and (module := changed_module(source.model)):
        raise UnsupportedError("fused", f"{module} has been replaced or hooked")
    frequencies, scale = _rope(config)
    model = Architecture(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        heads=Heads(config.num_attention_heads, config.num_key_value_heads, _head_size(config)),
        windows=_windows(config),
        epsilon=config.rms_norm_eps,
        biased=_biased(config),
        has_qk_norm=config.model_type == "qwen3",
        tied_embeddings=config.tie_word_embeddings,
        rope_frequencies=frequencies,
        rope_scale=scale,
        lengths=read_lengths(config),
        stage=source.stage,
    )
    if source.model is not None and (setting := _edited_setting(source.model.model, model)):
        raise UnsupportedError("fused", f"its {setting} is not what its config says")
    return model


def _edited_setting(live: Any, model: Architecture) -> str | None:
    rope, attentions = live.rotary_emb, [layer.self_attn for layer in live.layers]
    frequencies = rope.original_inv_freq if rope.rope_type == "dynamic" else rope.inv_freq
    # Casting a model rounds its frequencies too, which a fresh load would not.
    expected = torch.tensor(model.rope_frequencies, device="cpu")
    tolerance = 2**-7 * expected + 2**-24
    windows = [
        getattr(attention, "sliding_window", window)
        for attention, window in zip(attentions, model.windows, strict=False)
    ]
    edits = {
        "inv_freq": frequencies.shape != expected.shape
        or bool(((frequencies.cpu() - expected).abs() > tolerance).any()),
        "attention_scaling": rope.attention_scaling != model.rope_scale,
        "scaling": any(attention.scaling != model.heads.size**-0.5 for attention in attentions),
        "sliding_window": windows != list(model.windows[: len(windows)]),
        "variance_epsilon": any(getattr(m, "variance_epsilon", model.epsilon) != model.epsilon for m in live.modules()),
    }
    return next((setting for setting, edited in edits.items() if edited), None)


def _obstacle(config: Any) -> str | None:
    if config.model_type not in FAMILIES:
        return f"model_type={config.model_type!r}"
    family = FAMILIES[config.model_type]
    rope = config.rope_parameters
    layer_types = set(getattr(config, "layer_types", None) or ())
    known_layer_types = {"full_attention", "sliding_attention"} if family.startswith("Qwen") else {"full_attention"}
    if family == "Mistral" and config.sliding_window is not None:
        known_layer_types = {"sliding_attention"}
    obstacles = {
        f"architectures={config.architectures}": any(
            name.lower() != f"{family}ForCausalLM".lower() for name in config.architectures or ()
        ),
        "custom model code (auto_map)": "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or ()),
        "quantized weights (quantization_config)": getattr(config, "quantization_config", None),
        f"hidden_act={config.hidden_act!r}": config.hidden_act not in ("silu", "swish"),
        f"rope_type={rope.get('rope_type')!r}": rope.get("rope_type") not in _ROPE_TYPES,
        "partial_rotary_factor": rope.get("partial_rotary_factor") not in (None, 1),
        "rope_interleaved": getattr(config, "rope_interleaved", False),
        "is_causal=False": getattr(config, "is_causal", True) is False,
        "per_layer_config": config.to_dict().get("per_layer_config"),
        "dual_chunk_attention_config": getattr(config, "dual_chunk_attention_config", None),
        f"the RoPE settings {sorted(rope.keys() - _ROPE_KEYS)}": rope.keys() - _ROPE_KEYS,
        "a sliding_window below 1": any(window is not None and window < 1 for window in _windows(config)),
        "attention_chunk_size": getattr(config, "attention_chunk_size", None),
        f"sliding_window in a {family} model": family == "Llama" and getattr(config, "sliding_window", None),
        f"layer_types={sorted(layer_types)} in a {family} model": layer_types - known_layer_types,
        f"an odd head_dim ({_head_size(config)})": _head_size(config) % 2,
        "attention heads that do not divide among num_key_value_heads": (
            config.num_attention_heads % config.num_key_value_heads
        ),
    }
    return next((obstacle for obstacle, applies in obstacles.items() if applies), None)


def _head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def _windows(config: Any) -> tuple[int | None, ...]:
    if config.model_type in ("qwen2", "qwen3"):
        return tuple(config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types)
    return (getattr(config, "sliding_window", None),) * int(config.num_hidden_layers)


def _biased(config: Any) -> frozenset[str]:
    family = config.model_type
    biased = {"q_proj", "k_proj", "v_proj"} if family == "qwen2" else set()
    if family in ("llama", "qwen3") and config.attention_bias:
        biased |= {"q_proj", "k_proj", "v_proj", "o_proj"}
    if family == "llama" and config.mlp_bias:
        biased |= {"gate_proj", "up_proj", "down_proj"}
    return frozenset(biased)


def _rope(config: Any) -> tuple[NDArray[np.float32], float]:
    # In torch, like the model: at a far position, the last bit of a frequency shows in the logits.
    rope, size = config.rope_parameters, _head_size(config)
    if rope["rope_type"] == "default":
        exponents = torch.arange(0, size, 2, dtype=torch.float32, device="cpu") / size
        frequencies, scale = 1.0 / rope["rope_theta"] ** exponents, 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    return np.array(frequencies.tolist(), np.float32), float(scale)
