"""Opening a model that has been found: from the prepared cache if it is there, and otherwise from its files."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from ..protocol.options import LoadOptions
from ..system.deferred import RunApart, run_here
from .finding import Found
from .prepared.stamps import FileStamps
from .summary import OpenedModel

if TYPE_CHECKING:
    from ..runners.fused.drafting import DraftModel
    from .reading import Place


def open_found(
    model: object,
    found: Found,
    options: LoadOptions,
    check_cancelled: Callable[[], None],
    draft: DraftModel | None = None,
    run_apart: RunApart = run_here,
    place_in_stages: Place | None = None,
) -> tuple[OpenedModel, str | None]:
    """With the reason why the prepared cache lacks it, if it does."""
    cache = opened = None
    stamps = FileStamps(found.model, found.tokenizer) if found.model else None
    if stamps and options.cache and options.allows_fused and place_in_stages is None:
        from .prepared.cache import ModelCache  # imports Numba
        from .prepared.reopening import reopen

        cache = ModelCache(stamps, options)
        opened = reopen(cache, stamps.files, options, draft, run_apart, check_cancelled)
    if opened is None:
        from .reading import read_model  # imports torch and transformers

        opened = read_model(model, found, options, stamps, cache, draft, place_in_stages, check_cancelled)
    return opened, cache.obstacle if cache else None
