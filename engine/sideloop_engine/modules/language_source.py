"""A vision model's files, seen as an ordinary language model with a tower beside it."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import transformers
from torch import Tensor

from ..checkpoints.checkpoint import Checkpoint, read_checkpoint
from ..checkpoints.files import ModelFiles
from ..checkpoints.nesting import language_name, quantization_of
from ..checkpoints.quantized.formats import join_quantized, unreadable_setting
from ..errors import LoadError
from ..families.wrappers import language_config
from .pretrained import build_from_tensors
from .source import FileSource


@dataclass(frozen=True)
class LanguageSource(FileSource):
    whole_config: Any = None

    @classmethod
    def of(cls, files: ModelFiles, config: Any, trust_remote_code: bool) -> LanguageSource:
        language = _language_config(config)
        if settings := quantization_of(config):
            if setting := unreadable_setting(settings):
                raise LoadError(
                    f"{files.name!r} is a vision model, and {setting} in its quantization_config is not supported."
                )
            language.quantization_config = settings
        return cls(files, language, trust_remote_code, whole_config=config)

    @cached_property
    def stored(self) -> Checkpoint:
        """The tower's tensors keep their names."""
        tensors = read_checkpoint(self.files).tensors
        return Checkpoint(self.name, {language_name(name) or name: tensor for name, tensor in tensors.items()})

    def build(self, dtype: torch.dtype) -> Any:
        if self.stage.of > 1:
            raise LoadError(f"{self.name!r} is a vision model, and only the fused runner cuts one into stages.")
        if quantization_of(self.config):
            raise LoadError(
                f"{self.name!r} is a quantized vision model, which only the fused runner has. Pass device='cpu'."
            )
        maps: dict[str, Any] = {}
        tensors = {name: tensor.mapped(maps) for name, tensor in self.stored.tensors.items() if language_name(name)}
        maker = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(self.config)]
        return build_from_tensors(maker, self.files, copy.deepcopy(self.config), dtype, tensors)

    def tower_tensors(self) -> dict[str, Tensor]:
        """Under their stored names, for the whole model with no layers of language and one token."""
        tensors, maps = {}, dict[str, Any]()
        for name, tensor in join_quantized(read_checkpoint(self.files).tensors, quantization_of(self.config)).items():
            own = language_name(name) or ""
            if not own.startswith("model.layers."):
                whole = tensor.mapped(maps)
                tensors[name] = whole[:1] if "embed_tokens" in own or "lm_head" in own else whole
        return tensors


def _language_config(whole: Any) -> Any:
    config = language_config(whole)
    if whole.model_type.startswith("qwen2"):  # Qwen2, but for the positions of an image's tokens
        settings = {name: value for name, value in config.to_dict().items() if name != "model_type"}
        rope = {name: value for name, value in config.rope_parameters.items() if name not in ("mrope_section", "type")}
        config = transformers.AutoConfig.for_model("qwen2", **settings | {"rope_parameters": rope})
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise LoadError(f"Its language model, of model_type={config.model_type!r}, is not supported.")
    return config
