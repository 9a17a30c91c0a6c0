"""Every compiled function, for building them ahead of the first step."""

from __future__ import annotations

from . import attention, linear, lora, rotary, rowwise, sampling, team

SAMPLING = (sampling.sample_kernel, team.lead_kernel, team.assist_kernel)
EVERYTHING = (
    linear.embed_kernel,
    linear.linear_kernel,
    lora.adapt_kernel,
    rowwise.norm_kernel,
    rowwise.swiglu_kernel,
    rotary.angles_kernel,
    rotary.rotate_kernel,
    attention.attend_kernel,
    *SAMPLING,
)
