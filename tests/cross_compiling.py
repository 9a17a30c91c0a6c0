"""Compiling Triton kernels for a GPU that is not here."""

import os
from types import SimpleNamespace

import pytest
import triton
from triton.backends.compiler import GPUTarget

from sideloop_kernels.cuda.tiling import Chip

SHARED_MEMORY = {75: 64 * 1024, 80: 99 * 1024, 90: 227 * 1024}  # sm_86 and sm_89 have less than sm_80 itself


def compile_for(architecture, monkeypatch):
    """Make each launch compile for a GPU and stop there. Returns the list that the compiled kernels are added to.

    The launchers and Triton's own dispatch run unchanged, so tile sizes and specializations are the real ones.
    """
    if os.environ.get("TRITON_INTERPRET") == "1":
        pytest.skip("interpreted kernels cannot be compiled")
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{architecture}",  # Triton keeps a target and its kernels for each device
        get_current_stream=lambda _: None,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    compiled = []
    run = triton.JITFunction.run

    def only_compile(kernel, *arguments, warmup, **options):
        compiled.append(run(kernel, *arguments, warmup=True, **options))

    monkeypatch.setattr("triton.runtime.jit.driver", SimpleNamespace(active=driver))
    monkeypatch.setattr(triton.JITFunction, "run", only_compile)
    for module in ("attention", "products"):
        monkeypatch.setattr(f"sideloop_kernels.cuda.{module}.chip_of", lambda _: Chip(divmod(architecture, 10), 100))
    return compiled
