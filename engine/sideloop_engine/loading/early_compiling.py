"""Compiling kernels while a model downloads. In a process, since a thread would starve the download of the GIL."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from typing import TYPE_CHECKING

from ..protocol.options import LoadOptions
from ..system import hardware

if TYPE_CHECKING:
    from sideloop_kernels.cpu.jit import Native

_START = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as own; own.compile_usual(sys.argv[1] == 'True')"


def _usual(is_gguf: bool) -> list[Native]:
    from sideloop_kernels.cpu.usual import usual_kernels

    from ..checkpoints.gguf.blocks import BLOCK_TYPES

    return usual_kernels([BLOCK_TYPES[kind].coding for kind in ("Q4_K", "Q6_K") if is_gguf])


def compile_usual(is_gguf: bool) -> None:
    """Into the disk cache. The load takes them from the other end, so the two can share the work."""
    for kernel in reversed(_usual(is_gguf)):
        kernel.releasing_gil()


class EarlyCompiler:
    """Nothing depends on it: the load compiles whatever is still missing."""

    def __init__(self, model: object, options: LoadOptions) -> None:
        self._is_gguf = bool(options.gguf_file) or (isinstance(model, str) and "gguf" in model.lower())
        self._options = options
        self._is_due = options.allows_fused and not getattr(sys, "frozen", False)
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        is_due, self._is_due, options = self._is_due, False, self._options
        if not is_due or (options.device == "auto" and not options.needs_fused and hardware.has_nvidia_driver()):
            return
        if any(kernel.needs_compiling() for kernel in _usual(self._is_gguf)):
            command = [sys.executable, "-c", _START, str(self._is_gguf), *map(os.path.abspath, sys.path)]
            with contextlib.suppress(OSError):
                nowhere = subprocess.DEVNULL
                self._process = subprocess.Popen(command, stdin=nowhere, stdout=nowhere, stderr=nowhere)

    def __enter__(self) -> EarlyCompiler:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()
