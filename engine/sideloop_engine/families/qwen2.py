"""Qwen2 and Qwen2.5: biases on the queries, keys and values, and a window in some blocks."""

from __future__ import annotations

from .bodies import MLP, Attention
from .config import Config, Family
from .parts import FULL, SLIDING, attention, decoder, layer_types, mlp, window_of
from .spec import ModelSpec


def describe(config: Config) -> ModelSpec:
    config.ignore("use_sliding_window", "max_window_layers")  # transformers has turned these into layer_types

    def bodies(block: str, kind: str) -> tuple[Attention, MLP]:
        return attention(config, block, bias=True, output_bias=False, window=window_of(config, kind)), mlp(
            config, block
        )

    return decoder(config, layer_types(config, FULL, SLIDING), bodies)


FAMILIES = [Family("qwen2", "Qwen2ForCausalLM", describe)]
