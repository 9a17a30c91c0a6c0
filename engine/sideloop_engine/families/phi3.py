"""Phi-3 and Phi-4: one tensor for the queries, keys and values, one for the gate and up, and partial rotation."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from .bodies import MLP, Attention
from .config import Config, Family
from .layers import Linear
from .parts import attention, decoder, mlp, one_layer_type, rope
from .spec import ModelSpec


def describe(config: Config) -> ModelSpec:
    config.ignore("original_max_position_embeddings")  # transformers has copied it into rope_parameters

    def joined(name: str, body: Attention | MLP) -> tuple[Linear]:
        return (Linear(name, config.hidden_size, tuple(linear.outputs for linear in body.projections)),)

    def bodies(block: str, kind: str) -> tuple[Attention, MLP]:
        mixer = attention(config, block, window=config.sliding_window, rotary=partial(rope, partial=True))
        feed_forward = mlp(config, block)
        return (
            replace(mixer, projections=joined(f"{mixer.name}.qkv_proj", mixer)),
            replace(feed_forward, projections=joined(f"{block}.mlp.gate_up_proj", feed_forward)),
        )

    return decoder(config, one_layer_type(config), bodies)


FAMILIES = [Family("phi3", "Phi3ForCausalLM", describe)]
