"""IBM's dense Granite models: Llama with a scale on the embeddings, the attention, each branch and the logits."""

from __future__ import annotations

from collections.abc import Callable

from .config import Config, DeclinedError, Family
from .parts import FULL, attention, decoder, layer_types, mlp
from .spec import MLP, Attention, Linear, ModelSpec


def _granite(config: Config, feed_forward: Callable[[str], MLP], *, rotary: bool) -> ModelSpec:
    def bodies(block: str, kind: str) -> tuple[Attention, MLP]:
        mixer = attention(config, block, bias=config.attention_bias, scale=config.attention_multiplier, rotary=rotary)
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
    )


def describe(config: Config) -> ModelSpec:
    return _granite(config, lambda block: mlp(config, block, bias=config.mlp_bias), rotary=True)


def describe_hybrid(config: Config) -> ModelSpec:
    """Granite 4, where it has neither Mamba layers nor experts. One tensor holds the gate and up."""
    config.require("num_local_experts", 0)
    config.require("hidden_act", "silu", "swish")
    config.ignore("mamba_*", "time_step_*", "intermediate_size", "num_experts_per_tok", "*router_*", "rope_parameters")
    hidden, size = config.hidden_size, config.shared_intermediate_size

    def shared_mlp(block: str) -> MLP:
        gate_and_up = Linear(f"{block}.shared_mlp.input_linear", hidden, (size, size))
        return MLP((gate_and_up,), Linear(f"{block}.shared_mlp.output_linear", size, (hidden,)))

    return _granite(config, shared_mlp, rotary=config.position_embedding_type == "rope")


FAMILIES = [
    Family("granite", "GraniteForCausalLM", describe),
    Family("granitemoehybrid", "GraniteMoeHybridForCausalLM", describe_hybrid),
]
