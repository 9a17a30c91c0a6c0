"""Learning what each attention layer computes, and whether a token depends on anything else.

These checks are exact, so they hold however faint a feature is in the weights at hand, and in any precision.
"""

from __future__ import annotations

import math
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import cache_utils

from sideloop_kernels.paging import AttentionLayer

from ...errors import UnsupportedError
from ...modules.copies import ModelCopy
from ..eager.probing import CAN_SPY, OperationSpy
from .stock import MaskRule, StockModel

_PLAIN_CACHES = {"DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer"}  # the last borrows another layer's keys
_UNDERSTOOD = {"scaling", "softcap", "s_aux", "sliding_window", "dropout", "is_causal"}
# What models pass along to every layer, and no attention function reads.
_PASSENGERS = {"position_ids", "cache_position", "use_cache", "return_dict", "logits_to_keep", "position_embeddings"}
_ROWS = 5


def refuse(reason: str) -> NoReturn:
    raise UnsupportedError("paged", reason)


def _refuse_lookups(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if operation.overloadpacket.__name__ == "index" and any(i is not None and i.numel() > 1 for i in args[1]):
        refuse("its attention mask depends on the tokens")


class _Forgetful(cache_utils.DynamicCache):
    """Keeps nothing, and claims to hold `length` tokens."""

    length = 0

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return key_states, value_states

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length


class Survey:
    """Runs the model with an attention that mixes nothing, so that each row should depend on itself alone."""

    def __init__(self, model_copy: ModelCopy, tokens: list[int], context_length: int) -> None:
        self._model, self._model_copy, self._length = StockModel(model_copy, surveying=True), model_copy, context_length
        self._tokens = torch.tensor(tokens[:_ROWS], device=model_copy.device)
        self._positions = torch.arange(_ROWS, device=model_copy.device).clamp(max=context_length - 1)
        self._calls: list[tuple[Tensor, Tensor, Tensor, Any, dict[str, Any]]] = []

    def attentions(self) -> tuple[list[AttentionLayer], torch.dtype]:
        """What each call of the attention function computes, in order, and the type of its keys and values."""
        if {type(layer).__name__ for layer in self._cache().layers} - _PLAIN_CACHES:
            refuse("it keeps a state besides keys and values")
        if not self._model_copy.has_pluggable_attention():
            refuse("its attention is not pluggable")
        if not CAN_SPY:
            refuse(f"its attention mask cannot be examined under torch {torch.__version__}")
        if "position_ids" not in self._model.parameters:
            refuse("it takes no position_ids")
        usual = self._run(self._positions)
        if not self._calls:
            refuse("its attention is not pluggable")
        dtypes = {tensor.dtype for call in self._calls for tensor in call[:3]}
        if len(dtypes) > 1:
            refuse("its attention mixes precisions")
        masks: dict[int, tuple[int | None, int | None]] = {}
        attentions = [self._describe(masks, *call) for call in self._calls]
        masked = {attention.window or attention.chunk for attention in attentions}
        own = getattr(self._model_copy.module, "stage_layers", None)
        layers = [layer for index, layer in enumerate(self._cache().layers) if own is None or index in own]
        for window in {getattr(layer, "sliding_window", None) for layer in layers} - masked:
            if window and window < self._length:
                refuse(f"its cache keeps a window of {window:,} tokens, and its attention mask has none")
        self._check_independence(usual)
        return attentions, dtypes.pop()

    def _cache(self, length: int = 0) -> _Forgetful:
        cache = _Forgetful(config=self._model_copy.module.config.get_text_config(decoder=True))
        cache.length = length
        return cache

    def _run(self, positions: Tensor, cached: int = 0) -> Tensor:
        """Everything that each row produced: [rows, features]."""

        def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Any, keywords: dict[str, Any]) -> Tensor:
            self._calls.append((queries, keys, values, mask, keywords))
            if {(t.ndim, t.shape[0], t.shape[2]) for t in (queries, keys, values)} != {(4, 1, _ROWS)}:
                refuse("its attention does not take one key for each token")
            return values.new_zeros(_ROWS, queries.shape[1], values.shape[3])

        self._calls = []
        name = "cache" if "cache" in self._model.parameters else "past_key_values"
        everyone = torch.arange(_ROWS, device=positions.device)
        logits, _ = self._model(
            self._tokens, positions, everyone, attend, use_cache=True, **{name: self._cache(cached)}
        )
        seen = [tensor[0].transpose(0, 1).flatten(1) for call in self._calls for tensor in call[:3]]
        return torch.cat([tensor.float() for tensor in (logits.float().clamp(min=-1e30), *seen)], 1)

    def _describe(
        self, masks: dict[int, Any], queries: Tensor, keys: Tensor, values: Tensor, mask: Any, keywords: dict[str, Any]
    ) -> AttentionLayer:
        if not isinstance(mask, MaskRule):
            refuse("it makes its own attention mask")
        given = {name for name, value in keywords.items() if value is not None and value is not False}
        if unknown := given - _UNDERSTOOD - _PASSENGERS:
            refuse(f"its attention takes {min(unknown)}")
        if keywords.get("dropout") or keys.shape[1] != values.shape[1] or queries.shape[1] % keys.shape[1]:
            refuse("its attention has dropout, or heads that do not form groups")
        if id(mask) not in masks:
            masks[id(mask)] = self._window_and_chunk(mask)
        scale, size = keywords.get("scaling"), keys.shape[3]
        heads = queries.shape[1], keys.shape[1], size, values.shape[3]
        scale = 1 / math.sqrt(size) if scale is None else float(scale)
        window, chunk = masks[id(mask)]
        return AttentionLayer(*heads, scale, window, chunk, keywords.get("softcap") or None)

    def _window_and_chunk(self, mask: MaskRule) -> tuple[int | None, int | None]:
        local, keys = mask.local_size, torch.arange(self._length, device=self._model_copy.device)
        edges = (
            0,
            1,
            self._length // 2,
            self._length - 1,
            *((local - 1, local, local + 1, 2 * local) if local else ()),
        )
        asking = sorted({min(position, self._length - 1) for position in edges})
        queries, zero = keys[asking][:, None], keys[0]
        # A rule that looks positions up in a tensor would fail here, which on a GPU ruins the CUDA context.
        with OperationSpy(_refuse_lookups):
            allowed = mask.allows(zero, zero, queries, keys[None])
        for window, chunk in ((None, None), (local, None), (None, local)):
            candidate = AttentionLayer(1, 1, 1, 1, 1.0, window, chunk)
            first = keys[[candidate.first_visible(position) for position in asking]][:, None]
            if torch.equal(allowed.expand(len(asking), -1), (first <= keys) & (keys <= queries)):
                return window, chunk
        refuse("its attention mask is neither causal, nor a sliding window, nor chunked")

    def _check_independence(self, usual: Tensor) -> None:
        if not usual.isfinite().all():
            refuse("its activations are not finite")
        noise = (self._run(self._positions) - usual).abs().max()  # zero, but for a GPU's atomic sums

        def differs(other: Tensor, rows: slice) -> bool:
            return not bool((other[rows] - usual[rows]).abs().max() <= 4 * noise)

        if differs(self._run(self._positions, cached=max(0, self._length - _ROWS)), slice(None)):
            refuse("it takes a token's position from the length of its cache")
        far = torch.cat([self._positions[:-1], self._positions.new_full((1,), self._length - 1)])
        if differs(self._run(far), slice(-1)):
            refuse("the longest sequence in a batch changes how the others' positions are encoded")
        if not self._run_with_poisoned_ends()[1:-1].isfinite().all():
            refuse("it mixes tokens outside its attention")

    def _run_with_poisoned_ends(self) -> Tensor:
        """NaN passes through any sum or product, however small its weight."""

        def poison(module: Any, inputs: Any, embeddings: Tensor) -> Tensor:
            ends = torch.tensor([0, _ROWS - 1], device=embeddings.device)
            return embeddings.index_fill(-2, ends, math.nan)

        hook = self._model.module.get_input_embeddings().register_forward_hook(poison)
        try:
            return self._run(self._positions)
        finally:
            hook.remove()
