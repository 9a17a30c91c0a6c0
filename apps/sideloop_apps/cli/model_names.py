"""Telling a model's name from a prompt, without the network."""

from __future__ import annotations

import os
import re

HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*/(?P<name>\w([\w.-]*\w)?))(?P<tag>:[\w.-]+)?", re.ASCII)
_MISSING_PATH = re.compile(r"\S+\.gguf|(\.\.?|~|/\w+)[/\\]\S+")
_WEIGHTS = (".safetensors", ".gguf", "_model.bin", ".bin.index.json")  # not config.json, which many a folder has


def names_a_model(text: str) -> bool:
    path = os.path.expanduser(text)
    if os.path.isdir(path):
        return os.access(path, os.R_OK) and any(name.endswith(_WEIGHTS) for name in os.listdir(path))
    if os.path.exists(path):
        return path.endswith(".gguf")
    if _MISSING_PATH.fullmatch(text):  # a typo is better told than answered
        return True
    if not (match := HUB_NAME.fullmatch(text)):
        return False
    # Nearly every model has a size, a version or a hyphen in its name, which "and/or", "TCP/IP" and "1/2" lack.
    is_marked = re.search("[A-Za-z]{2}", match["name"]) and re.search(r"[\d_-]", match["name"])
    return bool(is_marked or match["tag"]) or _is_downloaded(match["repository"])


def _is_downloaded(repository: str) -> bool:
    from huggingface_hub import constants

    return os.path.isdir(os.path.join(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}"))
