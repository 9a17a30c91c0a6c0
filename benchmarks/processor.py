"""Naming the processor, and keeping every engine to AVX2 on a wider one."""

from __future__ import annotations

import os
import platform
import re
import sys
from pathlib import Path

import llvmlite.binding as llvm

_BEYOND_AVX2 = re.compile(r"avx(?!2?$)|amx|evex|gfni")
_LLAMA_AVX2 = Path(sys.prefix, "llama-avx2")
_SETS = {"avx512vnni": "AVX-512 VNNI", "avxvnni": "AVX-VNNI", "avx2": "AVX2", "dotprod": "NEON with dot products"}


def cpu_name() -> str:
    """With LLVM's name, since a virtual machine may not say which generation it is."""
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{named[1] if named else platform.processor() or platform.machine()} ({llvm.get_host_cpu_name()})"


def instruction_set() -> str:
    """That our kernels are compiled for."""
    from sideloop_kernels.cpu.target import HOST

    if HOST.byte_product == "avx2" and "avx512f" in HOST.features:
        return "AVX-512"
    return _SETS.get(HOST.byte_product, HOST.machine)


def limit_to_avx2() -> None:
    """For this process and its children. The engines read these as they are imported, so this comes first."""
    features = llvm.get_host_cpu_features()
    if not features.get("avx2"):
        raise SystemExit(f"{cpu_name()} has no AVX2.")
    if not (_LLAMA_AVX2 / ".built").exists():
        raise SystemExit("llama.cpp is not built for AVX2. `make bench-targets ARGS=--avx2` builds it.")
    flags = (f"{'+' if on and not _BEYOND_AVX2.match(name) else '-'}{name}" for name, on in sorted(features.items()))
    os.environ.update(
        NUMBA_CPU_NAME=llvm.get_host_cpu_name(),
        NUMBA_CPU_FEATURES=",".join(flags),
        LLAMA_CPP_LIB_PATH=str(_LLAMA_AVX2),
        CT2_FORCE_CPU_ISA="AVX2",
        MKL_ENABLE_INSTRUCTIONS="AVX2",  # CTranslate2 multiplies through MKL or oneDNN
        ONEDNN_MAX_CPU_ISA="AVX2",
        OV_CPU_MAX_ISA="AVX2",
    )
    import llama_cpp

    theirs = llama_cpp.llama_print_system_info().decode()
    if instruction_set() != "AVX2" or "AVX2 = 1" not in theirs or re.search("AVX512|VNNI|AMX", theirs):
        raise RuntimeError(f"The limit did not take hold. sideloop has {instruction_set()}, and llama.cpp {theirs}")
