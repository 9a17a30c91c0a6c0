"""The compiled functions, for building them ahead of the first step."""

from __future__ import annotations

from collections.abc import Iterable

from . import attention, linear, lora, rotary, rowwise, sampling, team
from .jit import Native

SAMPLING = (sampling.sample_kernel, team.lead_kernel, team.assist_kernel)


def for_step(storages: Iterable[int]) -> list[Native]:
    """For a model whose matrices are stored in these ways."""
    return [
        *(linear.LINEAR_KERNELS[storage] for storage in storages),
        linear.embed_kernel,
        lora.adapt_kernel,
        rowwise.norm_kernel,
        rowwise.swiglu_kernel,
        rotary.angles_kernel,
        rotary.rotate_kernel,
        attention.attend_kernel,
        attention.gather_kernel,
        sampling.carry_kernel,
        *SAMPLING,
    ]
