"""Mistral: Llama without biases, and with one window for every block. Ministral 3's queries grow with the position."""

from __future__ import annotations

from functools import partial

from .bodies import MLP, Attention
from .config import Config, DeclinedError, Family
from .parts import attention, decoder, mlp, one_layer_type, rope
from .spec import ModelSpec


def describe(config: Config) -> ModelSpec:
    def bodies(block: str, kind: str) -> tuple[Attention, MLP]:
        return attention(config, block, window=config.sliding_window), mlp(config, block)

    return decoder(config, one_layer_type(config), bodies)


def describe_ministral3(config: Config) -> ModelSpec:
    growth = tuple(map(config.rope_parameters.get, ("llama_4_scaling_beta", "original_max_position_embeddings")))
    if None in growth:
        raise DeclinedError("rope_parameters without llama_4_scaling_beta and original_max_position_embeddings")
    rotary = partial(rope, known=("llama_4_scaling_beta", "max_position_embeddings"))

    def bodies(block: str, kind: str) -> tuple[Attention, MLP]:
        return attention(config, block, window=config.sliding_window, rotary=rotary, query_growth=growth), mlp(
            config, block
        )

    return decoder(config, one_layer_type(config), bodies)


FAMILIES = [
    Family("mistral", "MistralForCausalLM", describe),
    Family("ministral3", "Ministral3ForCausalLM", describe_ministral3),
]
