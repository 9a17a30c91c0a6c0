"""Draws in the form that the CPU sampling kernel reads, and its answers in the form that the engine reads.

This uses `array` and not NumPy, whose calls may give up the GIL: 5 ms each beside a busy thread.
"""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterable, Sequence
from typing import Any

from numpy.typing import NDArray

from sideloop_kernels.cpu.pointers import Doubles, Ints, pack_records
from sideloop_kernels.cpu.sampling import NONE_ALLOWED, NOT_FINITE, Sample

from ..errors import InvalidRequestError
from ..protocol.plan import NO_TOKEN_ALLOWED, NOT_A_NUMBER, Answer, Draw, Drawn, Scored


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


class _Answer:
    """Where the kernel writes one draw."""

    def __init__(self, num_logprobs: int | None) -> None:
        self._scored = num_logprobs is not None
        self.ids = array("q", [0]) * (2 + (num_logprobs or 0))
        self.logprobs = array("d", [0]) * (1 + (num_logprobs or 0))

    def result(self) -> Answer:
        token, rank, *likeliest = self.ids
        if token == NOT_FINITE:
            return FloatingPointError(NOT_A_NUMBER)
        if token == NONE_ALLOWED:
            return InvalidRequestError(NO_TOKEN_ALLOWED)
        if not self._scored:
            return Drawn(token)
        ranks = [rank, *range(1, len(likeliest) + 1)]
        return Drawn(token, list(map(Scored, [token, *likeliest], self.logprobs, ranks)))


class PackedDraws:
    """A `Sample` record for each draw and position, in order, at `address`."""

    def __init__(self, questions: Sequence[tuple[Draw, int]]) -> None:
        self._buffers, self._questions = Buffers(), questions
        self._answers = [_Answer(draw.sampling.logprobs) for draw, _ in questions]
        self.samples = [
            self._sample(*question, answer) for question, answer in zip(questions, self._answers, strict=True)
        ]
        self.count, self.address = len(self.samples), self._buffers.records(self.samples)

    def answers(self, logits: NDArray[Any]) -> list[Answer]:
        """`logits` are those that the kernel has read."""
        answers = [answer.result() for answer in self._answers]
        for row, (draw, _) in enumerate(self._questions):
            if draw.wants_logits and isinstance(answers[row], Drawn):
                answers[row] = Drawn(-1, logits=logits[row].copy())
        return answers

    def _sample(self, draw: Draw, position: int, answer: _Answer) -> Sample:
        sampling, ints = draw.sampling, self._buffers.ints
        biases = {**sampling.logit_bias, **dict.fromkeys(draw.banned_token_ids, -math.inf)}
        return Sample(
            temperature=sampling.temperature,
            top_k=sampling.top_k,
            top_p=sampling.top_p,
            min_p=sampling.min_p,
            seed=sampling.seed,
            sample_index=draw.sample_index,
            position=position,
            repetition_penalty=sampling.repetition_penalty,
            presence_penalty=sampling.presence_penalty,
            frequency_penalty=sampling.frequency_penalty,
            history=ints(draw.history),
            history_length=len(draw.history),
            prompt_length=draw.prompt_length,
            allowed=ints(sampling.allowed_token_ids),
            num_allowed=len(sampling.allowed_token_ids),
            biased=ints(biases),
            biases=Doubles.to(self._buffers.keep(array("d", biases.values()))),
            num_biased=len(biases),
            mask=ints(draw.mask or ()),
            mask_words=len(draw.mask or ()) // 8,
            forced=-1 if draw.forced is None else draw.forced,
            num_logprobs=-1 if sampling.logprobs is None else sampling.logprobs,
            out_ids=Ints.to(answer.ids),
            out_logprobs=Doubles.to(answer.logprobs),
        )
