"""Where an adapter's files are."""

from __future__ import annotations

import re

from ..checkpoints.checkpoint import find_weights, weight_files
from ..checkpoints.files import ModelFiles
from ..errors import LoadError
from ..protocol.checks import brief

CONFIG_FILE = "adapter_config.json"
STEMS = ("adapter_model.safetensors", "adapter_model.bin")


def find_adapter(files: ModelFiles) -> ModelFiles | None:
    """The files themselves, or their one subfolder: PEFT saves an adapter there unless it is named "default"."""
    names = files.filenames()
    if CONFIG_FILE in names:
        return files
    folders = [name.removesuffix(f"/{CONFIG_FILE}") for name in names if name.endswith(f"/{CONFIG_FILE}")]
    if len(folders) > 1:
        raise LoadError(f"{files.name!r} has several adapters, in the subfolders {brief(folders)}. Pass one of those.")
    return files.within(folders[0]) if folders else None


def has_weights(files: ModelFiles) -> bool:
    return bool(find_weights(files, STEMS) or _shards(files))


def weight_filenames(files: ModelFiles) -> list[str]:
    return weight_files(files, STEMS) if find_weights(files, STEMS) else _shards(files)


def _shards(files: ModelFiles) -> list[str]:
    """transformers gives an adapter's index of shards the name of a model's."""
    return [name for name in files.filenames() if re.fullmatch(r"adapter_model.*-\d{5}-of-\d{5}\.safetensors", name)]
