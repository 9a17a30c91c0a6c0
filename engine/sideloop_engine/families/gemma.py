"""Gemma 2 and 3: norms around each body with gains of 1 + w, scaled embeddings, windows and soft caps."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from .bodies import MLP, Attention
from .config import Config, Family
from .parts import AROUND, FULL, SLIDING, attention, decoder, layer_types, mlp, rope, window_of
from .spec import ModelSpec


def _gemma(config: Config, settings_for: Callable[[str], dict[str, Any]]) -> ModelSpec:
    config.require("use_bidirectional_attention", None, False)
    common = {"bias": config.attention_bias, "scale": config.query_pre_attn_scalar**-0.5}

    def bodies(block: str, kind: str) -> tuple[Attention, MLP]:
        return attention(config, block, window=window_of(config, kind), **common, **settings_for(kind)), mlp(
            config, block
        )

    return decoder(
        config,
        layer_types(config, FULL, SLIDING),
        bodies,
        norms=AROUND,
        norm_offset=1.0,
        embedding_scale=config.hidden_size**0.5,
        scales_images=False,
        logit_cap=config.final_logit_softcapping,
    )


def describe_2(config: Config) -> ModelSpec:
    return _gemma(config, lambda kind: {"softcap": config.attn_logit_softcapping})


def describe_3(config: Config) -> ModelSpec:
    config.ignore("attn_logit_softcapping")  # its attention never applies this
    return _gemma(config, lambda kind: {"qk_norm": True, "norm_offset": 1.0, "rotary": partial(rope, layer_type=kind)})


FAMILIES = [Family("gemma2", "Gemma2ForCausalLM", describe_2), Family("gemma3_text", "Gemma3ForCausalLM", describe_3)]
