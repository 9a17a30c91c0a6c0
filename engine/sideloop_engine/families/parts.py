"""The parts that most families share, under transformers' usual names and config keys."""

from __future__ import annotations

from collections.abc import Callable

from .config import Config, DeclinedError
from .lengths import read_lengths
from .spec import MLP, Attention, Block, Branch, Linear, ModelSpec, Norm, Rope

FULL, SLIDING = "full_attention", "sliding_attention"


def norm(config: Config, name: str, size: int | None = None) -> Norm:
    return Norm(name, size or config.hidden_size, config.rms_norm_eps)


def layer_types(config: Config, *implemented: str) -> list[str]:
    """Each block's kind. A config that lists none has the first of those implemented."""
    kinds = getattr(config, "layer_types", None) or [implemented[0]] * config.num_hidden_layers
    if not set(kinds) <= set(implemented):
        raise DeclinedError(f"layer_types={sorted(set(kinds))}")
    return list(kinds)


def rope(config: Config, head_size: int) -> Rope:
    settings = {key: value for key, value in config.rope_parameters.items() if key not in ("type", "finetuned")}
    if settings.pop("partial_rotary_factor", None) not in (None, 1):
        raise DeclinedError("partial_rotary_factor")
    if head_size % 2:
        raise DeclinedError(f"an odd head_dim ({head_size})")
    return Rope("model.rotary_emb", head_size, settings.pop("rope_type"), tuple(sorted(settings.items())))


def attention(
    config: Config,
    block: str,
    *,
    bias: bool = False,
    output_bias: bool | None = None,
    window: int | None = None,
    scale: float | None = None,
    qk_norm: bool = False,
    rotary: bool = True,
) -> Attention:
    """By default the output has a bias if the other projections do, and the scale is 1 / sqrt(head size)."""
    name, hidden = f"{block}.self_attn", config.hidden_size
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    size = getattr(config, "head_dim", None) or hidden // heads
    if heads % kv_heads:
        raise DeclinedError("attention heads that do not divide among num_key_value_heads")
    if window is not None and window < 1:
        raise DeclinedError("a sliding_window below 1")
    counts = {"q": heads, "k": kv_heads, "v": kv_heads}
    return Attention(
        name=name,
        projections=tuple(Linear(f"{name}.{x}_proj", hidden, (count * size,), bias) for x, count in counts.items()),
        output=Linear(f"{name}.o_proj", heads * size, (hidden,), bias if output_bias is None else output_bias),
        heads=heads,
        kv_heads=kv_heads,
        head_size=size,
        scale=size**-0.5 if scale is None else scale,
        window=window,
        rope=rope(config, size) if rotary else None,
        qk_norms=tuple(norm(config, f"{name}.{x}_norm", size) for x in "qk" if qk_norm),
    )


def mlp(config: Config, block: str, *, bias: bool = False) -> MLP:
    config.require("hidden_act", "silu", "swish")
    hidden, size = config.hidden_size, config.intermediate_size
    projections = tuple(Linear(f"{block}.mlp.{x}_proj", hidden, (size,), bias) for x in ("gate", "up"))
    return MLP(projections, Linear(f"{block}.mlp.down_proj", size, (hidden,), bias))


def decoder(
    config: Config,
    kinds: list[str],
    bodies: Callable[[str, str], tuple[Attention, MLP]],
    *,
    residual_scale: float = 1.0,
    embedding_scale: float = 1.0,
    logit_scale: float = 1.0,
) -> ModelSpec:
    """A norm before each body, and one before the head. `bodies` gets each block's name and kind."""

    def block(name: str, kind: str) -> Block:
        mixer, feed_forward = bodies(name, kind)
        first = Branch(norm(config, f"{name}.input_layernorm"), mixer, residual_scale)
        second = Branch(norm(config, f"{name}.post_attention_layernorm"), feed_forward, residual_scale)
        return Block(name, (first, second))

    hidden, vocabulary = config.hidden_size, (config.vocab_size,)
    return ModelSpec(
        blocks=tuple(block(f"model.layers.{index}", kinds[index]) for index in range(config.num_hidden_layers)),
        embedding=Linear("model.embed_tokens", hidden, vocabulary),
        final_norm=norm(config, "model.norm"),
        head=Linear("lm_head", hidden, vocabulary),
        lengths=read_lengths(config),
        tied=config.tie_word_embeddings,
        embedding_scale=embedding_scale,
        logit_scale=logit_scale,
    )
