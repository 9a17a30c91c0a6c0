"""The kernels that nearly every model needs, for compiling before the model is known."""

from __future__ import annotations

from collections.abc import Sequence

from . import attention, embedding, linear, lora, quantize, rotary, rowwise, sampling, taps, team
from .codings import Coding
from .decoding import storage_number
from .jit import Native
from .panels import BFLOAT16


def usual_kernels(codings: Sequence[Coding]) -> list[Native]:
    """In about the order of a step. Without `codings`, for weights in bfloat16 and a cache in float32."""
    if codings:
        lookups = [embedding.coded_kernel(storage_number(coding), coding) for coding in codings]
        products = [quantize.quantize_kernel, *(linear.kernel_for(storage_number(each), each) for each in codings)]
    else:
        lookups, products = [embedding.embed_kernel], [linear.kernel_for(BFLOAT16, None)]
    attend = attention.attend_halves_kernel if codings else attention.attend_kernel
    return [
        *(sampling.carry_kernel, rotary.angles_kernel, *lookups, rowwise.norm_kernel, *products, lora.adapt_kernel),
        *(rotary.rotate_kernel, attend, attention.gather_kernel, rowwise.activate_kernel, sampling.sample_kernel),
        *(taps.tap_kernel, team.lead_kernel, team.assist_kernel),
    ]
