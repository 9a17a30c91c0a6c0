"""Building the CPU kernels ahead of the first step."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from sideloop_kernels.cpu import sampling, team
from sideloop_kernels.cpu.jit import Native

from ..system.progress import notify


def compile_kernels(check_cancelled: Callable[[], None], kernels: Iterable[Native] = ()) -> None:
    """These, and those that sampling needs."""
    functions = dict.fromkeys([*kernels, sampling.sample_kernel, team.lead_kernel, team.assist_kernel])
    if any(function.needs_compiling() for function in functions):
        notify("compiling CPU kernels for this machine. This happens once, and takes up to 30 seconds.")
    for function in functions:
        check_cancelled()
        function.releasing_gil()
