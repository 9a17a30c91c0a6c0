"""Qwen3: a norm on each head's queries and keys, and a window in some blocks. Qwen3-MoE has experts."""

from __future__ import annotations

from .bodies import MLP, Attention, Experts
from .config import Config, Family
from .parts import (
    FULL,
    SLIDING,
    attention,
    decoder,
    gated_experts,
    index_of,
    layer_types,
    mlp,
    one_layer_type,
    window_of,
)
from .spec import ModelSpec


def describe(config: Config) -> ModelSpec:
    config.ignore("use_sliding_window", "max_window_layers")  # transformers has turned these into layer_types

    def bodies(block: str, kind: str) -> tuple[Attention, MLP]:
        mixer = attention(config, block, bias=config.attention_bias, window=window_of(config, kind), qk_norm=True)
        return mixer, mlp(config, block)

    return decoder(config, layer_types(config, FULL, SLIDING), bodies)


def describe_moe(config: Config) -> ModelSpec:
    config.ignore("use_sliding_window", "intermediate_size", "moe_intermediate_size")  # for blocks that it may lack
    count, dense, step = config.num_experts, config.mlp_only_layers, config.decoder_sparse_step

    def bodies(block: str, kind: str) -> tuple[Attention, MLP | Experts]:
        mixer = attention(config, block, bias=config.attention_bias, window=config.sliding_window, qk_norm=True)
        if not count or index_of(block) in dense or (index_of(block) + 1) % step:
            return mixer, mlp(config, block)
        return mixer, gated_experts(
            config, block, count, config.moe_intermediate_size, renormalised=config.norm_topk_prob
        )

    return decoder(config, one_layer_type(config), bodies)


FAMILIES = [Family("qwen3", "Qwen3ForCausalLM", describe), Family("qwen3_moe", "Qwen3MoeForCausalLM", describe_moe)]
