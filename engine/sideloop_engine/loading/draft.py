"""Loading a draft model, as any other model is loaded, and seeing that it suits the one that it drafts for."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, cast

from ..checkpoints.nesting import quantization_of
from ..errors import LoadError
from ..protocol.options import LoadOptions
from .finding import find_files
from .opening import open_found
from .summary import OpenedModel

if TYPE_CHECKING:
    from tokenizers import Tokenizer

    from ..runners.fused.drafting import DraftModel
    from ..runners.fused.runner import FusedRunner

_SHARE_OF_OTHER_TOKENS = 0.01  # the sizes of one family often name their spare and special tokens differently


class Draft(NamedTuple):
    name: str
    model: DraftModel
    tokenizer: Tokenizer


def open_draft(options: LoadOptions, check_cancelled: Callable[[], None]) -> Draft:
    """Floats are rounded to int8, which halves the time of a pass, and hardly changes what it proposes."""
    name, own = cast(str, options.draft_model), LoadOptions(runner="fused", device="cpu", cache=options.cache)
    try:
        found = find_files(name, own, check_cancelled)
        assert found.model is not None
        config = {} if found.model.chosen else found.model.read_json("config.json") or {}
        if config and not quantization_of(config):
            own = dataclasses.replace(own, quantization="int8")
        opened, _ = open_found(name, found, own, check_cancelled)
    except LoadError as error:
        raise LoadError(f"draft_model={name!r} cannot be used. {error}") from error
    runner = cast("FusedRunner", opened.placement.runner)
    model = runner.as_draft()
    runner.close()
    if model.spec.keeps_state:
        raise LoadError(f"draft_model={name!r} has layers that keep a state, and a draft may have only attention.")
    return Draft(name, model, opened.tokenizer.backend)


def check_same_vocabulary(draft: Draft, opened: OpenedModel) -> None:
    ours = opened.tokenizer.backend
    ids = range(0, ours.get_vocab_size(), 7)
    others = [i for i in ids if ours.id_to_token(i) != draft.tokenizer.id_to_token(i)]
    if len(others) > _SHARE_OF_OTHER_TOKENS * len(ids) + 1:
        opened.placement.runner.close()
        raise LoadError(
            f"draft_model={draft.name!r} has another vocabulary: its token {others[-1]} is "
            f"{draft.tokenizer.id_to_token(others[-1])!r}, and the model's is {ours.id_to_token(others[-1])!r}. "
            "Choose a smaller model of the same family."
        )
