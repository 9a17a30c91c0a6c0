"""From a model's name to its files."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from ..adapters.finding import CONFIG_FILE, find_adapter, has_weights
from ..adapters.settings import AdapterSettings
from ..checkpoints.checkpoint import find_weights
from ..checkpoints.files import ModelFiles
from ..checkpoints.gguf.choosing import model_files
from ..errors import LoadError
from ..protocol.options import LoadOptions

_Open = Callable[[str, str | None], ModelFiles]  # from a name and a revision


class Found(NamedTuple):
    model: ModelFiles | None  # None for a live model
    adapter: ModelFiles | None  # that named the model as its base
    tokenizer: ModelFiles | None  # if it is not the model's own


def find_files(model: object, options: LoadOptions, check_cancelled: Callable[[], None], **fetching: Any) -> Found:
    """`fetching` are keywords of `ModelFiles`."""
    files = adapter = tokenizer = None
    trust = options.trust_remote_code

    def open_base(name: str, revision: str | None) -> ModelFiles:
        return ModelFiles(name, revision, trust, check_cancelled, lambda _: None, **fetching)

    if isinstance(model, str | os.PathLike):
        files = model_files(model, options.gguf_file, options.revision, trust, check_cancelled, **fetching)
        if not files.chosen:
            files, adapter = _split_off_adapter(files, open_base)
    given = options.tokenizer
    if adapter and given is None and adapter.read_json("tokenizer_config.json"):
        given = adapter.folder
    if isinstance(given, str | os.PathLike):
        tokenizer = ModelFiles(given, None, trust, check_cancelled, **fetching)
    return Found(files, adapter, tokenizer)


def _split_off_adapter(files: ModelFiles, open_base: _Open) -> tuple[ModelFiles, ModelFiles | None]:
    is_whole = files.read_json("config.json") is not None and bool(find_weights(files))
    adapter = None if is_whole and CONFIG_FILE not in files.filenames() else find_adapter(files)
    if is_whole and adapter and not has_weights(adapter):
        warnings.warn(f"{files.name!r} has an {CONFIG_FILE} but no adapter's weights, so it is left out.", stacklevel=1)
        adapter = None
    return (_base_of(adapter, is_whole, open_base) if adapter else files), adapter


def _base_of(files: ModelFiles, is_whole: bool, open_base: _Open) -> ModelFiles:
    """As transformers finds it. A Hub repository's own weights tend to have the adapter merged in, a folder's not."""
    adapter = files.read_json(CONFIG_FILE) or {}
    AdapterSettings(files.name, adapter)  # refused before a long download
    name, way_out = adapter.get("base_model_name_or_path"), "Load the base model, and pass the adapter as lora=."
    if is_whole and (files.is_folder or name in (None, files.name)):
        return files
    if not name or not isinstance(name, str):
        raise LoadError(f"The {CONFIG_FILE} of {files.name!r} names no base_model_name_or_path. {way_out}")
    try:
        return open_base(name, adapter.get("revision"))
    except LoadError as error:
        raise LoadError(f"The base model of {files.name!r} is missing. {error} {way_out}") from error
