"""From a name, a folder or a live model to everything that an engine needs."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from ..adapters.store import AdapterStore
from ..checkpoints.files import ModelFiles
from ..errors import InvalidRequestError
from ..protocol.adapter import Adapter
from ..protocol.options import LoadOptions
from ..protocol.plan import Interior
from ..runners.base import Runner
from ..runners.current import CurrentRunner
from ..scheduling.scheduler import SchedulerConfig
from ..serving.request import Request, RequestRules
from ..system.deferred import Deferred, RunApart, run_here
from ..system.progress import without_repeats
from ..text.detokenizer import Vocabulary
from ..text.encoder import PromptEncoder
from ..text.tokenizer import ChatTokenizer
from ..vision.images import ImagePolicy
from ..vision.layout import ImageExpander
from . import fingerprints
from .draft import check_same_vocabulary, open_draft
from .early_compiling import EarlyCompiler
from .fallback import Handover, announce
from .finding import Found, find_files
from .opening import open_found
from .summary import Identity, OpenedModel, Profile
from .updates import WeightUpdater

if TYPE_CHECKING:
    from ..modules.source import FileSource
    from ..structure.constraint import Compiler
    from ..vision.tower import Tower
    from .reading import Place


@dataclass(frozen=True)
class LoadedModel:
    name: str
    options: LoadOptions
    files: ModelFiles | None  # None for a live model
    profile: Profile
    current: CurrentRunner
    updater: WeightUpdater
    adapters: AdapterStore
    default_adapter: Adapter | None  # of an adapter folder that was loaded as the model
    rules: RequestRules
    tokenizer: ChatTokenizer
    users_tokenizer: Deferred[Any]
    prompts: PromptEncoder
    vocabulary: Vocabulary
    images: ImagePolicy
    tower: Deferred[Tower] | None
    why_unprepared: str | None  # why the prepared cache lacks it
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

    @cached_property
    def _fingerprint_as_loaded(self) -> fingerprints.Fingerprint:
        is_gguf = bool(self.files and self.files.chosen)
        return fingerprints.as_loaded(self.profile.identity, self.tokenizer, self.rules, self.options, is_gguf=is_gguf)

    def fingerprint(self, check_cancelled: Callable[[], None]) -> fingerprints.Fingerprint:
        """Of the weights that are served now. It waits for any update, so it belongs on a thread of its own."""
        users_weights, edition = self.updater.describe_users_weights(check_cancelled)
        return fingerprints.with_users_weights(self._fingerprint_as_loaded, users_weights, edition)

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

    def interior(self, wanted: str) -> Interior:
        if (interior := self.runner.interior) is not None:
            return interior
        if self.runner.depth > 1:
            raise InvalidRequestError(
                f"{wanted} cannot reach layers that are in other processes. Load without pipeline_parallel_size."
            )
        raise InvalidRequestError(f"{wanted} needs a model with a single list of layers, and this has none.")

    def compiler(self) -> Compiler:
        """llguidance holds the GIL while it indexes the vocabulary, so only a load that must be quick puts this off."""
        from ..structure.constraint import Compiler

        if not self._compilers:
            self._compilers.append(Compiler(self.tokenizer.backend, self.rules.vocab_size, self.rules.eos_token_ids))
        return self._compilers[0]


def load_model(
    model: object,
    options: LoadOptions,
    check_cancelled: Callable[[], None],
    run_apart: RunApart = run_here,
    place_in_stages: Place | None = None,
) -> LoadedModel:
    """`check_cancelled` is called often, and raises to give up."""
    check_cancelled()
    with EarlyCompiler(model, options) as compiler:
        found = find_files(model, options, check_cancelled, before_download=compiler.start)
        return load_found(model, found, options, check_cancelled, run_apart, place_in_stages)


def load_found(
    model: object,
    found: Found,
    options: LoadOptions,
    check_cancelled: Callable[[], None],
    run_apart: RunApart = run_here,
    place_in_stages: Place | None = None,
) -> LoadedModel:
    if found.tokenizer and options.tokenizer is None:
        options = dataclasses.replace(options, tokenizer=found.tokenizer.folder)
    with without_repeats():  # a draft, the rounding and the model may each have kernels to compile
        draft = open_draft(options, check_cancelled) if options.draft_model else None
        opened, why_unprepared = open_found(
            model, found, options, check_cancelled, draft.model if draft else None, run_apart, place_in_stages
        )
    if draft:
        check_same_vocabulary(draft, opened)
    return _assemble(opened, found, options, why_unprepared)


def _assemble(opened: OpenedModel, found: Found, options: LoadOptions, why_unprepared: str | None) -> LoadedModel:
    profile, (runner, scheduling, sizes, _, reason), tokenizer, users_tokenizer, snapshot, tower = opened
    vision, length, expander = profile.vision, sizes.context_length, None
    images = ImagePolicy(vision.refusal, options.allowed_media_domains)
    if tower and vision.marks:
        expander = ImageExpander(vision.marks, lambda width, height: tower.get().family.expand(width, height))
    prompts = PromptEncoder(tokenizer, length, sizes.how_to_lengthen, images, expander, vision.required)
    rules = _with_end_of_turn(dataclasses.replace(profile.rules, context_length=length), prompts.end_of_turn())
    current = CurrentRunner(runner, scheduling, reason)
    may_hand_over = runner.name in ("fused", "cuda") and not (
        options.needs_kernels or runner.depth > 1 or vision.required
    )
    hand_over = Handover(current, profile.outline, options, length, profile.probe_tokens) if may_hand_over else None
    reopen = partial(_reopen_files, found.model, options, profile.identity) if found.model else None
    updater = WeightUpdater(snapshot, current, profile.identity.embeddings, hand_over, reopen)
    adapters = AdapterStore(lambda: current.runner, options.max_loras, updater.has_embeddings)
    loaded = LoadedModel(
        name=(found.adapter or found.model or snapshot.get().source).name,
        adapters=adapters,
        default_adapter=adapters.read(found.adapter) if found.adapter else None,
        options=options,
        files=found.model,
        profile=profile,
        current=current,
        updater=updater,
        rules=rules,
        tokenizer=tokenizer,
        users_tokenizer=users_tokenizer,
        prompts=prompts,
        vocabulary=Vocabulary(tokenizer.backend, rules.eos_token_ids),
        images=images,
        tower=tower,
        why_unprepared=why_unprepared,
    )
    if snapshot.value is not None:  # not from the cache
        with contextlib.suppress(InvalidRequestError):  # the first constraint will say so
            loaded.compiler()
    if reason and options.runner == "auto":
        announce(loaded.name, current)
    return loaded


def _reopen_files(
    files: ModelFiles, options: LoadOptions, identity: Identity, check_cancelled: Callable[[], None]
) -> FileSource:
    from .identity import reopen_files  # imports torch and transformers

    return reopen_files(files, options.trust_remote_code, identity.weights, check_cancelled)


def _with_end_of_turn(rules: RequestRules, markers: list[int]) -> RequestRules:
    """Configs often name only the end of a document, which a chat model does not write."""
    if not markers or not rules.eos_token_ids.isdisjoint(markers) or markers[0] >= rules.vocab_size:
        return rules
    return dataclasses.replace(rules, eos_token_ids=rules.eos_token_ids | {markers[0]})
