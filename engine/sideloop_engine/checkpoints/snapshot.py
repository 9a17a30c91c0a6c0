"""One commit of a model in the Hub library's cache.

This follows the cache's layout by itself, since the library's readers take a quarter of a second to import.
"""

from __future__ import annotations

import json
import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import constants

from .filenames import WEIGHTS, filenames_in, parts_of

Listing = dict[str, int | None]  # each file of a commit, with its size

_TREE_FORMAT = 1
_PREFERRED_WEIGHTS = (
    "adapter_model.safetensors",
    "adapter_model.bin",
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_TOKENIZER_FILES = ("tokenizer.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja")


@dataclass(frozen=True)
class Snapshot:
    repository: Path
    commit: str

    @classmethod
    def of(cls, name: str, revision: str) -> Snapshot:
        """Where the revision pointed when it was last looked up. It need not exist."""
        repository = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}").expanduser().absolute()
        with suppress(OSError, ValueError):
            return cls(repository, (repository / "refs" / revision).read_text().strip())
        return cls(repository, revision)

    @property
    def folder(self) -> Path:
        return self.repository / "snapshots" / self.commit

    def exists(self) -> bool:
        return os.path.isdir(self.folder)

    def newest_first(self) -> list[Snapshot]:
        """Every snapshot of the repository."""
        folders = sorted(filter(os.path.isdir, self.folder.parent.iterdir()), key=os.path.getmtime, reverse=True)
        return [Snapshot(self.repository, folder.name) for folder in folders]

    def become(self, revision: str) -> None:
        if revision != self.commit:
            reference, draft = self.repository / "refs" / revision, self.repository / f"{os.urandom(8).hex()}.tmp"
            with suppress(OSError):  # a cache may be read-only
                reference.parent.mkdir(parents=True, exist_ok=True)
                draft.write_text(self.commit)
                draft.replace(reference)

    def listing(self) -> Listing | None:
        """As `snapshot_download` records it."""
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            tree = json.loads((self.repository / "trees" / f"{self.commit}.json").read_bytes())
            if tree["format_version"] == _TREE_FORMAT:
                return {name: entry["size"] for name, entry in tree["files"].items()}
        return None

    def has(self, *names: str) -> bool:
        return all(os.path.isfile(self.folder / name) for name in names)

    def has_any_weights(self) -> bool:
        paths = self.folder.rglob("*")
        return any(path.suffix.lower() == ".gguf" or WEIGHTS.fullmatch(path.name) for path in paths)

    def has_all_weights(self, names: Collection[str], chosen: str | None = None) -> bool:
        """Those that a load would read, if the repository has these files."""
        if chosen:
            return self.has(*parts_of(chosen))
        if (preferred := next((name for name in _PREFERRED_WEIGHTS if name in names), None)) is None:
            return self.has(*filter(WEIGHTS.fullmatch, names))
        if not preferred.endswith(".json"):
            return self.has(preferred)
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            return self.has(*set(json.loads((self.folder / preferred).read_bytes())["weight_map"].values()))
        return False

    def is_evidently_whole(self, with_code: bool, needs_weights: bool) -> bool:
        """Without a listing. transformers records none, but marks each file that it asked for in vain."""
        names = filenames_in(self.folder)
        if not self._lacks("tokenizer_config.json") and not self._knows("tokenizer_config.json", *_TOKENIZER_FILES):
            return False
        if with_code and self._mentions("auto_map", "config.json", "tokenizer_config.json"):
            return False  # its code may import any file
        if not any(map(WEIGHTS.fullmatch, names)):
            return not needs_weights and self.has("tokenizer_config.json") and self._lacks("config.json")
        if self._mentions("vision_config", "config.json") and not (
            self._knows("processor_config.json", "preprocessor_config.json")
            and (self.has("chat_template.jinja") or self._knows("chat_template.json"))
        ):
            return False
        if self.has("adapter_config.json"):
            return any(name.startswith("adapter_model.") for name in names)
        is_described = self.has("config.json") and self._knows("generation_config.json")
        return is_described and any(name in names for name in _PREFERRED_WEIGHTS) and self.has_all_weights(names)

    def _lacks(self, name: str) -> bool:
        """The repository does, at this commit."""
        return os.path.isfile(self.repository / ".no_exist" / self.commit / name)

    def _knows(self, *names: str) -> bool:
        return all(self.has(name) or self._lacks(name) for name in names)

    def _mentions(self, key: str, *names: str) -> bool:
        return any(f'"{key}"'.encode() in (self.folder / name).read_bytes() for name in names if self.has(name))
