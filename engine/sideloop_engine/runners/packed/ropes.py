"""The frequencies of rotary positions, which transformers computes."""

from __future__ import annotations

from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ...families.config import DeclinedError
from ...families.layers import Rope

# "dynamic" and "longrope" change only past a length, which is as far as we let them go.
_KINDS = ("default", "linear", "llama3", "yarn", "proportional", "dynamic", "longrope")
_SETTINGS = {
    *("rope_theta", "factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor", "beta_fast"),
    *("beta_slow", "attention_factor", "mscale", "mscale_all_dim", "truncate", "short_factor", "long_factor"),
    "partial_rotary_factor",
}


def check_rope(rope: Rope) -> None:
    if rope.kind not in _KINDS:
        raise DeclinedError(f"rope_type={rope.kind!r}")
    if unknown := dict(rope.settings).keys() - _SETTINGS:
        raise DeclinedError(f"the RoPE settings {sorted(unknown)}")


def rope_table(rope: Rope, config: Any) -> tuple[torch.Tensor, float]:
    """The frequencies and the scale. In torch, like the model's: at a far position, the last bit of one shows."""
    if rope.kind == "default":
        exponents = torch.arange(0, rope.size, 2, dtype=torch.float32, device="cpu") / rope.size
        return 1.0 / dict(rope.settings)["rope_theta"] ** exponents, 1.0
    frequencies, scale = ROPE_INIT_FUNCTIONS[rope.kind](config, layer_type=rope.layer_type)
    return frequencies.to("cpu", torch.float32), float(scale)
