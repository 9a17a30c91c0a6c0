"""`sideloop pull`, `list`, `show`, `cache` and `doctor`."""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Iterable, Sequence

import sideloop
from sideloop import models

from ..terminal.text import one_line
from .command import Commands, add_command
from .flags import LOAD_FLAGS, Flags, add_flags, flag_values

_CHOOSING = ("revision", "gguf_file", "tokenizer", "trust_remote_code", "device", "runner")
_SHOW_FLAGS: Flags = {name: LOAD_FLAGS[name] for name in _CHOOSING}
_PULL_FLAGS = _SHOW_FLAGS | {
    name: LOAD_FLAGS[name] for name in ("dtype", "quantization", "kv_cache_dtype", "mm_processor_kwargs", "cache")
}
_MODEL_HELP = "a Hugging Face Hub name, a folder, a GGUF file or org/repo:Q4_K_M"


def _scaled(count: float, units: Sequence[str]) -> str:
    for unit in units[:-1]:
        if count < 999.5:
            return f"{count:.3g}{unit}"
        count /= 1000
    return f"{count:,.3g}{units[-1]}"


def _size(num_bytes: int | None) -> str:
    return _scaled(num_bytes, (" B", " kB", " MB", " GB", " TB")) if num_bytes else "-"


def _date(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))


def _print_columns(rows: Iterable[Sequence[str]]) -> None:
    """Never wrapped or cut, since names are copied from here."""
    cells = [list(map(one_line, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("   ".join(map(str.ljust, row, widths)).rstrip())


def _pull(arguments: argparse.Namespace) -> None:
    pulled = models.pull(arguments.model, **flag_values(arguments, _PULL_FLAGS))
    state = f"on disk. It is not prepared, since {pulled.why_unprepared}" if pulled.why_unprepared else "ready"
    print(one_line(f"{pulled.name} is {state}."))


def _list(arguments: argparse.Namespace) -> None:
    if not (found := models.on_disk()):
        return print(f"No models yet. Try: sideloop pull {sideloop.DEFAULT_MODEL}")
    rows = [(m.name, _size(m.file_bytes), _size(m.prepared_bytes), _date(m.modified)) for m in found]
    return _print_columns([("NAME", "DOWNLOADED", "PREPARED", "MODIFIED"), *rows])


def _show(arguments: argparse.Namespace) -> None:
    model = models.describe(arguments.model, **flag_values(arguments, _SHOW_FLAGS))
    place = "on disk" if model.is_downloaded else "not downloaded"
    rows = [("name", model.name), ("files", f"{_size(model.file_bytes)}, {place}" if model.file_bytes else place)]
    if model.family is None:
        return _print_columns([*rows, ("", "The rest is in the GGUF file, which `sideloop pull` downloads.")])
    reason = model.runner_reason or "its family runs on sideloop's own kernels"
    memory = ", ".join(f"{precision} {_size(size)}" for precision, size in model.memory_bytes.items())
    abilities = {"tools": model.tools, "thinking": model.thinking, "pictures": model.images}
    rows += [
        ("family", model.family),
        ("parameters", _scaled(model.parameters, ("", "k", "M", "B", "T")) if model.parameters else "unknown"),
        ("context", f"{model.context_length:,} tokens"),
        ("runner", f"{model.runner}, since {reason}"),
        ("memory", f"{memory}, and {'the tower and ' * bool(model.images)}the KV cache" if memory else "unknown"),
        *((name, "yes" if has_it else "no") for name, has_it in abilities.items()),
    ]
    return _print_columns(rows)


def _cache(arguments: argparse.Namespace) -> None:
    if arguments.verb == "clear":
        freed = models.clear_cache(arguments.model)
        if arguments.model is not None and not freed:
            raise sideloop.SideloopError(f"Nothing of {arguments.model!r} was removed. `sideloop cache` lists it all.")
        return print(
            f"Freed {_size(freed)}. Downloads stay: `hf cache` manages those." if freed else "Nothing to free."
        )
    cache = models.cache()
    used = sum(entry.num_bytes for entry in cache.entries)
    print(
        one_line(f"{cache.folder} holds {_size(used) if used else 'nothing'}, and may hold {_size(cache.limit_bytes)}.")
    )
    rows = [
        (e.model or "(unfinished)", e.precision or "-", _size(e.num_bytes), _date(e.last_used)) for e in cache.entries
    ]
    return _print_columns([("MODEL", "PRECISION", "SIZE", "LAST USED"), *rows] if rows else [])


def _doctor(arguments: argparse.Namespace) -> None:
    facts = {"sideloop": sideloop.__version__, **models.machine()}
    print("```")
    try:
        _print_columns(facts.items())
        if arguments.gpu:
            _report_on_gpu(max(map(len, facts)))
    finally:
        print("```")


def _report_on_gpu(width: int) -> None:
    import torch

    from ..gpu_doctor.report import report

    if not torch.cuda.is_available():
        raise sideloop.SideloopError(
            "--gpu needs an NVIDIA GPU and torch's CUDA build. The line for `gpu` says what is here."
        )
    sys.stdout.flush()
    failed = []
    for line in report(torch.device("cuda", torch.cuda.current_device())):
        print(f"{line.name.ljust(width)}   {one_line(line.text)}", flush=True)
        failed += [line.name] * (not line.is_fine)
    if failed:
        raise sideloop.SideloopError(f"These did not pass: {'; '.join(failed)}. Please send us the report above.")


def add_commands(commands: Commands) -> None:
    name = sideloop.DEFAULT_MODEL
    summary = "download a model or its newest commit, and prepare it for a quick start"
    example = f"sideloop pull {name}\nsideloop pull {name} --quantization int4"
    pull = add_command(commands, "pull", _pull, summary, example=example)
    add_command(commands, "list", _list, "list the models on disk", example="sideloop list")
    summary = "describe a model, without reading its weights"
    show = add_command(commands, "show", _show, summary, example="sideloop show HuggingFaceTB/SmolLM3-3B")
    for parser, flags in ((pull, _PULL_FLAGS), (show, _SHOW_FLAGS)):
        parser.add_argument("model", help=_MODEL_HELP)
        add_flags(parser, "model options", flags)

    summary = "show or clear the prepared models, which never touches a download"
    example = f"sideloop cache\nsideloop cache clear {name}\nsideloop cache clear"
    cache = add_command(commands, "cache", _cache, summary, example=example)
    cache.add_argument("verb", nargs="?", choices=["clear"], help="remove prepared models")
    cache.add_argument("model", nargs="?", help="the one to remove (default: all)")
    summary = "describe this machine, for a bug report"
    doctor = add_command(commands, "doctor", _doctor, summary, example="sideloop doctor\nsideloop doctor --gpu")
    doctor.add_argument("--gpu", action="store_true", help="also check the GPU path and time it, on random models")
