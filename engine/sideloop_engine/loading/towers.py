"""Whether a model reads images here, and through which tower."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

import torch

from ..checkpoints.files import ModelFiles
from ..errors import LoadError
from ..families.wrappers import WRAPPERS
from ..modules.gguf_source import GgufSource
from ..modules.source import FileSource, Source
from ..protocol.options import LoadOptions
from ..runners.base import Runner
from ..vision.families import SUPPORTED, VISION_FAMILIES
from .configs import read_config, without_marks
from .summary import Vision

if TYPE_CHECKING:
    from ..modules.language_source import LanguageSource
    from ..vision.tower import Tower

# transformers also serves these as causal language models. They load as such, and a tower joins where it can.
_OPTIONAL = VISION_FAMILIES.keys() & WRAPPERS.keys()
_REQUIRED = VISION_FAMILIES.keys() - WRAPPERS.keys()


def open_files(files: ModelFiles, trust_remote_code: bool) -> FileSource:
    if files.chosen:
        return GgufSource.of(files, files.chosen)
    config = read_config(files, trust_remote_code)
    if config.model_type not in {*_REQUIRED, "mistral3"}:
        return FileSource(files, config, trust_remote_code)
    from ..modules.language_source import LanguageSource  # transformers' model code takes seconds to import

    return LanguageSource.of(files, config, trust_remote_code)


class TowerLoader:
    """Made before a long download, so that a bad processor is refused early. `open` follows once there is a runner."""

    def __init__(self, source: Source, tokenizer: Any, options: LoadOptions) -> None:
        self._source, self._tokenizer, self._options = source, tokenizer, options
        self._config = getattr(source, "whole_config", source.config)
        self._kind = self._config.model_type if isinstance(source, FileSource) else None
        self.tower: Tower | None = None
        self.language: LanguageSource | None = None  # what the tower is read from
        self.refusal: str | None = None  # why there is no tower
        self.required = self._kind in _REQUIRED  # otherwise a tower changes nothing for a prompt without images
        if self.required:
            if options.pipeline_parallel_size > 1:
                raise LoadError(
                    f"{source.name!r} is a vision model, and a pipeline lacks images. Drop pipeline_parallel_size."
                )
            # A processor's template shows images, where its tokenizer's may not.
            template = (source.read_json("chat_template.json") or {}).get("chat_template")
            if template and options.tokenizer is None:
                tokenizer.chat_template = without_marks(template)
            self.tower = self._prepare(cast("LanguageSource", source))
        elif self._kind not in _OPTIONAL:
            self._refuse(self._why_none())

    def open(self, runner: Runner) -> None:
        if self.tower is not None:
            if runner.name == "native":
                raise LoadError(f"{self._source.name!r} is not supported: the native runner lacks images.")
            language = cast("LanguageSource", self._source)
            self.tower.load(language, language.tower_tensors(), runner.name, torch.device(runner.device))
        elif self._kind in _OPTIONAL:
            self._open_optional(runner, cast(FileSource, self._source))

    @property
    def may_join_on_fused(self) -> bool:
        """Before `open`, which is when an optional tower is tried."""
        names = ("preprocessor_config.json", "processor_config.json")
        return self._kind in _OPTIONAL and any(map(self._source.read_json, names))

    def outcome(self) -> Vision:
        return Vision(self.tower.marks if self.tower else None, self.refusal, self.required)

    def _open_optional(self, runner: Runner, source: FileSource) -> None:
        if runner.name != "fused" or runner.depth > 1:
            return self._refuse("this model reads images only on the fused runner, on a CPU and without a pipeline")
        from ..modules.language_source import LanguageSource

        try:
            language = LanguageSource.of(source.files, source.config, source.trust_remote_code)
            tower = self._prepare(language)
            tower.load(language, language.tower_tensors(), runner.name, torch.device("cpu"))
        except LoadError as error:  # a model that was tuned on text is often saved without its processor
            return self._refuse(f"this copy of the model reads only text: {str(error).rstrip('.')}")
        self.tower = tower

    def _prepare(self, source: LanguageSource) -> Tower:
        from ..vision.tower import Tower

        self.language = source
        return Tower(source, self._tokenizer, self._options)

    def _refuse(self, reason: str) -> None:
        if self._options.mm_processor_kwargs:
            raise LoadError(f"mm_processor_kwargs is for images, and {reason}.")
        self.refusal = reason

    def _why_none(self) -> str:
        if isinstance(self._source, GgufSource):
            return "a GGUF file reads only text here"
        if not hasattr(self._config, "vision_config"):
            return "this model reads only text"
        if self._config.model_type in VISION_FAMILIES:
            return "a model in memory reads only text here. Save it with its processor, and load that folder"
        return f"a model of model_type={self._config.model_type!r} reads only text here. {SUPPORTED} take images"
