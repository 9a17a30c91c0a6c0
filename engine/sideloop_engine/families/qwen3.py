"""Qwen3: a norm on each head's queries and keys, and a window in some blocks."""

from __future__ import annotations

from .config import Config, Family
from .parts import FULL, SLIDING, attention, decoder, layer_types, mlp
from .spec import MLP, Attention, ModelSpec


def describe(config: Config) -> ModelSpec:
    config.ignore("use_sliding_window", "max_window_layers")  # transformers has turned these into layer_types
    windows = {FULL: None, SLIDING: config.sliding_window}

    def bodies(block: str, kind: str) -> tuple[Attention, MLP]:
        mixer = attention(config, block, bias=config.attention_bias, window=windows[kind], qk_norm=True)
        return mixer, mlp(config, block)

    return decoder(config, layer_types(config, *windows), bodies)


FAMILIES = [Family("qwen3", "Qwen3ForCausalLM", describe)]
