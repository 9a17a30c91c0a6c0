"""From a name, a folder or a live model to everything that an engine needs."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import nn

from ..adapters.extraction import CONFIG_FILE, find_adapter, has_weights
from ..adapters.settings import AdapterSettings
from ..adapters.store import AdapterStore
from ..checkpoints.checkpoint import find_weights
from ..checkpoints.files import ModelFiles
from ..errors import InvalidRequestError, LoadError, UnsupportedError
from ..modules import live
from ..modules.snapshot import Snapshot
from ..modules.source import FileSource, LiveSource, Source
from ..protocol.adapter import Adapter
from ..protocol.checks import brief
from ..protocol.options import LoadOptions
from ..runners.base import Runner
from ..runners.eager.probing import probe_tokens
from ..scheduling.scheduler import SchedulerConfig
from ..serving.request import RequestRules
from ..text.detokenizer import Vocabulary
from ..text.encoder import PromptEncoder
from ..vision.families import SUPPORTED, VISION_FAMILIES
from ..vision.images import ImagePolicy
from .configs import describe_behaviour, read_config, read_rules, read_tokenizer, with_end_of_turn, without_marks
from .sizing import Placement
from .updates import WeightUpdater

if TYPE_CHECKING:
    from ..modules.language_source import LanguageSource
    from ..structure.constraint import Compiler
    from ..vision.tower import Tower

Place = Callable[[Source, LoadOptions, list[int], Callable[[], None]], Placement]  # in this process, or in stages


@dataclass(frozen=True)
class LoadedModel:
    name: str
    options: LoadOptions
    runner: Runner
    updater: WeightUpdater
    adapters: AdapterStore
    default_adapter: Adapter | None  # of an adapter folder that was loaded as the model
    scheduling: SchedulerConfig
    rules: RequestRules
    tokenizer: Any
    prompts: PromptEncoder
    vocabulary: Vocabulary
    images: ImagePolicy
    tower: Tower | None
    _compilers: list[Compiler] = dataclasses.field(default_factory=list)

    @property
    def reuses_prefixes(self) -> bool:
        """A hook may read a value that has changed since a prefix was computed, and nothing shows that."""
        return bool(self.options.enable_prefix_caching) or not self.updater.is_hooked

    def compiler(self) -> Compiler:
        """Made at load, since llguidance holds the GIL while it indexes the vocabulary, and would stall every loop."""
        from ..structure.constraint import Compiler

        if not self._compilers:
            self._compilers.append(Compiler(self.tokenizer, self.rules.vocab_size, self.rules.eos_token_ids))
        return self._compilers[0]


def load_model(model: object, options: LoadOptions, place: Place, check_cancelled: Callable[[], None]) -> LoadedModel:
    """`check_cancelled` is called often, and raises to give up."""
    check_cancelled()
    source, adapter_files = _open(model, options, check_cancelled)
    if adapter_files and options.tokenizer is None and adapter_files.read_json("tokenizer_config.json"):
        options = dataclasses.replace(options, tokenizer=adapter_files.folder)
    snapshot = Snapshot(source)
    tokenizer = read_tokenizer(source, options, check_cancelled)
    read_rules(source, tokenizer, 1, 1)  # so that a bad generation config is refused before a long download
    tower = _prepare_tower(source, tokenizer, options)
    tokens = probe_tokens(tokenizer, getattr(source.config.get_text_config(decoder=True), "vocab_size", None))
    try:
        runner, scheduling, sizes, vocab_size = place(source, options, tokens, check_cancelled)
    except UnsupportedError as error:
        way_out = "" if options.runner == "auto" else " Drop runner= to let another try."
        raise LoadError(f"{source.name!r} is not supported: {error}.{way_out}") from error.__cause__
    images = ImagePolicy(None if tower else _why_no_images(source), options.allowed_media_domains)
    expander = tower.expander if tower else None
    prompts = PromptEncoder(tokenizer, sizes.context_length, sizes.how_to_lengthen, images, expander)
    rules = read_rules(source, tokenizer, vocab_size, sizes.context_length)
    behaviour = [*describe_behaviour(source, tokenizer, rules), *_precision(options)]
    rules = with_end_of_turn(rules, prompts.end_of_turn())  # after that, so that stored batches still know the model
    if tower is not None:
        if runner.name == "native":
            raise LoadError(f"{source.name!r} is not supported: the native runner lacks images.")
        tower.load(cast("LanguageSource", source), torch.device(runner.device))
        behaviour += tower.description
    updater = WeightUpdater(snapshot, runner, behaviour)
    adapters = AdapterStore(runner, options.max_loras, updater.has_embeddings)
    loaded = LoadedModel(
        name=(adapter_files or source).name,
        adapters=adapters,
        default_adapter=adapters.read(adapter_files) if adapter_files else None,
        options=options,
        runner=runner,
        updater=updater,
        scheduling=scheduling,
        rules=rules,
        tokenizer=tokenizer,
        prompts=prompts,
        vocabulary=Vocabulary(tokenizer.backend_tokenizer, rules.eos_token_ids),
        images=images,
        tower=tower,
    )
    with contextlib.suppress(InvalidRequestError):  # the first constraint will say so
        loaded.compiler()
    return loaded


def _prepare_tower(source: Source, tokenizer: Any, options: LoadOptions) -> Tower | None:
    if not hasattr(source, "whole_config"):
        if options.mm_processor_kwargs:
            raise LoadError(f"mm_processor_kwargs is for images, and {_why_no_images(source)}.")
        return None
    if options.pipeline_parallel_size > 1:
        raise LoadError(f"{source.name!r} is a vision model, and a pipeline lacks images. Drop pipeline_parallel_size.")
    from ..vision.tower import Tower

    # A processor's template shows images, where its tokenizer's may not.
    if options.tokenizer is None and (template := (source.read_json("chat_template.json") or {}).get("chat_template")):
        tokenizer.chat_template = without_marks(template)
    return Tower(cast("LanguageSource", source), tokenizer, options)


def _why_no_images(source: Source) -> str:
    kind = source.config.model_type
    if not hasattr(source.config, "vision_config"):
        return "this model reads only text"
    if kind in VISION_FAMILIES:
        return "a model in memory reads only text here. Save it with its processor, and load that folder"
    return f"a model of model_type={kind!r} reads only text here. {SUPPORTED} take images"


def _precision(options: LoadOptions) -> list[str]:
    """Part of a stored batch's fingerprint, which must stay as it is for a model that is not quantized."""
    return [options.dtype, options.quantization] if options.quantization else [options.dtype]


