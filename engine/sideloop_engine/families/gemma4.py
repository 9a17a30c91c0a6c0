"""Gemma 4: heads that differ by block, keys shared between blocks, an embedding for each block, and experts."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from .bodies import MLP, Attention, Body, Branch, LayerInput, Sum
from .config import Config, DeclinedError, Family
from .layers import Linear, Norm, Parameter
from .parts import (
    AROUND,
    FULL,
    SLIDING,
    activation,
    attention,
    decoder,
    experts,
    index_of,
    layer_types,
    mlp,
    norm,
    rope,
    window_of,
)
from .spec import Block, LayerEmbeddings, ModelSpec


def _attention(config: Config, block: str, kind: str, shares: str | None) -> Attention:
    mixer = attention(
        config,
        block,
        bias=config.attention_bias,
        window=window_of(config, kind),
        scale=1.0,
        qk_norm=True,
        rotary=partial(rope, layer_type=kind),
        heads_from=config.per_layer_config[index_of(block)],
        shares=shares,
    )
    value_norm = Norm(f"{mixer.name}.v_norm", mixer.head_size, config.rms_norm_eps, None, offset=1.0)
    projected = 2 if config.attention_k_eq_v and kind == FULL else 3
    if shares:
        return replace(mixer, projections=mixer.projections[:1], head_norms=mixer.head_norms[:1])
    return replace(mixer, projections=mixer.projections[:projected], head_norms=(*mixer.head_norms, value_norm))


def _beside_experts(config: Config, block: str, dense: MLP) -> Sum:
    hidden, count = config.hidden_size, config.num_experts
    gain = Parameter(f"{block}.router.scale", (hidden,))
    mixture = experts(
        f"{block}.experts",
        Linear(f"{block}.router.proj", hidden, (count,)),
        config.top_k_experts,
        config.moe_intermediate_size,
        renormalised=True,
        activation=activation(config),
        router_norm=Norm(f"{block}.router.norm", hidden, config.rms_norm_eps, gain, factor=hidden**-0.5),
        scales=Parameter(f"{block}.router.per_expert_scale", (count,)),
    )

    def branch(body: Body, before: str, after: str) -> Branch:
        pre, post = f"{block}.pre_feedforward_layernorm{before}", f"{block}.post_feedforward_layernorm{after}"
        return Branch(norm(config, pre), body, norm_after=norm(config, post))

    return Sum((branch(dense, "", "_1"), branch(mixture, "_2", "_2")))


def _layer_embeddings(config: Config, size: int) -> LayerEmbeddings:
    hidden, count = config.hidden_size, config.num_hidden_layers
    if config.vocab_size_per_layer_input < config.vocab_size:
        raise DeclinedError("a vocab_size_per_layer_input below vocab_size")
    return LayerEmbeddings(
        table=Linear("model.embed_tokens_per_layer", count * size, (config.vocab_size_per_layer_input,)),
        projection=Linear("model.per_layer_model_projection", hidden, (size,) * count),
        norm=norm(config, "model.per_layer_projection_norm", size),
        projection_scale=hidden**-0.5,
        table_scale=size**0.5,
        scale=2.0**-0.5,
    )


def describe(config: Config) -> ModelSpec:
    config.require("use_bidirectional_attention", None, "vision")
    config.ignore("kv_sharing_modes", "head_dim", "num_key_value_heads")  # each block's own config has the last two
    config.ignore("num_experts", "top_k_experts", "moe_intermediate_size", "vocab_size_per_layer_input")
    overridden = {key for own in config.unrecorded.to_dict().get("per_layer_config", {}).values() for key in own}
    if unknown := overridden - {"head_dim", "num_key_value_heads"}:
        raise DeclinedError(f"{min(unknown)} in per_layer_config")
    hidden, kinds = config.hidden_size, layer_types(config, FULL, SLIDING)
    has_experts, input_size = (
        config.has(key) and getattr(config, key) for key in ("enable_moe_block", "hidden_size_per_layer_input")
    )
    first_sharing, doubles = len(kinds) - config.num_kv_shared_layers, config.use_double_wide_mlp
    last_of_kind = {kind: f"model.layers.{index}.self_attn" for index, kind in enumerate(kinds[:first_sharing])}
    if first_sharing < 1 or last_of_kind.keys() != set(kinds):
        raise DeclinedError(f"num_kv_shared_layers={config.num_kv_shared_layers}")

    def bodies(block: str, kind: str) -> tuple[Attention, Body]:
        shares = last_of_kind[kind] if index_of(block) >= first_sharing else None
        dense = mlp(config, block, size=config.intermediate_size * (2 if doubles and shares else 1))
        return _attention(config, block, kind, shares), _beside_experts(config, block, dense) if has_experts else dense

    def complete(block: Block) -> Block:
        name, branches = block.name, block.branches
        if input_size:
            gate = Linear(f"{name}.per_layer_input_gate", hidden, (input_size,))
            output = Linear(f"{name}.per_layer_projection", input_size, (hidden,))
            body = LayerInput((gate,), output, activation(config), index_of(name))
            branches += (Branch(None, body, norm_after=norm(config, f"{name}.post_per_layer_input_norm")),)
        unused = ("k_proj", "v_proj", "k_norm", "v_norm") if index_of(name) >= first_sharing else ()
        return Block(
            name, branches, Parameter(f"{name}.layer_scalar", (1,)), tuple(f"{name}.self_attn.{x}" for x in unused)
        )

    spec = decoder(
        config,
        kinds,
        bodies,
        norms=(AROUND[0], (None, AROUND[1][1])) if has_experts else AROUND,
        embedding_scale=hidden**0.5,
        logit_cap=config.final_logit_softcapping,
        layer_embeddings=_layer_embeddings(config, input_size) if input_size else None,
    )
    return replace(spec, blocks=tuple(map(complete, spec.blocks)))


FAMILIES = [
    Family("gemma4_text", "Gemma4ForCausalLM", describe),
    Family("gemma4_unified_text", "Gemma4UnifiedForCausalLM", describe),
]
