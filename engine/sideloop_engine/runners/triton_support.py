"""Where the Triton kernels run, and what the user is told when they or the CUDA graphs fail."""

from __future__ import annotations

import contextlib
import importlib.metadata
import os
import re
import subprocess
import sys
import sysconfig
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch

from ..errors import UnsupportedError
from .eager.probing import describe_error
from .eager.runner import StoppedError

_OLDEST_RELEASE, _OLDEST_GPU = (3, 6), (7, 5)
_OLDEST_GPU_OF_TRITONS = (8, 0)  # older ones work so far, but no release promises that


class UnfitHeadsError(RuntimeError):
    """The kernels do not take a model's attention heads, in this precision on this GPU."""


def runs_triton(device: torch.device) -> bool:
    return device.type == "cuda" or os.environ.get("TRITON_INTERPRET") == "1"


def warn_of_slower_path(consequence: str, error: Exception, advice: str = "") -> None:
    sentences = (f"{consequence}, which is slower.", advice, describe_error(error))
    warnings.warn(" ".join(filter(None, sentences)), RuntimeWarning, stacklevel=1)


@contextlib.contextmanager
def doing_without_graphs() -> Iterator[None]:
    """If what it holds fails."""
    try:
        yield
    except StoppedError:
        raise
    except Exception as error:
        warn_of_slower_path("CUDA graphs are not used", error)


def failure_of_kernels(device: torch.device, error: BaseException) -> UnsupportedError:
    """Why the `cuda` runner declines a model."""
    advice = how_to_get_triton(device, error).removesuffix(".")
    return UnsupportedError("cuda", f"its kernels fail ({describe_error(error)}). {advice}")


def how_to_get_triton(device: torch.device, error: BaseException) -> str:
    """One sentence, for an error from importing, building, launching or checking the kernels."""
    capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else _OLDEST_GPU_OF_TRITONS
    if capability < _OLDEST_GPU:
        return "The kernels need a GPU of compute capability 7.5 or more, and this has {}.{}.".format(*capability)
    if isinstance(error, UnfitHeadsError):
        if capability < (8, 0) and "bfloat16" in str(error):
            return 'This GPU lacks bfloat16, so load with dtype="float16" or dtype="float32".'
        return "The kernels take heads up to 256 wide, or 512 in 16 bits from compute capability 8.0."
    if isinstance(error, torch.OutOfMemoryError):
        return "Free some of the GPU's memory, and load again."
    if isinstance(error, ModuleNotFoundError) and error.name == "triton":
        if sys.platform == "win32":
            return "torch brings no Triton on Windows: run `pip install triton-windows`, or use WSL."
        return "Install torch's CUDA build, which brings Triton, or run `pip install triton`."
    release = _release()
    if release and release < _OLDEST_RELEASE:
        return "The kernels need Triton 3.6 or later: run `pip install --upgrade triton`."
    if advice := _how_to_build(error):
        return advice
    if capability < _OLDEST_GPU_OF_TRITONS and _is_tritons(error):
        return (
            "Triton supports GPUs before compute capability 8.0 only unofficially. The kernels compile for this one "
            "with 3.9: run `pip install 'triton==3.9.*'`, or if you have that, report this error."
        )
    return "Try the Triton release that your torch asks for, and if that fails too, report this error."


def _how_to_build(error: BaseException) -> str | None:
    """Triton builds a small C extension the first time that it runs."""
    if "libcuda.so" in str(error) and isinstance(error, AssertionError):
        return "Triton cannot find the driver: set TRITON_LIBCUDA_PATH to the folder that holds libcuda.so.1."
    if "C compiler" in str(error) or (isinstance(error, FileNotFoundError) and _passed_through(error, "build.py")):
        return "Triton needs a C compiler: install gcc or clang (`apt install gcc`), or set CC to one."
    if isinstance(error, subprocess.CalledProcessError) and _passed_through(error, "build.py"):
        if not Path(sysconfig.get_config_var("INCLUDEPY") or "", "Python.h").exists():
            return f"Triton needs Python's headers: install them (`apt install python3.{sys.version_info.minor}-dev`)."
        return "Triton's C compiler failed: install the C library's headers (`apt install build-essential`), or set CC."
    return None


def _release() -> tuple[int, ...] | None:
    try:
        return tuple(map(int, re.findall(r"\d+", importlib.metadata.version("triton"))[:2]))
    except importlib.metadata.PackageNotFoundError:  # it goes by other names too
        return None


def _files_of(error: BaseException) -> list[Path]:
    return [Path(frame.f_code.co_filename) for frame, _ in traceback.walk_tb(error.__traceback__)]


def _is_tritons(error: BaseException) -> bool:
    return any("triton" in path.parts for path in _files_of(error))


def _passed_through(error: BaseException, filename: str) -> bool:
    return any("triton" in path.parts and path.name == filename for path in _files_of(error))
