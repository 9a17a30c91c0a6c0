"""IBM's Granite models: Llama with a scale on the embeddings, the attention, each branch and the logits."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .bodies import MLP, Attention, Body, Experts
from .config import Config, DeclinedError, Family
from .layers import Linear
from .parts import FULL, activation, attention, decoder, experts, layer_types, mlp, rope
from .spec import ModelSpec

_EXPERT_RENAMES = (
    ("moe.input_linear.weight", "moe.experts.gate_up_proj"),
    ("moe.output_linear.weight", "moe.experts.down_proj"),
    ("moe.router.layer.", "moe.router."),
)


def _granite(config: Config, feed_forward: Callable[[str], Body], *, rotary: bool = True, **fields: Any) -> ModelSpec:
    def bodies(block: str, kind: str) -> tuple[Attention, Body]:
        mixer = attention(
            config,
            block,
            bias=config.attention_bias,
            scale=config.attention_multiplier,
            rotary=rope if rotary else None,
        )
        return mixer, feed_forward(block)

    if not config.logits_scaling:
        raise DeclinedError(f"logits_scaling={config.logits_scaling}")
    return decoder(
        config,
        layer_types(config, FULL, "attention"),
        bodies,
        residual_scale=config.residual_multiplier,
        embedding_scale=config.embedding_multiplier,
        logit_scale=1 / config.logits_scaling,
        **fields,
    )


def describe(config: Config) -> ModelSpec:
    return _granite(config, lambda block: mlp(config, block, bias=config.mlp_bias))


def describe_moe(config: Config) -> ModelSpec:
    def mixture(block: str) -> Experts:
        name, chosen, size = f"{block}.block_sparse_moe", config.num_experts_per_tok, config.intermediate_size
        router = Linear(f"{name}.router", config.hidden_size, (config.num_local_experts,))
        return experts(f"{name}.experts", router, chosen, size, renormalised=True, activation=activation(config))

    return _granite(config, mixture, renames=_EXPERT_RENAMES)


def describe_hybrid(config: Config) -> ModelSpec:
    """Granite 4, where it has neither Mamba layers nor experts. One tensor holds the gate and up."""
    config.require("num_local_experts", 0)
    config.ignore("mamba_*", "time_step_*", "intermediate_size", "num_experts_per_tok", "*router_*", "rope_parameters")
    hidden, size = config.hidden_size, config.shared_intermediate_size

    def shared_mlp(block: str) -> MLP:
        gate_and_up = Linear(f"{block}.shared_mlp.input_linear", hidden, (size, size))
        return MLP((gate_and_up,), Linear(f"{block}.shared_mlp.output_linear", size, (hidden,)), activation(config))

    return _granite(config, shared_mlp, rotary=config.position_embedding_type == "rope")


FAMILIES = [
    Family("granite", "GraniteForCausalLM", describe),
    Family("granitemoe", "GraniteMoeForCausalLM", describe_moe),
    Family("granitemoehybrid", "GraniteMoeHybridForCausalLM", describe_hybrid),
]
