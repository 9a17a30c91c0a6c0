"""Llama, and the many models that are saved as one, such as SmolLM2."""

from __future__ import annotations

from .bodies import MLP, Attention
from .config import Config, Family
from .parts import FULL, attention, decoder, layer_types, mlp
from .spec import ModelSpec


def describe(config: Config) -> ModelSpec:
    def bodies(block: str, kind: str) -> tuple[Attention, MLP]:
        return attention(config, block, bias=config.attention_bias), mlp(config, block, bias=config.mlp_bias)

    return decoder(config, layer_types(config, FULL), bodies)


FAMILIES = [Family("llama", "LlamaForCausalLM", describe)]
