"""Qwen2 and Qwen2.5: biases on the queries, keys and values, and a window in some blocks."""

from __future__ import annotations

from .config import Config, Family
from .parts import FULL, SLIDING, attention, decoder, layer_types, mlp
from .spec import MLP, Attention, ModelSpec


def describe(config: Config) -> ModelSpec:
    config.ignore("use_sliding_window", "max_window_layers")  # transformers has turned these into layer_types
    windows = {FULL: None, SLIDING: config.sliding_window}

    def bodies(block: str, kind: str) -> tuple[Attention, MLP]:
        return attention(config, block, bias=True, output_bias=False, window=windows[kind]), mlp(config, block)

    return decoder(config, layer_types(config, *windows), bodies)


FAMILIES = [Family("qwen2", "Qwen2ForCausalLM", describe)]
