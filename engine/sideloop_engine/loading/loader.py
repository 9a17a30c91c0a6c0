"""From a name, a folder or a live model to everything that an engine needs."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import nn

from ..adapters.extraction import CONFIG_FILE, find_adapter, has_weights
from ..adapters.settings import AdapterSettings
from ..adapters.store import AdapterStore
from ..checkpoints.checkpoint import find_weights
from ..checkpoints.files import ModelFiles
from ..checkpoints.gguf.choosing import model_files
from ..errors import InvalidRequestError, LoadError, UnsupportedError
from ..modules import live
from ..modules.snapshot import Snapshot
from ..modules.source import LiveSource, Source
from ..protocol.adapter import Adapter
from ..protocol.checks import brief
from ..protocol.options import LoadOptions
from ..runners.base import Runner
from ..runners.current import CurrentRunner
from ..runners.eager.probing import probe_tokens
from ..scheduling.scheduler import SchedulerConfig
from ..serving.request import Request, RequestRules
from ..text.detokenizer import Vocabulary
from ..text.encoder import PromptEncoder
from ..vision.images import ImagePolicy
from .configs import describe_behaviour, read_rules, read_tokenizer, with_end_of_turn
from .fallback import Handover, announce
from .sizing import Placement
from .towers import TowerLoader, open_files
from .updates import WeightUpdater

if TYPE_CHECKING:
    from ..structure.constraint import Compiler
    from ..vision.tower import Tower

Place = Callable[[Source, LoadOptions, list[int], Callable[[], None]], Placement]  # in this process, or in stages


@dataclass(frozen=True)
class LoadedModel:
    name: str
    options: LoadOptions
    current: CurrentRunner
    updater: WeightUpdater
    adapters: AdapterStore
    default_adapter: Adapter | None  # of an adapter folder that was loaded as the model
    rules: RequestRules
    tokenizer: Any
    prompts: PromptEncoder
    vocabulary: Vocabulary
    images: ImagePolicy
    tower: Tower | None
    _compilers: list[Compiler] = dataclasses.field(default_factory=list)

    @property
    def runner(self) -> Runner:
        return self.current.runner

    @property
    def scheduling(self) -> SchedulerConfig:
        return self.current.scheduling

    @property
    def reuses_prefixes(self) -> bool:
        """A hook may read a value that has changed since a prefix was computed, and nothing shows that."""
        return bool(self.options.enable_prefix_caching) or not self.updater.is_hooked

    def check_servable(self, request: Request, adapter: Adapter | None) -> None:
        """Once the weights are up to date, since that may change the runner."""
        if request.pooling and not self.runner.embeds:
            raise InvalidRequestError(f"The {self.runner.name} runner lacks embed for this model.")
        images = request.prompt.images
        if images and self.runner is not self.current.first:
            raise InvalidRequestError(f"This model reads images only on the fused runner, and {self.current.reason}.")
        if images and adapter and adapter.tower_module:
            raise InvalidRequestError(
                f"The adapter changes {adapter.tower_module}, and a vision tower takes no adapter. "
                "Merge it into its model to use it with images."
            )
        whole = max((image.num_tokens for image in images if image.two_way), default=0)
        if whole > (limit := self.scheduling.max_num_batched_tokens):
            raise InvalidRequestError(
                f"An image's {whole} tokens must fit one step, and max_num_batched_tokens is {limit}. Raise it."
            )
        if whole and request.prompt_logprobs is not None:
            raise InvalidRequestError("This model's image tokens see ahead, so they have no prompt_logprobs. Drop it.")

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
    vision = TowerLoader(source, tokenizer, options)
    tokens = probe_tokens(tokenizer, getattr(source.config.get_text_config(decoder=True), "vocab_size", None))
    try:
        runner, scheduling, sizes, vocab_size, reason = place(source, options, tokens, check_cancelled)
    except UnsupportedError as error:
        way_out = "" if options.runner == "auto" else " Drop runner= to let another try."
        raise LoadError(f"{source.name!r} is not supported: {error}.{way_out}") from error.__cause__
    rules = read_rules(source, tokenizer, vocab_size, sizes.context_length)
    behaviour = [*describe_behaviour(source, tokenizer, rules), *_precision(options)]
    vision.open(runner)
    images = ImagePolicy(vision.refusal, options.allowed_media_domains)
    expander = vision.tower.expander if vision.tower else None
    prompts = PromptEncoder(tokenizer, sizes.context_length, sizes.how_to_lengthen, images, expander, vision.required)
    rules = with_end_of_turn(rules, prompts.end_of_turn())  # not in `behaviour`, so that stored batches know the model
    current = CurrentRunner(runner, scheduling, reason)
    may_hand_over = runner.name == "fused" and not (options.needs_fused or runner.depth > 1 or vision.required)
    hand_over = Handover(current, source, options, sizes.context_length, tokens) if may_hand_over else None
    updater = WeightUpdater(snapshot, current, [*behaviour, *vision.description], hand_over)
    adapters = AdapterStore(lambda: current.runner, options.max_loras, updater.has_embeddings)
    loaded = LoadedModel(
        name=(adapter_files or source).name,
        adapters=adapters,
        default_adapter=adapters.read(adapter_files) if adapter_files else None,
        options=options,
        current=current,
        updater=updater,
        rules=rules,
        tokenizer=tokenizer,
        prompts=prompts,
        vocabulary=Vocabulary(tokenizer.backend_tokenizer, rules.eos_token_ids),
        images=images,
        tower=vision.tower,
    )
    with contextlib.suppress(InvalidRequestError):  # the first constraint will say so
        loaded.compiler()
    if reason and options.runner == "auto":
        announce(loaded.name, current)
    return loaded


def _precision(options: LoadOptions) -> list[str]:
    """Part of a stored batch's fingerprint, which must stay as it is while the later options are unset."""
    rounded_cache = "a float16 cache" if options.kv_cache_dtype == "float16" else None
    return [options.dtype, *filter(None, (options.quantization, rounded_cache))]


def _open(model: object, options: LoadOptions, check_cancelled: Callable[[], None]) -> tuple[Source, ModelFiles | None]:
    """The model's source, and the files of the adapter that named it, if one did."""
    if isinstance(model, str | os.PathLike):
        trust = options.trust_remote_code
        files = model_files(model, options.gguf_file, options.revision, trust, check_cancelled)
        if files.chosen:
            return open_files(files, trust), None
        is_whole = files.read_json("config.json") is not None and bool(find_weights(files))
        adapter_files = None if is_whole and CONFIG_FILE not in files.filenames() else find_adapter(files)
        if is_whole and adapter_files and not has_weights(adapter_files):
            warnings.warn(
                f"{files.name!r} has an {CONFIG_FILE} but no adapter's weights, so it is left out.", stacklevel=1
            )
            adapter_files = None
        if adapter_files:
            files = _base_of(adapter_files, is_whole, trust)
        return open_files(files, trust), adapter_files
    if not isinstance(model, nn.Module):
        raise LoadError(
            f"model must be a Hub name or a folder, a GGUF file or a transformers model, not {brief(model)}."
        )
    for option in ("revision", "gguf_file"):
        if (value := getattr(options, option)) is not None:
            raise LoadError(f"{option}={value!r} applies to Hub models, and this one is in memory.")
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
