"""Building the CPU kernels ahead of the first step."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable

from sideloop_kernels.cpu import sampling, team
from sideloop_kernels.cpu.jit import Native


def compile_kernels(check_cancelled: Callable[[], None], kernels: Iterable[Native] = ()) -> None:
    """These, and those that sampling needs."""
    functions = dict.fromkeys([*kernels, sampling.sample_kernel, team.lead_kernel, team.assist_kernel])
    if any(function.needs_compiling() for function in functions):
        notice = "sideloop: compiling CPU kernels for this machine. This happens once, and takes up to 30 seconds."
        print(notice, file=sys.stderr, flush=True)
    for function in functions:
        check_cancelled()
        function.releasing_gil()
