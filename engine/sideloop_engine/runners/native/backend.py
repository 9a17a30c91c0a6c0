"""Running each chunk of a plan through the model alone."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...model.source import Source
from ...model.twin import Twin, storage_address
from ...plan import Chunk, Plan
from ..eager.probing import PROBE_LENGTH
from ..eager.trial import Trial
from .stepper import State, find_stepper


@dataclass
class _Sequence:
    token_ids: list[int] = field(default_factory=list)
    state: State | None = None


class NativeBackend:
    """KV blocks only keep count of memory here, so no prefix can be shared."""

    name = "native"
    attention_parity = 4096.0

    def __init__(self, trial: Trial, twin: Twin, *, may_chunk: bool) -> None:
        self._trial, self._may_chunk = trial, may_chunk
        self._sequences: dict[int, _Sequence] = {}
        with trial.running():
            self._stepper = stepper = find_stepper(twin, trial.tokens, may_chunk=may_chunk)
            short, long = State(), State()
            self.vocab_size = stepper.run(trial.tokens, [PROBE_LENGTH // 2], short).shape[1]
            stepper.run(trial.tokens, [PROBE_LENGTH // 2 + 1], long)
        self.bytes_per_token = max(1, _count_bytes(long, set()) - _count_bytes(short, set()))
        if not stepper.caches:
            warnings.warn(
                "This model's cache does not work with the installed transformers, "
                "so each token runs the whole sequence again.",
                stacklevel=1,
            )

    @property
    def twin(self) -> Twin:
        return self._stepper.twin

    def logits(self, plan: Plan) -> Tensor | None:
        rows = [row for chunk in plan if (row := self._run(chunk)) is not None]
        return torch.stack(rows) if rows else None

    def _run(self, chunk: Chunk) -> Tensor | None:
        sequence, stepper = self._sequences.setdefault(chunk.sequence_id, _Sequence()), self._stepper
        sequence.token_ids[chunk.first_position :] = chunk.token_ids
        if chunk.draw is None and not stepper.takes_chunks:
            return None
        # A state that a failed step has touched, or gone past, is made again from the tokens.
        state, sequence.state = sequence.state, None
        if state is None or state.num_computed > chunk.first_position:
            state = State()
        ends = range(chunk.end_position, chunk.end_position + 1)
        if chunk.draw and stepper.caches and not stepper.takes_chunks:
            ends = range(max(state.num_computed + 1, chunk.draw.prompt_length), chunk.end_position + 1)
        for end in ends:
            logits = stepper.advance(state, sequence.token_ids[:end])
        sequence.state = state
        return logits if chunk.draw else None

    def forget(self, sequence_id: int) -> None:
        self._sequences.pop(sequence_id, None)

    def release(self) -> None:
        self._sequences.clear()

    def rebind(self, source: Source) -> None:
        twin = self._trial.successor(self.twin, source)
        with self._trial.running():
            self._stepper = find_stepper(twin, self._trial.tokens, may_chunk=self._may_chunk)


def _count_bytes(value: object, seen: set[int]) -> int:
    """The size of the tensors that a cache of any make holds."""
    identity = storage_address(value) if isinstance(value, Tensor) else id(value)
    if identity in seen or isinstance(value, type | torch.nn.Module) or callable(value):
        return 0
    seen.add(identity)
    if isinstance(value, Tensor):
        return value.numel() * value.element_size()
    members = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else None
    return sum(_count_bytes(member, seen) for member in members or getattr(value, "__dict__", {}).values())
