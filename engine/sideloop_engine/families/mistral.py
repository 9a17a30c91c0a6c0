"""Mistral: Llama without biases, and with one window for every block."""

from __future__ import annotations

from .config import Config, Family
from .parts import FULL, SLIDING, attention, decoder, layer_types, mlp
from .spec import MLP, Attention, ModelSpec


def describe(config: Config) -> ModelSpec:
    def bodies(block: str, kind: str) -> tuple[Attention, MLP]:
        return attention(config, block, window=config.sliding_window), mlp(config, block)

    return decoder(config, layer_types(config, FULL if config.sliding_window is None else SLIDING), bodies)


FAMILIES = [Family("mistral", "MistralForCausalLM", describe)]
