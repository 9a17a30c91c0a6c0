"""The parts that most families share, under transformers' usual names and config keys."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from .bodies import MLP, Attention, Body, Branch, Experts
from .config import Config, DeclinedError
from .layers import GELU_TANH, SILU, Activation, Linear, Norm, Parameter, Rope
from .lengths import read_lengths
from .spec import Block, ModelSpec

FULL, SLIDING = "full_attention", "sliding_attention"

# The names of the norms before and after the mixer, and before and after the feed-forward.
NormNames = tuple[tuple[str | None, str | None], ...]
BEFORE: NormNames = (("input_layernorm", None), ("post_attention_layernorm", None))
AFTER: NormNames = ((None, "post_attention_layernorm"), (None, "post_feedforward_layernorm"))
AROUND: NormNames = (
    ("input_layernorm", "post_attention_layernorm"),
    ("pre_feedforward_layernorm", "post_feedforward_layernorm"),
)
_ACTIVATIONS = {"silu": SILU, "swish": SILU, "gelu_pytorch_tanh": GELU_TANH}


def index_of(block: str) -> int:
    return int(block.rpartition(".")[2])


def norm(config: Config, name: str, size: int | None = None, offset: float = 0.0) -> Norm:
    size, epsilon = size or config.hidden_size, config.rms_norm_eps if config.has("rms_norm_eps") else config.norm_eps
    return Norm(name, size, epsilon, Parameter(f"{name}.weight", (size,)), offset)


def layer_types(config: Config, *implemented: str) -> list[str]:
    """Each block's kind. A config that lists none has the first of those implemented."""
    kinds = getattr(config, "layer_types", None) or [implemented[0]] * config.num_hidden_layers
    if not set(kinds) <= set(implemented):
        raise DeclinedError(f"layer_types={sorted(set(kinds))}")
    return list(kinds)


def one_layer_type(config: Config) -> list[str]:
    """For a family whose window, if it has one, is in every block."""
    return layer_types(config, FULL if config.sliding_window is None else SLIDING)


def window_of(config: Config, kind: str) -> int | None:
    window: int | None = config.sliding_window
    return window if kind == SLIDING else None


def rope(
    config: Config, head_size: int, layer_type: str | None = None, *, partial: bool = False, known: Sequence[str] = ()
) -> Rope:
    """`partial` says that the family's code can rotate part of a head, and `known` are settings that it sees to."""
    given = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    settings = {key: value for key, value in given.items() if key not in ("type", "finetuned", *known)}
    kind, share = settings.pop("rope_type"), settings.pop("partial_rotary_factor", None) or 1
    if kind == "proportional":  # the frequencies past its share are zero
        settings["partial_rotary_factor"], share = share, 1
    if share != 1 and not partial:
        raise DeclinedError("partial_rotary_factor")
    if (size := int(head_size * share)) % 2:
        raise DeclinedError(f"an odd head_dim ({size})")
    frozen = ((key, tuple(value) if isinstance(value, list) else value) for key, value in settings.items())
    return Rope("model.rotary_emb", size, kind, tuple(sorted(frozen)), layer_type)


