"""Samples in the form that the CPU sampling kernel reads, and its outcomes in the form that the engine reads.

This uses `array` and not NumPy, whose calls may give up the GIL: 5 ms each beside a busy thread.
"""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterable, Sequence
from typing import Any

from numpy.typing import NDArray

from sideloop_kernels.cpu.pointers import Doubles, Ints, pack_records
from sideloop_kernels.cpu.sampling import NONE_ALLOWED, NOT_FINITE, SampleRecord

from ..errors import InvalidRequestError
from ..protocol.plan import NO_TOKEN_ALLOWED, NOT_A_NUMBER, Sample, Sampled, SampleResult, Scored


class Buffers:
    """Keeps alive the arrays that a kernel's records point to."""

    def __init__(self) -> None:
        self._arrays: list[array[Any]] = []

    def keep(self, buffer: array[Any]) -> array[Any]:
        self._arrays.append(buffer)
        return buffer

    def ints(self, values: Iterable[int] | bytes) -> Ints:
        return Ints.to(self.keep(array("q", values)))

    def records(self, records: Iterable[tuple[Any, ...]]) -> Ints:
        return Ints.to(self.keep(pack_records(*records)))


class _Slot:
    """Where the kernel writes one sample."""

    def __init__(self, num_logprobs: int | None) -> None:
        self._scored = num_logprobs is not None
        self.ids = array("q", [0]) * (2 + (num_logprobs or 0))
        self.logprobs = array("d", [0]) * (1 + (num_logprobs or 0))

    def result(self) -> SampleResult:
        token, rank, *likeliest = self.ids
        if token == NOT_FINITE:
            return FloatingPointError(NOT_A_NUMBER)
        if token == NONE_ALLOWED:
            return InvalidRequestError(NO_TOKEN_ALLOWED)
        if not self._scored:
            return Sampled(token)
        ranks = [rank, *range(1, len(likeliest) + 1)]
        return Sampled(token, list(map(Scored, [token, *likeliest], self.logprobs, ranks)))


class PackedSamples:
    """A `SampleRecord` for each sample and position, in order, at `address`."""

    def __init__(self, wanted: Sequence[tuple[Sample, int]]) -> None:
        self._buffers, self._wanted = Buffers(), wanted
        self._slots = [_Slot(sample.sampling.logprobs) for sample, _ in wanted]
        self.records = [self._record(*placed, slot) for placed, slot in zip(wanted, self._slots, strict=True)]
        self.count, self.address = len(self.records), self._buffers.records(self.records)

    def outcomes(self, logits: NDArray[Any]) -> list[SampleResult]:
        """`logits` are those that the kernel has read."""
        outcomes = [slot.result() for slot in self._slots]
        for row, (sample, _) in enumerate(self._wanted):
            if sample.wants_logits and isinstance(outcomes[row], Sampled):
                outcomes[row] = Sampled(-1, logits=logits[row].copy())
        return outcomes

    def _record(self, sample: Sample, position: int, slot: _Slot) -> SampleRecord:
        sampling, ints = sample.sampling, self._buffers.ints
        biases = {**sampling.logit_bias, **dict.fromkeys(sample.banned_token_ids, -math.inf)}
        return SampleRecord(
            temperature=sampling.temperature,
            top_k=sampling.top_k,
            top_p=sampling.top_p,
            min_p=sampling.min_p,
            seed=sampling.seed,
            completion_index=sample.completion_index,
            position=position,
            repetition_penalty=sampling.repetition_penalty,
            presence_penalty=sampling.presence_penalty,
            frequency_penalty=sampling.frequency_penalty,
            history=ints(sample.history),
            history_length=len(sample.history),
            prompt_length=sample.prompt_length,
            allowed=ints(sampling.allowed_token_ids),
            num_allowed=len(sampling.allowed_token_ids),
            biased=ints(biases),
            biases=Doubles.to(self._buffers.keep(array("d", biases.values()))),
            num_biased=len(biases),
            mask=ints(sample.mask or ()),
            mask_words=len(sample.mask or ()) // 8,
            forced=-1 if sample.forced is None else sample.forced,
            num_logprobs=-1 if sampling.logprobs is None else sampling.logprobs,
            logprobs_temperature=sampling.logprobs_temperature,
            out_ids=Ints.to(slot.ids),
            out_logprobs=Doubles.to(slot.logprobs),
        )
