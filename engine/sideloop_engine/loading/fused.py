"""Sizing the cache for the fused runner and starting it, whether its weights were just packed or are mapped."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from sideloop_kernels.cpu.matrix import Matrix

from ..families.spec import ModelSpec
from ..protocol.options import LoadOptions
from ..runners.fused.cache import cache_needs
from ..runners.fused.drafting import CACHE_DTYPE, DraftModel
from ..runners.fused.runner import FusedRunner
from ..runners.packed.weights import PackedWeights
from .sizing import Memory, Placement, choose_sizes, schedule_for, with_cache_dtype

_MAX_PASSES = 8
_DRAFT_OVERHEAD = 1.3  # a small model's phases are too short to reach the memory's full speed


class FusedSetup:
    """Raises if the options do not suit the model, which takes no weights to tell."""

    def __init__(self, spec: ModelSpec, options: LoadOptions, draft: DraftModel | None, *, is_gguf: bool) -> None:
        options = with_cache_dtype(options, is_gguf=is_gguf)
        self.spec, self.options = spec, options.with_defaults()
        self.lengths = spec.lengths.held_steady("fused", options)
        self.needs = cache_needs(spec, self.lengths.choose(options), options.fused_cache_dtype)
        self._draft = draft
        if draft:
            drafts = cache_needs(draft.spec, 0, CACHE_DTYPE).bytes_per_token
            self.needs = self.needs._replace(bytes_per_token=self.needs.bytes_per_token + drafts)

    def start(
        self,
        weights: PackedWeights[Matrix],
        check_cancelled: Callable[[], None],
        *,
        is_nested: bool,
        is_mapped: bool,
        is_live: bool = False,
    ) -> Placement:
        options, lengths, needs = self.options, self.lengths, self.needs
        memory = Memory.of_host(weights.num_bytes if is_mapped else 0)
        sizes = choose_sizes(options, lengths, needs, weights.num_bytes, memory)
        if is_live and needs.window and not (options.needs_kernels or options.max_model_len):
            # It may be handed over to a runner that keeps every token, and the context must then stay as it is.
            plain = choose_sizes(options, lengths, needs.without_window(), weights.num_bytes, memory)
            if plain.context_length < sizes.context_length:
                sizes = dataclasses.replace(
                    sizes, context_length=plain.context_length, how_to_lengthen=plain.how_to_lengthen
                )
        limits = dataclasses.replace(
            schedule_for(options, sizes),
            speculative=options.speculative is not False,
            draft_share=self._draft_share(weights),
            max_passes=_MAX_PASSES if self.spec.stage.of == 1 else 1,
            window=needs.window,
            only_window=bool(needs.window and not needs.bytes_per_token),
        )
        runner = FusedRunner(self.spec, weights, limits, options, check_cancelled, nested=is_nested, draft=self._draft)
        return Placement(runner, limits, sizes, self.spec.vocab_size)

    def _draft_share(self, weights: PackedWeights[Matrix]) -> float:
        if (draft := self._draft) is None:
            return 0.0
        return _DRAFT_OVERHEAD * draft.weights.bytes_per_token(draft.spec) / weights.bytes_per_token(self.spec)
