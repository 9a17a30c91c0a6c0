"""Models on disk, our cache and the machine: what `sideloop pull`, `list`, `show`, `cache` and `doctor` call."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, TypeVar

from sideloop_engine.errors import LoadError
from sideloop_engine.inventory.records import Cache, CacheEntry, Description, LocalModel, Pulled
from sideloop_engine.protocol.checks import brief
from sideloop_engine.protocol.options import LoadOptions, parse_options

from ._bridge.background import BackgroundTask, CheckCancelled

__all__ = [
    "Cache",
    "CacheEntry",
    "Description",
    "LocalModel",
    "Pulled",
    "cache",
    "clear_cache",
    "describe",
    "machine",
    "on_disk",
    "pull",
]

_T = TypeVar("_T")


def _with_files(
    work: Callable[[LoadOptions, CheckCancelled], _T], model: object, keywords: dict[str, Any], failure: str
) -> _T:
    if not isinstance(model, str | os.PathLike):
        raise LoadError(f"model must be a Hub name, a folder or a GGUF file, not {brief(model)}.")
    options = parse_options(keywords)
    if options.pipeline_parallel_size > 1:
        raise LoadError("pipeline_parallel_size is for a load, whose stages each read their own layers. Drop it.")
    return BackgroundTask(lambda check: work(options, check), f"{os.fspath(model)!r} could not be {failure}.").result()


def pull(model: str | os.PathLike[str], **options: Any) -> Pulled:
    """Download the model's newest commit, and prepare it for a `load` with these options."""

    def work(checked: LoadOptions, check_cancelled: CheckCancelled) -> Pulled:
        from sideloop_engine.inventory import pulling

        return pulling.pull(model, checked, check_cancelled)

    return _with_files(work, model, options, "pulled")


def describe(model: str | os.PathLike[str], **options: Any) -> Description:
    """What a `load` with these options would give. The weights are neither downloaded nor read."""

    def work(checked: LoadOptions, check_cancelled: CheckCancelled) -> Description:
        from sideloop_engine.inventory import describing
        from sideloop_engine.loading.finding import find_files

        return describing.describe(find_files(model, checked, check_cancelled, fetch_chosen=False), checked)

    return _with_files(work, model, options, "described")


def on_disk() -> list[LocalModel]:
    """The language models in the Hub's cache, and the folders and files that are prepared. The newest is first."""
    from sideloop_engine.inventory.listing import list_models

    return list_models()


def cache() -> Cache:
    """The prepared cache."""
    from sideloop_engine.inventory.listing import read_cache

    return read_cache()


def clear_cache(model: str | os.PathLike[str] | None = None) -> int:
    """Remove one model or all from the prepared cache, and return the bytes freed. Open handles keep working."""
    from sideloop_engine.inventory import listing

    return listing.clear_cache(model)


def machine() -> dict[str, str]:
    """Versions, cores, vector instructions, memory, GPUs and caches, for a bug report."""
    from sideloop_engine.inventory.machine import describe_machine

    return describe_machine()
