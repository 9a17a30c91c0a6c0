"""Opening a model through transformers, which is the authority on configs and tokenizers."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from torch import nn

from ..errors import LoadError, UnsupportedError
from ..modules import live
from ..modules.snapshot import Snapshot
from ..modules.source import FileSource, LiveSource, Source
from ..protocol.checks import brief
from ..protocol.options import LoadOptions
from ..runners.eager.probing import probe_tokens
from ..system.deferred import Deferred
from . import placing
from .configs import chat_tokenizer, read_rules, read_tokenizer
from .fallback import outline_of
from .finding import Found
from .identity import identify
from .prepared.stamps import FileStamps
from .sizing import Placement
from .summary import OpenedModel, Profile
from .towers import TowerLoader, open_files

if TYPE_CHECKING:
    from ..runners.fused.drafting import DraftModel
    from .prepared.cache import ModelCache

Place = Callable[[Source, LoadOptions, list[int], Callable[[], None]], Placement]


def read_model(
    model: object,
    found: Found,
    options: LoadOptions,
    stamps: FileStamps | None,
    cache: ModelCache | None,
    draft: DraftModel | None,
    place: Place | None,
    check_cancelled: Callable[[], None],
) -> OpenedModel:
    source = open_files(found.model, options.trust_remote_code) if found.model else _live_source(model, options)
    snapshot = Snapshot(source)
    if cache and not type(source.config).__module__.startswith("transformers."):
        cache.obstacle, cache = "its config has code of its own", None  # which no stamp covers
    tokenizer = read_tokenizer(source, options, found.tokenizer)
    read_rules(source, tokenizer, 1, 1)  # so that a bad generation config is refused before a long download
    vision = TowerLoader(source, tokenizer, options)
    tokens = probe_tokens(tokenizer, getattr(source.config.get_text_config(decoder=True), "vocab_size", None))
    try:
        placement = (place or partial(placing.place, cache=cache, draft=draft))(
            source, options, tokens, check_cancelled
        )
    except UnsupportedError as error:
        way_out = "" if options.runner == "auto" else " Drop runner= to let another try."
        raise LoadError(f"{source.name!r} is not supported: {error}.{way_out}") from error.__cause__
    rules = read_rules(source, tokenizer, placement.vocab_size, placement.sizes.context_length)
    vision.open(placement.runner)
    try:
        identity = identify(source, stamps, options, check_cancelled)
    except BaseException:  # a pipeline's processes are running by now
        placement.runner.close()
        raise
    profile = Profile(rules, identity, vision.outcome(), outline_of(source.config), tokens)
    if cache and placement.runner.name == "fused" and isinstance(source, FileSource):
        from .prepared.standing_in import summarise

        cache.keep_summary(partial(summarise, profile, source, tokenizer, vision))
    return OpenedModel(
        profile,
        placement,
        chat_tokenizer(tokenizer),
        Deferred(partial(copy.deepcopy, tokenizer)),
        Deferred.ready(snapshot),
        Deferred.ready(vision.tower) if vision.tower else None,
    )


def _live_source(model: object, options: LoadOptions) -> LiveSource:
    if not isinstance(model, nn.Module):
        raise LoadError(
            f"model must be a Hub name or a folder, a GGUF file or a transformers model, not {brief(model)}."
        )
    for option in ("revision", "gguf_file"):
        if (value := getattr(options, option)) is not None:
            raise LoadError(f"{option}={value!r} applies to Hub models, and this one is in memory.")
    live.check_servable(inner := live.unwrap(model))
    return LiveSource(inner)
