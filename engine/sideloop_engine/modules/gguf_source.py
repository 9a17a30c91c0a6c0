"""A GGUF file, seen as a model's config and tensors."""

from __future__ import annotations

import copy
import dataclasses
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import transformers

from ..checkpoints.checkpoint import Checkpoint
from ..checkpoints.files import ModelFiles
from ..checkpoints.gguf.architectures import ARCHITECTURES, config_settings
from ..checkpoints.gguf.header import Entry, GgufFile, read_gguf
from ..checkpoints.gguf.ollama import in_llama_cpps_form
from ..checkpoints.gguf.tensors import FLOAT_TYPES, matrix_of
from ..checkpoints.gguf.vocabulary import generation_settings
from ..errors import LoadError
from ..families.config import DeclinedError
from ..families.gguf_naming import name_tensors
from ..families.naming import stack_experts
from ..families.registry import describe
from ..families.spec import ModelSpec
from .source import FileSource


@dataclass(frozen=True)
class _GgufCheckpoint(Checkpoint):
    entries: dict[str, Entry]

    def main_dtype(self) -> str:
        largest = max(self.entries.values(), key=lambda entry: entry.num_rows * entry.shape[-1])
        return FLOAT_TYPES.get(largest.kind, "bfloat16")


@dataclass(frozen=True)
class GgufSource(FileSource):
    file: GgufFile = dataclasses.field(kw_only=True)
    settings: dict[str, Any] = dataclasses.field(kw_only=True)  # as in a config.json
    spec: ModelSpec | None = dataclasses.field(kw_only=True)  # None if only transformers knows the architecture
    builds_views = False

    @classmethod
    def of(cls, files: ModelFiles, filename: str) -> GgufSource:
        file = in_llama_cpps_form(read_gguf(files, filename))
        if file.settings.get(f"{file.architecture}.attention.causal") is False:
            raise LoadError(f"{file.path} is an embedding model, and only causal language models are supported.")
        if file.architecture not in ARCHITECTURES:
            config = _read_by_transformers(file)
            return cls(files, config, False, file=file, settings={"model_type": config.model_type}, spec=None)
        try:
            settings = config_settings(file)
            config = transformers.AutoConfig.for_model(**copy.deepcopy(settings))
            source = cls(files, config, False, file=file, settings=settings, spec=describe(config, None))
            source.stored  # noqa: B018 - the shapes vouch for the settings, before any of them sizes anything
        except LoadError:
            raise
        except DeclinedError as error:
            raise LoadError(f"{file.path} is not supported: it has {error}.") from None
        except Exception as error:
            raise LoadError(f"The settings of {file.path} do not fit together: {error}") from error
        return source

    def read_json(self, filename: str) -> dict[str, Any] | None:
        if filename == "generation_config.json":
            return generation_settings(self.file)
        return self.settings if filename == "config.json" else None

    @cached_property
    def stored(self) -> Checkpoint:
        entries = self.file.entries
        if self.spec is None:
            return _GgufCheckpoint(
                self.name, {name: matrix_of(e, range(e.num_rows)) for name, e in entries.items()}, entries
            )
        return _GgufCheckpoint(self.name, name_tensors(self.file, self.spec), entries)

    def build(self, dtype: torch.dtype) -> Any:
        from .pretrained import build_from_gguf, build_from_tensors

        if self.stage.of > 1:
            raise LoadError(f"{self.name!r} is a GGUF file, and only the fused runner cuts one into stages.")
        if self.spec is None:
            return build_from_gguf(self.files, self.file.path, self.config, dtype)
        tensors = {}
        for name, tensor in self.stored.tensors.items():
            self.files.check_cancelled()
            tensors[name] = tensor.mapped({}).to(dtype)
        stack_experts(self.spec, tensors)
        maker = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(self.config)]
        return build_from_tensors(maker, self.files, copy.deepcopy(self.config), dtype, tensors)


def _read_by_transformers(file: GgufFile) -> Any:
    unknown = f"{file.path} has the architecture {file.architecture!r}, which sideloop does not implement"
    if file.settings.get("split.count", 0) > 1:
        raise LoadError(f"{unknown}, and transformers reads no file in parts. Join them with llama-gguf-split.")
    try:
        return transformers.AutoConfig.from_pretrained(file.path.parent, gguf_file=file.path.name)
    except Exception as error:
        raise LoadError(f"{unknown}, and transformers cannot read it: {error}") from error
