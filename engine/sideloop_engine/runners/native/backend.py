"""Running each chunk of a plan through the model alone."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...modules.copies import ModelCopy
from ...modules.source import Source
from ...protocol.adapter import Factors
from ...protocol.plan import Chunk, Plan
from ..eager.context import also_between_layers
from ..eager.probing import PROBE_LENGTH
from ..eager.taps import Tap, tapping
from ..eager.trial import Trial
from .stepper import State
from .survey import find_stepper


@dataclass
class _Sequence:
    token_ids: list[int] = field(default_factory=list)
    state: State | None = None
    abandoned: bool = False


class _AbandonedError(Exception):
    pass


class NativeBackend:
    """KV blocks only keep count of memory here, so no prefix can be shared."""

    name = "native"
    attention_parity, embeds = 4096.0, False

    def __init__(self, trial: Trial, model_copy: ModelCopy, *, may_chunk: bool) -> None:
        self._trial, self._may_chunk = trial.cancellable_by(None), may_chunk
        self.adaptable: dict[str, tuple[int, int]] = {}
        self._sequences: dict[int, _Sequence] = {}
        with trial.running():
            self._stepper = stepper = find_stepper(model_copy, trial.tokens, may_chunk=may_chunk)
            short, long = State(), State()
            self.vocab_size = stepper.run(trial.tokens, [PROBE_LENGTH // 2], short).shape[1]
            stepper.run(trial.tokens, [PROBE_LENGTH // 2 + 1], long)
        self.bytes_per_token = max(1, sum(t.nbytes for t in long.tensors()) - sum(t.nbytes for t in short.tensors()))
        if not stepper.caches:
            warnings.warn(
                "This model's cache does not work with the installed transformers, "
                "so each token runs the whole sequence again.",
                stacklevel=1,
            )

    @property
    def model_copy(self) -> ModelCopy:
        return self._stepper.model_copy

    def run(self, plan: Plan, taps: Mapping[int, Tap]) -> tuple[Tensor | None, list[Tensor]]:
        rows = [row for index, chunk in enumerate(plan) for row in self._run(chunk, taps.get(index))]
        return torch.stack(rows) if rows else None, []

    def pack_adapter(self, factors: Factors) -> object:
        raise NotImplementedError

    def _run(self, chunk: Chunk, tap: Tap | None) -> list[Tensor]:
        sequence, stepper = self._sequences.setdefault(chunk.sequence_id, _Sequence()), self._stepper
        sequence.token_ids[chunk.first_position :] = chunk.token_ids
        wanted = [chunk.first_position + row + 1 for row, _ in chunk.sampled_rows()]
        if not (wanted or stepper.takes_chunks or (chunk.reading and chunk.reading.is_last)):
            return []
        # A state that a failed step has touched, or gone past, is made again from the tokens.
        state, sequence.state = sequence.state, None
        if state is None or state.num_computed > chunk.first_position:
            state = State()
        ends = sorted({*wanted, chunk.end_position})
        if stepper.caches and not stepper.takes_chunks:
            whole = min(ends[0], chunk.sample.prompt_length) if chunk.sample else ends[0]
            ends = list(range(state.num_computed + 1 if state.num_computed else whole, chunk.end_position + 1))

        def check() -> None:
            if sequence.abandoned:
                raise _AbandonedError

        def advance(end: int) -> Tensor:
            taps = [tap] if tap else []
            with tapping(stepper.model_copy.module, taps, lambda rows: [(t, slice(None), end - rows) for t in taps]):
                return stepper.advance(state, sequence.token_ids[:end])

        try:
            with also_between_layers(check):  # a prompt that cannot be cut up makes a long step
                passes = ((end, advance(end)) for end in ends)
                rows = [logits for end, logits in passes if end in wanted]
        except _AbandonedError:
            return [torch.zeros(self.vocab_size, dtype=torch.float32, device=self.model_copy.device)] * len(wanted)
        sequence.state = state
        return rows

    def abandon(self, sequence_id: int) -> None:
        if sequence := self._sequences.get(sequence_id):
            sequence.abandoned = True

    def forget(self, sequence_id: int) -> None:
        self._sequences.pop(sequence_id, None)

    def release(self) -> None:
        self._sequences.clear()

    def rebind(self, source: Source, check_cancelled: Callable[[], None]) -> None:
        trial = self._trial.cancellable_by(check_cancelled)
        model_copy = trial.successor(self.model_copy, source)
        with trial.running():
            stepper = find_stepper(model_copy, trial.tokens, may_chunk=self._may_chunk)
        check_cancelled()
        self._stepper = stepper
