"""Every compiled function, for building them all ahead of the first step."""

from __future__ import annotations

from collections.abc import Callable

from . import attention, linear, rotary, rowwise, sampling, team

_FUNCTIONS = (
    linear.embed_kernel,
    linear.linear_kernel,
    rowwise.norm_kernel,
    rowwise.swiglu_kernel,
    rotary.angles_kernel,
    rotary.rotate_kernel,
    attention.attend_kernel,
    sampling.sample_kernel,
    team.lead_kernel,
    team.assist_kernel,
)


def needs_compiling() -> bool:
    return any(function.needs_compiling() for function in _FUNCTIONS)


def build(between: Callable[[], None] = lambda: None) -> None:
    """Compile each function or read it from the disk cache. `between` may raise to give up."""
    for function in _FUNCTIONS:
        between()
        function.releasing_gil()