def _open(model: object, options: LoadOptions, check_cancelled: Callable[[], None]) -> tuple[Source, ModelFiles | None]:
    """The model's source, and the files of the adapter that named it, if one did."""
    if isinstance(model, str | os.PathLike):
        trust = options.trust_remote_code
        files = ModelFiles(model, options.revision, trust, check_cancelled)
        is_whole = files.read_json("config.json") is not None and bool(find_weights(files))
        adapter_files = None if is_whole and CONFIG_FILE not in files.filenames() else find_adapter(files)
        if is_whole and adapter_files and not has_weights(adapter_files):
            warnings.warn(
                f"{files.name!r} has an {CONFIG_FILE} but no adapter's weights, so it is left out.", stacklevel=1
            )
            adapter_files = None
        if adapter_files:
            files = _base_of(adapter_files, is_whole, trust)
        if (config := read_config(files, trust)).model_type in VISION_FAMILIES:
            from ..modules.language_source import LanguageSource  # transformers' model code takes seconds to import

            return LanguageSource.of(files, config, trust), adapter_files
        return FileSource(files, config, trust), adapter_files
    if not isinstance(model, nn.Module):
        raise LoadError(f"model must be a Hub name or a folder, or a transformers model, not {brief(model)}.")
    if options.revision is not None:
        raise LoadError(f"revision={options.revision!r} applies to Hub models, and this one is in memory.")
    live.check_servable(inner := live.unwrap(model))
    return LiveSource(inner), None


def _base_of(files: ModelFiles, is_whole: bool, trust_remote_code: bool) -> ModelFiles:
    """As transformers finds it. A Hub repository's own weights tend to have the adapter merged in, a folder's not."""
    adapter = files.read_json(CONFIG_FILE) or {}
    AdapterSettings(files.name, adapter)  # refused before a long download
    name, way_out = adapter.get("base_model_name_or_path"), "Load the base model, and pass the adapter as lora=."
    if is_whole and (files.is_folder or name in (None, files.name)):
        return files
    if not name or not isinstance(name, str):
        raise LoadError(f"The {CONFIG_FILE} of {files.name!r} names no base_model_name_or_path. {way_out}")
    try:
        return ModelFiles(name, adapter.get("revision"), trust_remote_code, files.check_cancelled)
    except LoadError as error:
        raise LoadError(f"The base model of {files.name!r} is missing. {error} {way_out}") from error
