"""Mixtral: Mistral with experts."""

from __future__ import annotations

from .bodies import Attention, Experts
from .config import Config, Family
from .parts import attention, decoder, gated_experts, one_layer_type
from .spec import ModelSpec

_RENAMES = ((".block_sparse_moe.", ".mlp."), (".w1.", ".gate_proj."), (".w3.", ".up_proj."), (".w2.", ".down_proj."))


def describe(config: Config) -> ModelSpec:
    def bodies(block: str, kind: str) -> tuple[Attention, Experts]:
        mixture = gated_experts(config, block, config.num_local_experts, config.intermediate_size, renormalised=True)
        return attention(config, block, window=config.sliding_window), mixture

    return decoder(config, one_layer_type(config), bodies, renames=_RENAMES)


FAMILIES = [Family("mixtral", "MixtralForCausalLM", describe)]
