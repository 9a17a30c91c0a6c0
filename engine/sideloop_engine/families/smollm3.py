"""SmolLM3: Llama with no rotary positions in some blocks."""

from __future__ import annotations

from .bodies import MLP, Attention
from .config import Config, Family
from .parts import FULL, SLIDING, attention, decoder, index_of, layer_types, mlp, rope, window_of
from .spec import ModelSpec


def describe(config: Config) -> ModelSpec:
    config.ignore("use_sliding_window", "no_rope_layer_interval", "rope_parameters")  # some blocks use the last

    def bodies(block: str, kind: str) -> tuple[Attention, MLP]:
        rotary = rope if config.no_rope_layers[index_of(block)] else None  # despite its name, 1 means that it has them
        mixer = attention(config, block, bias=config.attention_bias, window=window_of(config, kind), rotary=rotary)
        return mixer, mlp(config, block, bias=config.mlp_bias)

    return decoder(config, layer_types(config, FULL, SLIDING), bodies)


FAMILIES = [Family("smollm3", "SmolLM3ForCausalLM", describe)]
