"""Which of a model's files a load reads."""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import Path

SMALL_FILES = re.compile(
    r"((adapter_|generation_|(pre)?processor_)?config|(model\.safetensors|pytorch_model\.bin)\.index|special_tokens_map|added_tokens)\.json"
    r"|(chat_template|vocab|tokenizer|tokenizer_config)\.json|(merges|vocab)\.txt|[^/]*\.(jinja|model|tiktoken)"
    r"|tekken\.json|additional_chat_templates/[^/]*\.jinja"
)
WEIGHTS = re.compile(r"((.*/)?adapter_|pytorch_)?model[^/]*\.(safetensors|bin)")
PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)


def filenames_in(folder: Path) -> list[str]:
    """Of its subfolders, only the adapters, the templates and GGUF files."""
    patterns = ("*", "*/adapter_config.json", "additional_chat_templates/*", "*/*.gguf")
    paths = [path for pattern in patterns for path in folder.glob(pattern)]
    return [path.relative_to(folder).as_posix() for path in paths if path.is_file()]


def small_files(names: Collection[str], with_code: bool) -> list[str]:
    """Those that are wanted before any weights."""
    wanted = [name for name in names if SMALL_FILES.fullmatch(name) or (with_code and name.endswith(".py"))]
    return wanted or [name for name in names if name.endswith("/adapter_config.json")][:1]


def parts_of(filename: str) -> list[str]:
    """All the parts of a split GGUF file, or else the file itself."""
    count = int(part[2]) if (part := PART.search(filename)) else 1
    return [PART.sub(rf"-{number:05}-of-\2", filename) for number in range(1, count + 1)]
