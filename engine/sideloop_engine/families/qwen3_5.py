"""Qwen3.5: the gated delta rule in most blocks, and gated attention in the rest. Its MoE form has a shared expert."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from .bodies import Body, DeltaNet, Experts
from .config import Config, DeclinedError, Family
from .layers import Linear, Parameter
from .parts import FULL, attention, decoder, gated_experts, layer_types, mlp, norm, rope
from .spec import ModelSpec


def _delta_net(config: Config, name: str) -> DeltaNet:
    key_heads, value_heads, hidden = config.linear_num_key_heads, config.linear_num_value_heads, config.hidden_size
    if value_heads % key_heads:
        raise DeclinedError("linear_num_value_heads that do not divide among linear_num_key_heads")
    values = value_heads * config.linear_value_head_dim
    sizes = {
        "qkv": 2 * key_heads * config.linear_key_head_dim + values,
        "z": values,
        "b": value_heads,
        "a": value_heads,
    }
    return DeltaNet(
        projections=tuple(Linear(f"{name}.in_proj_{x}", hidden, (size,)) for x, size in sizes.items()),
        output=Linear(f"{name}.out_proj", values, (hidden,)),
        key_heads=key_heads,
        value_heads=value_heads,
        key_size=config.linear_key_head_dim,
        value_size=config.linear_value_head_dim,
        taps=Parameter(f"{name}.conv1d.weight", (sizes["qkv"], 1, config.linear_conv_kernel_dim)),
        log_rates=Parameter(f"{name}.A_log", (value_heads,)),
        decay_biases=Parameter(f"{name}.dt_bias", (value_heads,)),
        norm=norm(config, f"{name}.norm", config.linear_value_head_dim),
    )


def _qwen(config: Config, feed_forward: Callable[[str], Body]) -> ModelSpec:
    config.require("hidden_act", "silu", "swish")  # it follows the convolution too
    rotary = partial(rope, partial=True, known=("mrope_section", "mrope_interleaved"))  # images bring their own axes

    def bodies(block: str, kind: str) -> tuple[Body, Body]:
        if kind != FULL:
            return _delta_net(config, f"{block}.linear_attn"), feed_forward(block)
        bias = config.attention_bias
        return attention(
            config, block, bias=bias, qk_norm=True, norm_offset=1.0, rotary=rotary, gated=True
        ), feed_forward(block)

    return decoder(config, layer_types(config, FULL, "linear_attention"), bodies, norm_offset=1.0)


def describe(config: Config) -> ModelSpec:
    return _qwen(config, partial(mlp, config))


def describe_moe(config: Config) -> ModelSpec:
    def mixture(block: str) -> Experts:
        expert = mlp(config, block, size=config.shared_expert_intermediate_size, module="mlp.shared_expert")
        shared = expert, Linear(f"{block}.mlp.shared_expert_gate", config.hidden_size, (1,))
        return gated_experts(
            config, block, config.num_experts, config.moe_intermediate_size, renormalised=True, shared=shared
        )

    return _qwen(config, mixture)


FAMILIES = [
    Family("qwen3_5_text", "Qwen3_5ForCausalLM", describe),
    Family("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", describe_moe),
]
