"""Building the CPU kernels ahead of the first step."""

from __future__ import annotations

import sys
from collections.abc import Callable

from sideloop_kernels.cpu import catalog


def compile_kernels(check_cancelled: Callable[[], None], *, sampling_only: bool = False) -> None:
    functions = catalog.SAMPLING if sampling_only else catalog.EVERYTHING
    if any(function.needs_compiling() for function in functions):
        notice = "sideloop: compiling CPU kernels for this machine. This happens once, and takes about 10 seconds."
        print(notice, file=sys.stderr, flush=True)
    for function in functions:
        check_cancelled()
        function.releasing_gil()
