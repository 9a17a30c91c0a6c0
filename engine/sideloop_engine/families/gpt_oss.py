"""gpt-oss: attention sinks, a window in every other block, and experts with biases and a clamped activation."""

from __future__ import annotations

from .bodies import Attention, Experts
from .config import Config, Family
from .layers import Activation, Linear, Parameter
from .parts import FULL, SLIDING, attention, decoder, experts, layer_types, window_of
from .spec import ModelSpec

_USUAL = {"swiglu_alpha": 1.702, "swiglu_limit": 7.0}  # older releases of transformers have these fixed


def describe(config: Config) -> ModelSpec:
    config.ignore("hidden_act")  # the experts have their own
    slope, limit = (getattr(config, key) if config.has(key) else usual for key, usual in _USUAL.items())

    def bodies(block: str, kind: str) -> tuple[Attention, Experts]:
        sinks = Parameter(f"{block}.self_attn.sinks", (config.num_attention_heads,))
        return attention(
            config, block, bias=config.attention_bias, window=window_of(config, kind), sinks=sinks
        ), experts(
            f"{block}.mlp.experts",
            Linear(f"{block}.mlp.router", config.hidden_size, (config.num_local_experts,), bias=True),
            config.num_experts_per_tok,
            config.intermediate_size,
            renormalised=True,
            activation=Activation(slope=slope, shift=1.0, limit=limit),
            bias=True,
            transposed=True,
        )

    return decoder(config, layer_types(config, FULL, SLIDING), bodies)


FAMILIES = [Family("gpt_oss", "GptOssForCausalLM", describe)]
