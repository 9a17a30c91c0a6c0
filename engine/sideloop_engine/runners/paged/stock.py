"""Calling a stock transformers model with our attention in place of its own."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from ...modules.copies import ModelCopy
from .adapters import AdapterHooks
from .cpu_linear import share_out_products

_SERVING, _SURVEYING = "sideloop", "sideloop_survey"

Attend = Callable[[Tensor, Tensor, Tensor, Any, dict[str, Any]], Tensor]
"""Takes queries, keys and values [1, heads, rows, size], the mask and the keywords. Gives [rows, heads, size]."""


class Outputs(NamedTuple):
    logits: Tensor  # of the wanted rows
    hidden: Tensor | None  # every row's final state, if the model shows it


class MaskRule(NamedTuple):
    """Stands in for a mask in a survey."""

    allows: Callable[..., Tensor]  # of a batch index, a head, a query's position and a key's
    local_size: int | None


class _Current(threading.local):
    attend: Attend | None = None  # not every model passes keywords on to its attention


_current = _Current()


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **keywords: Any) -> Any:
    assert _current.attend is not None
    return _current.attend(query, key, value, attention_mask, keywords)[None], None


def _mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> MaskRule:
    return MaskRule(mask_function, local_size)


AttentionInterface.register(_SERVING, _attention)  # with no mask function, transformers makes no mask
AttentionInterface.register(_SURVEYING, _attention)
AttentionMaskInterface.register(_SURVEYING, _mask)


def _keep_first(kept: list[Tensor], module: Any, args: Any, output: Any) -> None:
    kept[:] = [output[0]]


class StockModel:
    """The model copy's weights in modules of their own. In a survey, each attention is given its `MaskRule`."""

    def __init__(self, model_copy: ModelCopy, *, surveying: bool = False) -> None:
        self.module = model_copy.with_attention(_SURVEYING if surveying else _SERVING)
        share_out_products(self.module)
        self.adapters = AdapterHooks(self.module)
        self._hidden: list[Tensor] = []
        if (decoder := self.module.get_decoder()) is not self.module:
            decoder.register_forward_hook(partial(_keep_first, self._hidden))
        self.parameters = inspect.signature(self.module.forward).parameters

    def __call__(self, tokens: Tensor, positions: Tensor, wanted: Tensor, attend: Attend, **extra: Any) -> Outputs:
        selects = "logits_to_keep" in self.parameters
        arguments = {
            "use_cache": False,
            "return_dict": True,
            **({"logits_to_keep": wanted} if selects else {}),
            **extra,
        }
        _current.attend = attend
        try:
            logits: Tensor = self.module(input_ids=tokens[None], position_ids=positions[None], **arguments).logits[0]
        finally:
            _current.attend = None
            hidden = self._hidden.pop() if self._hidden else None
        by_row = hidden is not None and hidden.shape[:-1] == (1, len(tokens))
        return Outputs(logits if selects else logits[wanted], hidden[0] if hidden is not None and by_row else None)
