"""Opening a model from the cache alone."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from tokenizers import Tokenizer

from ...checkpoints.files import ModelFiles
from ...errors import LoadError, UnsupportedError
from ...families.wrappers import WRAPPERS
from ...protocol.options import LoadOptions
from ...runners.fused.drafting import DraftModel
from ...system import hardware
from ...system.deferred import Deferred, RunApart
from ...text.tokenizer import ChatTokenizer
from ..fused import FusedSetup
from ..summary import DEFINITION, OpenedModel, Summary
from .cache import ModelCache

if TYPE_CHECKING:
    from ...modules.snapshot import Snapshot
    from ...vision.tower import Tower


def reopen(
    cache: ModelCache,
    files: ModelFiles,
    options: LoadOptions,
    draft: DraftModel | None,
    run_apart: RunApart,
    check_cancelled: Callable[[], None],
) -> OpenedModel | None:
    """None if the load must go the long way, which is also the one that explains a refusal."""
    summary = cache.summary()
    if summary is None or _prefers_gpu(summary, options) or (found := cache.weights(check_cancelled)) is None:
        return None
    spec, weights = found
    try:
        setup = FusedSetup(spec, options, draft, is_gguf=bool(files.chosen))
        is_nested = summary.config["model_type"] in WRAPPERS
        placement = setup.start(weights, check_cancelled, is_nested=is_nested, is_mapped=True)
    except (LoadError, UnsupportedError):
        return None
    backend = Tokenizer.from_buffer(summary.tokenizer_files[DEFINITION].tobytes())
    return OpenedModel(
        summary.profile,
        placement,
        ChatTokenizer(backend, summary.chat_template, summary.special_tokens, summary.response_template),
        Deferred(partial(_tokenizer, summary), run_apart),
        Deferred(partial(_snapshot, summary, files, options)),  # only background tasks ask for it
        Deferred(partial(_tower, summary, files.name, options), run_apart) if summary.tower else None,
    )


def _prefers_gpu(summary: Summary, options: LoadOptions) -> bool:
    """Machines with and without one may share a home folder. Without a driver, torch need not be asked."""
    if options.needs_fused or options.device == "cpu" or summary.gpu_support is None:
        return False
    if summary.gpu_support == "cuda" and "torch" not in sys.modules and not hardware.has_nvidia_driver():
        return False
    import torch

    return torch.cuda.is_available()


def _tokenizer(summary: Summary) -> Any:
    from .standing_in import tokenizer_of

    return tokenizer_of(summary)


def _snapshot(summary: Summary, files: ModelFiles, options: LoadOptions) -> Snapshot:
    from .standing_in import snapshot_of

    return snapshot_of(summary, files, options.trust_remote_code)


def _tower(summary: Summary, name: str, options: LoadOptions) -> Tower:
    from .standing_in import tower_of

    return tower_of(summary, name, options)
