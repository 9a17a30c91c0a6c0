"""Sampling tokens from a step's logits, a row for each."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from sideloop_kernels.portable import sampling

from ...errors import InvalidRequestError
from ...protocol.plan import NO_TOKEN_ALLOWED, NOT_A_NUMBER, Sample, Sampled, SampleResult, Scored

_LOWEST_LOGIT = -1e38  # some models rule tokens out with -inf, which is no failure
_MOST_LOGITS_AT_ONCE = 2**24  # sampling takes about ten float32 copies of them

PlacedSamples = Sequence[tuple[Sample, int]]


class HostSampler:
    """The CPU kernel, which gives up the GIL once and sorts nothing."""

    def __init__(self, vocab_size: int, max_samples: int) -> None:
        # Imported here, so that a GPU needs no Numba.
        from sideloop_kernels.cpu import memory, program, sampling, team, vectors

        logits = memory.lazy_floats(max_samples, vectors.whole_vectors(vocab_size))
        self._logits, self._vocab_size = torch.from_numpy(logits), vocab_size
        self._array = logits[:, :vocab_size]
        self._program = program.Program([sampling.sample(logits, vocab_size)])
        self._team = team.Team(1, self._program.scratch_floats)

    def __call__(self, logits: Tensor, wanted: PlacedSamples) -> list[SampleResult]:
        from sideloop_kernels.cpu.program import ForwardPass

        from ..samples import PackedSamples

        samples, rows = PackedSamples(wanted), self._logits[: len(logits)]
        rows[:, self._vocab_size :] = 0
        rows[:, : self._vocab_size].copy_(logits).clamp_(min=_LOWEST_LOGIT)
        self._team.run(self._program, ForwardPass(num_samples=samples.count, samples=samples.address))
        return samples.outcomes(self._array)


def sample_on_device(logits: Tensor, wanted: PlacedSamples, processed: Tensor | None = None) -> list[SampleResult]:
    """Everything comes back in one tensor, so the host waits for the device once. Logprobs are always of `logits`."""
    samples, height = [sample for sample, _ in wanted], max(1, _MOST_LOGITS_AT_ONCE // logits.shape[1])
    most = max((s.sampling.logprobs for s in samples if s.sampling.logprobs is not None), default=None)
    parts = [slice(first, first + height) for first in range(0, len(samples), height)]
    tables = [_tabulate(logits[p], wanted[p], None if processed is None else processed[p], most) for p in parts]
    table = (torch.cat(tables) if len(tables) > 1 else tables[0]).tolist()
    outcomes = [_outcome(row, sample.sampling.logprobs) for row, sample in zip(table, samples, strict=True)]
    for row, sample in enumerate(samples):
        if sample.wants_logits and isinstance(outcomes[row], Sampled):
            outcomes[row] = Sampled(-1, logits=logits[row].float().clamp(min=_LOWEST_LOGIT).cpu().numpy())
    return outcomes


def _tabulate(logits: Tensor, wanted: PlacedSamples, processed: Tensor | None, num_logprobs: int | None) -> Tensor:
    """A row for each sample, which `_outcome` reads."""
    samples, raw = [sample for sample, _ in wanted], logits.float().clamp(min=_LOWEST_LOGIT)
    adjusted = _adjust(raw if processed is None else processed, samples)
    settings = [
        (s.temperature, s.top_k, s.top_p, s.min_p, sampling.uniform(s.seed, sample.completion_index, position))
        for sample, position in wanted
        for s in [sample.sampling]
    ]
    tokens = sampling.choose(adjusted, settings)
    if any(sample.forced is not None for sample in samples):
        forced = sampling.upload(
            [-1 if sample.forced is None else sample.forced for sample in samples], torch.int64, raw.device
        )
        tokens = torch.where(forced < 0, tokens, forced)
    # Token ids are far below 2**24, so float32 holds them exactly.
    table = torch.stack([tokens.float(), raw.amax(-1), adjusted.amax(-1)], 1)
    if num_logprobs is not None:
        scored, temperatures = raw, [sample.sampling.logprobs_temperature for sample in samples]
        if any(temperature != 1 for temperature in temperatures):
            scored = raw / sampling.upload(temperatures, torch.float32, raw.device)[:, None]
        table = torch.cat([table, sampling.score(scored, tokens, num_logprobs)], 1)
    return table


def _adjust(raw: Tensor, samples: Sequence[Sample]) -> Tensor:
    biases = [
        (row, token, bias)
        for row, sample in enumerate(samples)
        for token, bias in {**sample.sampling.logit_bias, **dict.fromkeys(sample.banned_token_ids, -math.inf)}.items()
    ]
    masks = [(row, sample.mask) for row, sample in enumerate(samples) if sample.mask]
    if not (biases or masks) and not any(sample.history or sample.sampling.allowed_token_ids for sample in samples):
        return raw
    logits = raw.clone(memory_format=torch.contiguous_format)
    places: list[int] = []
    counts: list[int] = []
    for row, sample in enumerate(samples):
        if sample.sampling.allowed_token_ids:
            sampling.keep_only(logits[row], sample.sampling.allowed_token_ids)
        used = dict.fromkeys(sample.history, 0) | Counter(sample.history[sample.prompt_length :])
        places += [row * logits.shape[1] + token for token in used]
        counts += used.values()
    if masks:
        sampling.apply_masks(logits, masks)
    if biases:
        sampling.add_biases(logits, biases)
    if places:
        rules = [sample.sampling for sample in samples]
        penalties = [(s.repetition_penalty, s.frequency_penalty, s.presence_penalty) for s in rules]
        sampling.penalize(logits, places, counts, penalties)
    return logits


def _outcome(row: list[float], num_logprobs: int | None) -> SampleResult:
    token, raw_peak, adjusted_peak, *scores = row
    if not math.isfinite(raw_peak):
        return FloatingPointError(NOT_A_NUMBER)
    if adjusted_peak == -math.inf:
        return InvalidRequestError(NO_TOKEN_ALLOWED)
    return Sampled(int(token)) if num_logprobs is None else with_logprobs(int(token), scores, num_logprobs)


def with_logprobs(token: int, scores: list[float], num_logprobs: int) -> Sampled:
    """`scores` is a row of `sampling.score`."""
    logprob, rank, *top = scores
    likeliest = [Scored(int(top[i]), top[len(top) // 2 + i], i + 1) for i in range(num_logprobs)]
    return Sampled(token, [Scored(token, logprob, int(rank)), *likeliest])


def as_sampled_from(logits: Tensor, sample: Sample, token_id: int | None) -> Tensor:
    """One row after bans, biases, penalties and temperature, with -inf for what top-k, top-p and min-p cut."""
    adjusted, rules = _adjust(logits[None], [sample])[0], sample.sampling
    if not rules.temperature:
        return adjusted
    weights = ((adjusted - adjusted.max()) / rules.temperature).exp()
    floor = rules.min_p
    if rules.top_k:
        floor = max(floor, float(weights.topk(rules.top_k).values[-1]))
    if rules.top_p < 1:
        ranked = weights[weights >= floor].sort(descending=True).values
        floor = float(ranked[int((ranked.cumsum(0)[:-1] < rules.top_p * ranked.sum()).sum())])
    kept = weights >= floor
    if token_id is not None:
        kept[token_id] = True  # whichever way the last bit fell at the edge
    return (adjusted / rules.temperature).where(kept, -math.inf)
