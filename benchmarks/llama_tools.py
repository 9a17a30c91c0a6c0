"""GGUF files from llama.cpp's own converter and quantizer. `make .venv/.peers` fetches and builds them."""

from __future__ import annotations

import ctypes
import subprocess
import sys
from pathlib import Path

import llama_cpp

SOURCE = Path(sys.prefix, "llama-cpp-python", "vendor", "llama.cpp")
_SILENCE = llama_cpp.llama_log_callback(lambda *_: None)


def start_llama_cpp() -> None:
    llama_cpp.llama_log_set(_SILENCE, None)
    llama_cpp.llama_backend_init()


def convert(folder: Path, target: Path, *options: str) -> Path:
    command = [sys.executable, SOURCE / "convert_hf_to_gguf.py", folder, "--outtype", "f16", "--outfile", target]
    done = subprocess.run([*map(str, command), *options], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"llama.cpp could not convert {folder}:\n{done.stderr[-2000:]}")
    return target


def quantize(source: Path, kind: str, target: Path | None = None) -> Path:
    """`kind` is a mix, such as Q4_K_M. By default the result lies beside the source."""
    start_llama_cpp()
    settings, target = llama_cpp.llama_model_quantize_default_params(), target or source.with_suffix(f".{kind}.gguf")
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(settings)):
        raise RuntimeError(f"llama.cpp could not quantize {source} to {kind}.")
    return target


def model_file(folder: Path, scratch: Path, kind: str) -> Path:
    """F16 or a mix, made unless `scratch` has it."""
    path = scratch / ("model.gguf" if kind == "F16" else f"model.{kind}.gguf")
    if not path.exists():
        draft = path.with_suffix(".partial")  # so that a run that is cut leaves no half of a file to the next
        if kind == "F16":
            convert(folder, draft)
        else:
            quantize(model_file(folder, scratch, "F16"), kind, draft)
        draft.rename(path)
    return path


def write_models(folder: Path, scratch: Path, *kinds: str) -> dict[str, Path]:
    """F16, and each of these."""
    return {kind: model_file(folder, scratch, kind) for kind in ("F16", *kinds)}
