"""Sampling on the device: a step's samples as the kernels' records, and their outcomes on the way back."""

from __future__ import annotations

import functools
import math
from array import array
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from sideloop_kernels.cuda import sampling
from sideloop_kernels.cuda.sampling import FIELDS, NONE_ALLOWED, NOT_FINITE, Record
from sideloop_kernels.portable.sampling import score, uniform, upload

from ...errors import InvalidRequestError
from ...protocol.plan import NO_TOKEN_ALLOWED, NOT_A_NUMBER, Sample, Sampled, SampleResult
from ..eager.sampling import PlacedSamples, with_logprobs
from ..paged.packing import staged

_LARGEST = 1e38


def to_host(tensor: Tensor) -> Tensor:
    """It holds its values once the stream has got this far."""
    return tensor.to("cpu", non_blocking=True, copy=True)


@functools.lru_cache(64)
def _as_bits(tokens: tuple[int, ...]) -> int:
    bits = bytearray(max(tokens) // 8 + 1)
    for token in tokens:
        bits[token // 8] |= 1 << token % 8
    return int.from_bytes(bits, "little")


class Sampler:
    """Its two buffers stay at their addresses, for the graphs. What varies in size goes up apart, when there is any."""

    def __init__(self, vocab_size: int, most_rows: int, device: torch.device) -> None:
        self._device, self._mask_bytes = device, -(-vocab_size // 64) * 8
        self._records = torch.zeros((1 + most_rows) * FIELDS, dtype=torch.float64, device=device)
        self._sampled = torch.zeros(most_rows, dtype=torch.int64, device=device)
        self._lists: Tensor | None = None  # which the records point into

    def load(self, wanted: PlacedSamples, carried: Sequence[int] = ()) -> None:
        """For the next `choose`. `carried` has, for each sample, the place of its row's token among the last step's."""
        parts = [self._parts(sample) for sample, _ in wanted]
        address = 0
        if content := bytearray().join(part for own in parts for part in own):
            self._lists = staged(content, torch.int64, self._device).to(self._device, non_blocking=True)
            address = self._lists.data_ptr()
        records = array("d", [len(wanted)] * FIELDS)
        for row, ((sample, position), own) in enumerate(zip(wanted, parts, strict=True)):
            places = []
            for part in own:
                places.append(address if part else 0)
                address += len(part)
            records.extend(_record(sample, position, places, len(own[1]) // 8, carried[row] if carried else -1))
        self._records[: len(records)].copy_(staged(records, torch.float64, self._device), non_blocking=True)

    def _parts(self, sample: Sample) -> tuple[bytes, ...]:
        """The mask, the biased tokens, their biases and the history."""
        mask = (sample.mask or b"")[: self._mask_bytes]
        if allowed := sample.sampling.allowed_token_ids:
            bits = _as_bits(allowed) & (int.from_bytes(mask, "little") if mask else -1)
            mask = bits.to_bytes(self._mask_bytes, "little")
        biases = {**sample.sampling.logit_bias, **dict.fromkeys(sample.banned_token_ids, -math.inf)}
        amounts = array("d", [min(bias, _LARGEST) for bias in biases.values()])
        return mask, array("q", biases).tobytes(), amounts.tobytes(), array("q", sample.history).tobytes()

    def carry(self, tokens: Tensor) -> Tensor:
        return sampling.carry(tokens, self._sampled)

    def choose(self, logits: Tensor) -> None:
        sampling.sample(logits, self._records, self._sampled)

    def fetch(self, logits: Tensor, wanted: PlacedSamples) -> Iterator[SampleResult]:
        """Queues the copies now. The outcomes may be read once the stream has made them."""
        samples = [sample for sample, _ in wanted]
        tokens, scores = self._sampled[: len(samples)], None
        if counts := [s.sampling.logprobs for s in samples if s.sampling.logprobs is not None]:
            temperatures = upload([s.sampling.logprobs_temperature for s in samples], torch.float32, self._device)
            scaled = logits.float().clamp(min=-_LARGEST) / temperatures[:, None]
            scores = to_host(score(scaled, tokens.clamp(min=0), max(counts)))
        whole = {row: to_host(logits[row].float()) for row, sample in enumerate(samples) if sample.wants_logits}
        return _outcomes(samples, to_host(tokens), scores, whole)


def _record(sample: Sample, position: int, places: list[int], num_biased: int, carried: int) -> Record:
    rules = sample.sampling
    return Record(
        sharpness=rules.temperature and min(max(1 / rules.temperature, 1e-30), 1e30),
        top_k=rules.top_k,
        top_p=rules.top_p,
        floor=max(rules.min_p, 1e-35),
        chance=rules.temperature and uniform(rules.seed, sample.completion_index, position),
        forced=-1 if sample.forced is None else sample.forced,
        mask=places[0],
        biased=places[1],
        biases=places[2],
        num_biased=num_biased,
        history=places[3],
        history_length=len(sample.history),
        prompt_length=sample.prompt_length,
        carried=carried,
        repetition_penalty=min(max(rules.repetition_penalty, 1 / _LARGEST), _LARGEST),
        frequency_penalty=rules.frequency_penalty,
        presence_penalty=rules.presence_penalty,
    )


def _outcomes(
    samples: list[Sample], tokens: Tensor, scores: Tensor | None, whole: dict[int, Tensor]
) -> Iterator[SampleResult]:
    table = [] if scores is None else scores.tolist()
    for row, (sample, token) in enumerate(zip(samples, tokens.tolist(), strict=True)):
        if token == NOT_FINITE:
            yield FloatingPointError(NOT_A_NUMBER)
        elif token == NONE_ALLOWED:
            yield InvalidRequestError(NO_TOKEN_ALLOWED)
        elif sample.wants_logits:
            yield Sampled(-1, logits=whole[row].numpy().copy())
        elif (count := sample.sampling.logprobs) is None:
            yield Sampled(token)
        else:
            yield with_logprobs(token, table[row], count)
