"""From a GGUF file's settings to a config.json, for each architecture that a family serves.

What a file leaves unsaid is as llama.cpp assumes it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ...errors import LoadError
from ...protocol.checks import brief
from .header import GgufFile
from .tensors import matrix_of

Settings = dict[str, Any]
_FULL, _SLIDING = "full_attention", "sliding_attention"
_REQUIRED: Any = object()
_MOST_COUNT = 2**31


class _Reader:
    """Keys are given without the architecture's name in front."""

    def __init__(self, file: GgufFile) -> None:
        self.file = file
        self.layers = self.count("block_count") - self.count("nextn_predict_layers", 0)
        if not 0 < self.layers <= len(file.entries):
            raise LoadError(
                f"{file.path} is damaged: it counts {self.layers:,} blocks, and has {len(file.entries)} tensors."
            )
        self.hidden, self.heads = self.count("embedding_length"), max(self.each("attention.head_count"))
        self.head_size = self.count("attention.key_length", self.hidden // max(1, self.heads))

    def get(self, key: str, default: Any = _REQUIRED, accepts: Callable[[Any], bool] = lambda _: True) -> Any:
        value = self.file.settings.get(name := f"{self.file.architecture}.{key}", default)
        if value is _REQUIRED:
            raise LoadError(f"{self.file.path} lacks the setting {name}.")
        if value is not default and not accepts(value):
            raise LoadError(f"{self.file.path} is damaged: its {name} is {brief(value)}.")
        return value

    def count(self, key: str, default: Any = _REQUIRED) -> Any:
        return self.get(key, default, _is_count)

    def number(self, key: str, default: Any = _REQUIRED) -> Any:
        return self.get(key, default, lambda value: isinstance(value, int | float) and 0 <= value < math.inf)

    def each(self, key: str, default: Any = _REQUIRED) -> list[int]:
        """For each block."""
        value = self.get(key, default, lambda v: _is_count(v) or (len(v) >= self.layers and all(map(_is_count, v))))
        return value[: self.layers] if isinstance(value, list) else [value] * self.layers

    def has(self, tensor: str) -> bool:
        return tensor in self.file.entries

    def vector(self, tensor: str) -> list[float]:
        return list(matrix_of(self.file.entries[tensor], range(1)).floats()[0].tolist())

    def windows(self, period: int, default: int = 0) -> Settings:
        window, pattern = (
            self.count("attention.sliding_window", default),
            self.get("attention.sliding_window_pattern", period),
        )
        if not isinstance(pattern, list):
            pattern = [not pattern or (index + 1) % pattern for index in range(self.layers)]
        kinds = [_SLIDING if window and slides else _FULL for slides in pattern[: self.layers]]
        return {"layer_types": kinds} | ({"sliding_window": window} if window else {})

    def rotated_share(self) -> Settings:
        size = self.get("rope.dimension_count", self.head_size, lambda size: 0 < size <= self.head_size)
        return {} if size == self.head_size else {"partial_rotary_factor": math.nextafter(size / self.head_size, 1)}

    def plain_rope(self, key: str = "rope.freq_base") -> Settings:
        return {"rope_type": "default", "rope_theta": self.number(key, 0) or 10_000.0}

    def rope(self) -> Settings:
        rope, kind = self.plain_rope() | self.rotated_share(), self.get("rope.scaling.type", "linear")
        factor = self.number("rope.scaling.factor", self.number("rope.scale_linear", 0))
        trained = {
            "original_max_position_embeddings": self.count("rope.scaling.original_context_length", 0)
            or self.count("context_length")
        }
        if self.has("rope_factors_long.weight"):
            factors = {f"{x}_factor": self.vector(f"rope_factors_{x}.weight") for x in ("short", "long")}
            scale = {"attention_factor": self.number("rope.scaling.attn_factor", 1.0)}
            return rope | {"rope_type": "longrope", "factor": 1.0} | factors | scale | trained
        if self.has(
            "rope_freqs.weight"
        ):  # a divisor for each frequency, which is all that is left of Llama 3's settings
            factors = dict.fromkeys(("short_factor", "long_factor"), self.vector("rope_freqs.weight"))
            whole = {"original_max_position_embeddings": self.count("context_length")}
            return rope | {"rope_type": "longrope", "factor": 1.0, "attention_factor": 1.0} | factors | whole
        if kind == "none" or not factor:
            return rope
        if kind == "yarn":
            keys = {"beta_fast": "beta_fast", "beta_slow": "beta_slow", "attention_factor": "attn_factor"}
            rope |= {name: value for name, key in keys.items() if (value := self.number(f"rope.scaling.yarn_{key}", 0))}
            if multiplier := self.number("rope.scaling.yarn_log_multiplier", 0):
                rope |= {"mscale": 1.0, "mscale_all_dim": multiplier}
            rope |= trained | {"truncate": self.get("rope.scaling.yarn_truncate", self.file.architecture != "gpt-oss")}
        return rope | {"rope_type": kind, "factor": factor}

    def experts(self, count: str = "num_experts", chosen: str = "num_experts_per_tok") -> Settings:
        return {count: self.count("expert_count"), chosen: self.count("expert_used_count")}

    def expert_size(self) -> int:
        return max(self.each("expert_feed_forward_length"))

    def biases(self) -> Settings:
        return {"attention_bias": self.has("blk.0.attn_output.bias"), "mlp_bias": self.has("blk.0.ffn_down.bias")}


def _is_count(value: object) -> bool:
    return isinstance(value, int) and 0 <= value < _MOST_COUNT


def _llama(file: _Reader) -> Settings:
    if file.count("expert_count", 0):
        return {"model_type": "mixtral", **file.experts("num_local_experts")}
    if file.has("blk.0.attn_q.bias") and not file.has("blk.0.attn_output.bias"):
        return {"model_type": "qwen2"}
    return {"model_type": "llama", **file.biases()}


def _mistral3(file: _Reader) -> Settings:
    if not (growth := file.number("attention.temperature_scale", 0)):
        return _llama(file)
    return {"model_type": "ministral3", "rope_parameters": file.rope() | {"llama_4_scaling_beta": growth}}


def _smollm3(file: _Reader) -> Settings:
    rotates = file.each("attention.rope_pattern", [(index + 1) % 4 != 0 for index in range(file.layers)])
    return {"model_type": "smollm3", "no_rope_layers": list(map(int, rotates)), **file.biases()}


def _granite(file: _Reader) -> Settings:
    settings = file.biases() | {
        "embedding_multiplier": file.number("embedding_scale", 0) or 1.0,
        "attention_multiplier": file.number("attention.scale", 0) or file.head_size**-0.5,
        "residual_multiplier": file.number("residual_scale", 0) or 1.0,
        "logits_scaling": file.number("logit_scale"),
    }
    if file.count("expert_count", 0):
        return settings | {"model_type": "granitemoe", **file.experts("num_local_experts")}
    if file.get("ssm.conv_kernel", None) is None:
        return settings | {"model_type": "granite"}
    return settings | {  # Granite 4, whose adapters name other modules
        "model_type": "granitemoehybrid",
        "layer_types": ["attention"] * file.layers,
        "num_local_experts": 0,
        "mamba_n_heads": 1,
        "shared_intermediate_size": file.count("expert_shared_feed_forward_length"),
        "position_embedding_type": "rope" if file.get("rope.scaling.finetuned", True) else "nope",
    }


def _qwen3_moe(file: _Reader) -> Settings:
    sizes = {"moe_intermediate_size": file.expert_size()}
    return {"model_type": "qwen3_moe", "norm_topk_prob": True, **sizes, **file.experts(), **file.biases()}


def _qwen3_5(file: _Reader) -> Settings:
    value_heads = file.count("ssm.time_step_rank")
    settings = {
        "model_type": "qwen3_5_text",
        "layer_types": ["linear_attention" if file.has(f"blk.{i}.ssm_a") else _FULL for i in range(file.layers)],
        "linear_conv_kernel_dim": file.count("ssm.conv_kernel"),
        "linear_key_head_dim": file.count("ssm.state_size"),
        "linear_num_key_heads": file.count("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": file.count("ssm.inner_size") // value_heads,
        "rope_parameters": {"partial_rotary_factor": 1.0, "mrope_section": file.get("rope.dimension_sections")[:3]}
        | file.rope(),
    }
    if not file.count("expert_count", 0):
        return settings
    shared = {"shared_expert_intermediate_size": file.count("expert_shared_feed_forward_length")}
    return (
        settings
        | {"model_type": "qwen3_5_moe_text", "moe_intermediate_size": file.expert_size()}
        | shared
        | file.experts()
    )


def _gemma(file: _Reader, blocks_in_27b: int) -> Settings:
    scalar = file.hidden // file.heads if file.layers == blocks_in_27b else file.head_size
    return {
        "query_pre_attn_scalar": scalar,
        "final_logit_softcapping": file.number("final_logit_softcapping", 0) or None,
    }


def _gemma2(file: _Reader) -> Settings:
    cap = {"attn_logit_softcapping": file.number("attn_logit_softcapping", 50.0)}
    return {"model_type": "gemma2", **_gemma(file, 46), **cap, **file.windows(2, 4096)}


def _gemma3(file: _Reader) -> Settings:
    ropes = {_FULL: file.rope(), _SLIDING: file.plain_rope("rope.freq_base_swa")}
    return {"model_type": "gemma3_text", "rope_parameters": ropes, **_gemma(file, 62), **file.windows(6)}


def _gemma4(file: _Reader) -> Settings:
    windows, sizes, divisors = file.windows(6), file.each("feed_forward_length"), file.vector("rope_freqs.weight")
    kv_heads = dict(zip(windows["layer_types"], file.each("attention.head_count_kv"), strict=True))
    share = {"rope_type": "proportional", "partial_rotary_factor": (divisors.count(1) + 0.25) / len(divisors)}
    settings = windows | {
        "model_type": "gemma4_text",
        "head_dim": file.count("attention.key_length_swa"),
        "global_head_dim": file.head_size,
        "num_key_value_heads": kv_heads.get(_SLIDING, kv_heads[_FULL]),
        "num_global_key_value_heads": kv_heads[_FULL],
        "attention_k_eq_v": not {f"blk.{windows['layer_types'].index(_FULL)}.attn_{x}.weight" for x in ("v", "qkv")}
        & file.file.entries.keys(),
        "num_kv_shared_layers": file.count("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": sizes[-1] > sizes[0],
        "hidden_size_per_layer_input": file.count("embedding_length_per_layer_input", 0),
        "final_logit_softcapping": file.number("final_logit_softcapping", 0) or None,
        "rope_parameters": {_FULL: file.plain_rope() | share, _SLIDING: file.plain_rope("rope.freq_base_swa")},
    }
    if table := file.file.entries.get("per_layer_token_embd.weight"):
        settings["vocab_size_per_layer_input"] = table.num_rows
    if file.count("expert_count", 0):
        settings |= {
            "enable_moe_block": True,
            "moe_intermediate_size": file.expert_size(),
            **file.experts(chosen="top_k_experts"),
        }
    return settings


def _phi3(file: _Reader) -> Settings:
    trained = file.count("rope.scaling.original_context_length", 0) or file.count("context_length")
    window = file.count("attention.sliding_window", 0) or None
    return {"model_type": "phi3", "original_max_position_embeddings": trained, "sliding_window": window}


def _olmo(file: _Reader) -> Settings:
    if not file.count("attention.sliding_window", 0):
        return {"model_type": "olmo2"}
    return {
        "model_type": "olmo3",
        "rope_parameters": {_FULL: file.rope(), _SLIDING: file.plain_rope()},
        **file.windows(4),
    }


def _gpt_oss(file: _Reader) -> Settings:
    sizes = {"intermediate_size": file.expert_size(), **file.experts("num_local_experts")}
    return {"model_type": "gpt_oss", **sizes, **file.windows(2), **file.biases()}


def _lfm2(file: _Reader) -> Settings:
    return {
        "model_type": "lfm2",
        "layer_types": [_FULL if count else "conv" for count in file.each("attention.head_count_kv")],
        "block_auto_adjust_ff_dim": False,
        "norm_eps": file.number("attention.layer_norm_rms_epsilon"),
        "conv_L_cache": file.count("shortconv.l_cache"),
        "conv_bias": any(name.endswith("shortconv.in_proj.bias") for name in file.file.entries),
    }


ARCHITECTURES: dict[str, Callable[[_Reader], Settings]] = {
    "llama": _llama,
    "mistral3": _mistral3,
    "smollm3": _smollm3,
    "granite": _granite,
    "granitemoe": _granite,
    "qwen2": lambda file: {"model_type": "qwen2"},
    "qwen2vl": lambda file: {"model_type": "qwen2"},
    "qwen3": lambda file: {"model_type": "qwen3", **file.biases()},
    "qwen3moe": _qwen3_moe,
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "phi3": _phi3,
    "olmo2": _olmo,
    "olmoe": lambda file: {"model_type": "olmoe", "norm_topk_prob": False, **file.experts()},
    "gpt-oss": _gpt_oss,
    "lfm2": _lfm2,
}


def config_settings(file: GgufFile) -> Settings:
    reader = _Reader(file)
    if not reader.has("token_embd.weight"):
        raise LoadError(f"{file.path} lacks the tensor token_embd.weight.")
    common = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")) | {
        "vocab_size": file.entries["token_embd.weight"].num_rows,
        "hidden_size": reader.hidden,
        "intermediate_size": reader.each("feed_forward_length", 0)[0],
        "num_hidden_layers": reader.layers,
        "num_attention_heads": reader.heads,
        "num_key_value_heads": max(reader.each("attention.head_count_kv", reader.heads)),
        "head_dim": reader.head_size,
        "rms_norm_eps": reader.number("attention.layer_norm_rms_epsilon"),
        "max_position_embeddings": reader.count("context_length"),
        "tie_word_embeddings": not reader.has("output.weight"),
        "rope_parameters": reader.rope(),
    }
    return common | ARCHITECTURES[file.architecture](reader)
