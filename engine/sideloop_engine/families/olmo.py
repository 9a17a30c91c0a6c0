"""OLMo 2 and 3, with norms after each body, and OLMoE. All norm their queries and keys over all heads at once."""

from __future__ import annotations

from functools import partial

from .bodies import MLP, Attention, Experts
from .config import Config, Family
from .parts import (
    AFTER,
    FULL,
    SLIDING,
    attention,
    decoder,
    gated_experts,
    layer_types,
    mlp,
    rope,
    window_of,
    with_slice_norms,
)
from .spec import ModelSpec


def describe_2(config: Config) -> ModelSpec:
    def bodies(block: str, kind: str) -> tuple[Attention, MLP]:
        return with_slice_norms(config, attention(config, block, bias=config.attention_bias)), mlp(config, block)

    return decoder(config, layer_types(config, FULL), bodies, norms=AFTER)


def describe_3(config: Config) -> ModelSpec:
    def bodies(block: str, kind: str) -> tuple[Attention, MLP]:
        rotary = partial(rope, layer_type=kind)
        mixer = attention(config, block, bias=config.attention_bias, window=window_of(config, kind), rotary=rotary)
        return with_slice_norms(config, mixer), mlp(config, block)

    return decoder(config, layer_types(config, FULL, SLIDING), bodies, norms=AFTER)


def describe_moe(config: Config) -> ModelSpec:
    def bodies(block: str, kind: str) -> tuple[Attention, Experts]:
        mixer = with_slice_norms(config, attention(config, block, bias=config.attention_bias))
        count, size = config.num_experts, config.intermediate_size
        return mixer, gated_experts(config, block, count, size, renormalised=config.norm_topk_prob)

    return decoder(config, layer_types(config, FULL), bodies)


FAMILIES = [
    Family("olmo2", "Olmo2ForCausalLM", describe_2),
    Family("olmo3", "Olmo3ForCausalLM", describe_3),
    Family("olmoe", "OlmoeForCausalLM", describe_moe),
]
