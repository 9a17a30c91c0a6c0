"""What a bug report should say of this machine."""

from __future__ import annotations

import os
import platform
import re
from collections.abc import Callable

import psutil

from ..system import hardware
from ..system.libraries import version_of
from ..system.progress import size_text

_LIBRARIES = (
    *("torch", "transformers", "tokenizers", "huggingface_hub", "hf_xet", "numpy", "numba", "llvmlite", "triton"),
    *("llguidance", "gguf", "anyio", "gradio", "ipykernel", "ipywidgets"),
)
_VECTORS = re.compile(r"avx(2|512f|512bw|512vnni|512bf16|vnni)?|amx-int8|sse4\.2|fma|f16c|neon|dotprod|i8mm|sve2?")
# Not HF_ENDPOINT or a proxy, whose addresses may be private or hold a password.
_VARIABLES = ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_XET", "CUDA_VISIBLE_DEVICES", "NUMBA_CPU_NAME", "NUMBA_CACHE_DIR")


def _libraries() -> str:
    return ", ".join(f"{name} {found}" if (found := version_of(name)) else f"no {name}" for name in _LIBRARIES)


def _cores() -> str:
    counts = f"{psutil.cpu_count(logical=False)} physical, {os.cpu_count()} logical, {hardware.usable_cores()} usable"
    return f"{counts}, {hardware.default_threads()} threads by default"


def _processor() -> str:
    from sideloop_kernels.cpu.jit import host_cpu
    from sideloop_kernels.cpu.target import HOST

    return f"{host_cpu()}, with {' '.join(sorted(filter(_VECTORS.fullmatch, HOST.features))) or 'no vector extensions'}"


def _gpus() -> str:
    import torch

    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count() * torch.cuda.is_available()))
    found = [f"{card.name} ({size_text(card.total_memory)}, capability {card.major}.{card.minor})" for card in cards]
    found += ["Apple's, through mps"] * torch.backends.mps.is_available()
    cuda, hip = torch.version.cuda, torch.version.hip
    build = f"for CUDA {cuda}" if cuda else f"for ROCm {hip}" if hip else "without CUDA"
    unused = ", but there is an NVIDIA driver" if not found and hardware.has_nvidia_driver() else ""
    return f"{', '.join(found) or 'none'} (torch is built {build}{unused})"


def _prepared_cache() -> str:
    from .listing import read_cache

    cache = read_cache()
    used = size_text(sum(entry.num_bytes for entry in cache.entries))
    return f"{cache.folder}, {used} of {size_text(cache.limit_bytes)}{_access(cache.folder)}"


def _hub_cache() -> str:
    from huggingface_hub import constants

    from .listing import list_models

    sizes = [model.file_bytes for model in list_models() if model.file_bytes]
    return f"{constants.HF_HUB_CACHE}, {size_text(sum(sizes))} of language models{_access(constants.HF_HUB_CACHE)}"


def _kernel_cache() -> str:
    from sideloop_kernels.cpu.team import lead_kernel

    folder = lead_kernel.cache_folder()
    state = "not compiled yet" if lead_kernel.needs_compiling() else "compiled"
    return f"{folder}, {state}" if folder else "no folder is writable, so every start compiles. Set NUMBA_CACHE_DIR"


def _access(folder: str) -> str:
    return ", read-only" if os.path.exists(folder) and not os.access(folder, os.W_OK) else ""


_FACTS: dict[str, Callable[[], str]] = {
    "python": lambda: f"{platform.python_version()} ({platform.python_implementation()})",
    "system": platform.platform,
    "libraries": _libraries,
    "processor": _processor,
    "cores": _cores,
    "memory": lambda: f"{size_text(hardware.total_memory())}, {size_text(hardware.available_memory())} free",
    "gpu": _gpus,
    "prepared cache": _prepared_cache,
    "hub cache": _hub_cache,
    "kernel cache": _kernel_cache,
    "environment": lambda: " ".join(f"{name}={os.environ[name]}" for name in _VARIABLES if name in os.environ) or "-",
}


def describe_machine() -> dict[str, str]:
    """A broken library is what it is wanted for, so a failure is one more fact. The user's name is left out."""
    facts, home = {}, os.path.join(os.path.expanduser("~"), "")
    for name, find in _FACTS.items():
        try:
            fact = find()
        except Exception as error:
            fact = f"failed with {type(error).__name__}: {error}"
        facts[name] = fact.replace(home, f"~{os.sep}") if len(home) > 1 else fact
    return facts