def attention(
    config: Config,
    block: str,
    *,
    bias: bool = False,
    output_bias: bool | None = None,
    window: int | None = None,
    scale: float | None = None,
    qk_norm: bool = False,
    norm_offset: float = 0.0,
    rotary: Callable[[Config, int], Rope] | None = rope,
    heads_from: Any = None,
    **fields: Any,
) -> Attention:
    """By default the output has a bias if the other projections do, and the scale is 1 / sqrt(head size).

    `heads_from` is a config of this block's own, and `fields` are further ones of `Attention`.
    """
    name, hidden, heads = f"{block}.self_attn", config.hidden_size, config.num_attention_heads
    kv_heads = (heads_from or config).num_key_value_heads
    size = getattr(heads_from or config, "head_dim", None) or hidden // heads
    if heads % kv_heads:
        raise DeclinedError("attention heads that do not divide among num_key_value_heads")
    if window is not None and window < 1:
        raise DeclinedError("a sliding_window below 1")
    counts = {"q": heads * (2 if fields.get("gated") else 1), "k": kv_heads, "v": kv_heads}
    return Attention(
        name=name,
        projections=tuple(Linear(f"{name}.{x}_proj", hidden, (count * size,), bias) for x, count in counts.items()),
        output=Linear(f"{name}.o_proj", heads * size, (hidden,), bias if output_bias is None else output_bias),
        heads=heads,
        kv_heads=kv_heads,
        head_size=size,
        scale=size**-0.5 if scale is None else scale,
        window=window,
        rope=rotary(config, size) if rotary else None,
        head_norms=tuple(norm(config, f"{name}.{x}_norm", size, norm_offset) for x in "qk" if qk_norm),
        **fields,
    )


def with_slice_norms(config: Config, mixer: Attention) -> Attention:
    """OLMo's q/k norm, which takes all the heads together."""
    sizes = {"q": mixer.heads * mixer.head_size, "k": mixer.kv_heads * mixer.head_size}
    return dataclasses.replace(
        mixer, slice_norms=tuple(norm(config, f"{mixer.name}.{x}_norm", n) for x, n in sizes.items())
    )


def activation(config: Config) -> Activation:
    return _ACTIVATIONS[
        config.require("hidden_activation" if config.has("hidden_activation") else "hidden_act", *_ACTIVATIONS)
    ]


def mlp(config: Config, block: str, *, bias: bool = False, size: int | None = None, module: str = "mlp") -> MLP:
    name, hidden, size = f"{block}.{module}", config.hidden_size, size or config.intermediate_size
    projections = tuple(Linear(f"{name}.{x}_proj", hidden, (size,), bias) for x in ("gate", "up"))
    return MLP(projections, Linear(f"{name}.down_proj", size, (hidden,), bias), activation(config))


def experts(name: str, router: Linear, chosen: int, size: int, **fields: Any) -> Experts:
    if not 0 < chosen <= router.outputs:
        raise DeclinedError(f"choosing {chosen} of {router.outputs} experts")
    return Experts(name, router, chosen, size, **fields)


def gated_experts(config: Config, block: str, count: int, size: int, **fields: Any) -> Experts:
    """Under the names `mlp.gate` and `mlp.experts`."""
    router = Linear(f"{block}.mlp.gate", config.hidden_size, (count,))
    return experts(
        f"{block}.mlp.experts", router, config.num_experts_per_tok, size, activation=activation(config), **fields
    )


def decoder(
    config: Config,
    kinds: list[str],
    bodies: Callable[[str, str], tuple[Body, Body]],
    *,
    norms: NormNames = BEFORE,
    norm_offset: float = 0.0,
    final_norm: str = "model.norm",
    residual_scale: float = 1.0,
    **fields: Any,
) -> ModelSpec:
    """Two branches in each block. `bodies` gets a block's name and kind, and `fields` are further ones of the spec."""

    def block(name: str, kind: str) -> Block:
        branches = []
        for body, names in zip(bodies(name, kind), norms, strict=True):
            before, after = (norm(config, f"{name}.{own}", offset=norm_offset) if own else None for own in names)
            branches.append(Branch(before, body, residual_scale, after))
        return Block(name, tuple(branches))

    hidden, vocabulary = config.hidden_size, (config.vocab_size,)
    return ModelSpec(
        blocks=tuple(block(f"model.layers.{index}", kinds[index]) for index in range(config.num_hidden_layers)),
        embedding=Linear("model.embed_tokens", hidden, vocabulary),
        final_norm=norm(config, final_norm, offset=norm_offset),
        head=Linear("lm_head", hidden, vocabulary),
        lengths=read_lengths(config),
        tied=config.tie_word_embeddings,
        **fields,
    )
