"""LFM2: gated short convolutions in most blocks, and attention in the rest."""

from __future__ import annotations

from dataclasses import replace

from .bodies import MLP, Attention, ShortConv
from .config import Config, Family
from .layers import Linear, Parameter
from .parts import FULL, attention, decoder, layer_types, norm
from .spec import ModelSpec


def _mlp_size(config: Config) -> int:
    size, factor, multiple = config.intermediate_size, config.block_ffn_dim_multiplier, config.block_multiple_of
    if not config.block_auto_adjust_ff_dim:
        return int(size)
    size = 2 * size // 3
    return int(size if factor is None else -(-int(factor * size) // multiple) * multiple)


def describe(config: Config) -> ModelSpec:
    config.ignore("full_attn_idxs", "rope_parameters")  # transformers has turned the first into layer_types
    hidden, size, width, bias = config.hidden_size, _mlp_size(config), config.conv_L_cache, config.conv_bias

    def convolution(name: str) -> ShortConv:
        return ShortConv(
            projections=(Linear(f"{name}.in_proj", hidden, (hidden,) * 3, bias),),
            output=Linear(f"{name}.out_proj", hidden, (hidden,), bias),
            taps=Parameter(f"{name}.conv.weight", (hidden, 1, width)),
            bias=Parameter(f"{name}.conv.bias", (hidden,)) if bias else None,
        )

    def renamed(mixer: Attention) -> Attention:
        norms = tuple(norm(config, f"{mixer.name}.{x}_layernorm", mixer.head_size) for x in "qk")
        return replace(mixer, output=replace(mixer.output, name=f"{mixer.name}.out_proj"), head_norms=norms)

    def bodies(block: str, kind: str) -> tuple[Attention | ShortConv, MLP]:
        projections = tuple(Linear(f"{block}.feed_forward.{name}", hidden, (size,)) for name in ("w1", "w3"))
        feed_forward = MLP(projections, Linear(f"{block}.feed_forward.w2", size, (hidden,)))
        return renamed(attention(config, block)) if kind == FULL else convolution(f"{block}.conv"), feed_forward

    norms = (("operator_norm", None), ("ffn_norm", None))
    return decoder(config, layer_types(config, FULL, "conv"), bodies, norms=norms, final_norm="model.embedding_norm")


FAMILIES = [Family("lfm2", "Lfm2ForCausalLM", describe)]
