"""Building the CPU kernels ahead of the first step."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection

from sideloop_kernels.cpu import catalog


def compile_kernels(check_cancelled: Callable[[], None], storages: Collection[int] = ()) -> None:
    """Those of a whole step on matrices stored in these ways, or without any, those of sampling alone."""
    functions = catalog.for_step(storages) if storages else catalog.SAMPLING
    if any(function.needs_compiling() for function in functions):
        notice = "sideloop: compiling CPU kernels for this machine. This happens once, and takes about 30 seconds."
        print(notice, file=sys.stderr, flush=True)
    for function in functions:
        check_cancelled()
        function.releasing_gil()
