"""Drawing tokens from a step's logits, which have a row for each of its questions."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from sideloop_kernels.portable import sampling

from ...errors import InvalidRequestError
from ...protocol.plan import NO_TOKEN_ALLOWED, NOT_A_NUMBER, Answer, Draw, Drawn, Scored

_LOWEST_LOGIT = -1e38  # some models rule tokens out with -inf, which is no failure

Questions = Sequence[tuple[Draw, int]]


class HostSampler:
    """The CPU kernel, which gives up the GIL once and sorts nothing."""

    def __init__(self, vocab_size: int, max_draws: int) -> None:
        # Imported here, so that a GPU needs no Numba.
        from sideloop_kernels.cpu import memory, program, sampling, team, vectors

        logits = memory.lazy_floats(max_draws, vectors.whole_vectors(vocab_size))
        self._logits, self._vocab_size = torch.from_numpy(logits), vocab_size
        self._array = logits[:, :vocab_size]
        self._program = program.Program([sampling.sample(logits, vocab_size)])
        self._team = team.Team(1, self._program.scratch_floats)

    def __call__(self, logits: Tensor, questions: Questions) -> list[Answer]:
        from sideloop_kernels.cpu.program import Batch

        from ..samples import PackedDraws

        draws, rows = PackedDraws(questions), self._logits[: len(logits)]
        rows[:, self._vocab_size :] = 0
        rows[:, : self._vocab_size].copy_(logits).clamp_(min=_LOWEST_LOGIT)
        self._team.run(self._program, Batch(num_samples=draws.count, samples=draws.address))
        return draws.answers(self._array)


def sample_on_device(logits: Tensor, questions: Questions, processed: Tensor | None = None) -> list[Answer]:
    """Everything comes back in one tensor, so the host waits for the device once. Logprobs are always of `logits`."""
    draws, raw = [draw for draw, _ in questions], logits.float().clamp(min=_LOWEST_LOGIT)
    adjusted = _adjust(raw if processed is None else processed, draws)
    settings = [
        (s.temperature, s.top_k, s.top_p, s.min_p, sampling.uniform(s.seed, draw.sample_index, position))
        for draw, position in questions
        for s in [draw.sampling]
    ]
    tokens = sampling.choose(adjusted, settings)
    if any(draw.forced is not None for draw in draws):
        forced = sampling.upload(
            [-1 if draw.forced is None else draw.forced for draw in draws], torch.int64, raw.device
        )
        tokens = torch.where(forced < 0, tokens, forced)
    # Token ids are far below 2**24, so float32 holds them exactly.
    table = torch.stack([tokens.float(), raw.amax(-1), adjusted.amax(-1)], 1)
    counts = [draw.sampling.logprobs for draw in draws if draw.sampling.logprobs is not None]
    if counts:
        table = torch.cat([table, sampling.score(raw, tokens, max(counts))], 1)
    answers = [_answer(row, draw.sampling.logprobs) for row, draw in zip(table.tolist(), draws, strict=True)]
    for row, draw in enumerate(draws):
        if draw.wants_logits and isinstance(answers[row], Drawn):
            answers[row] = Drawn(-1, logits=raw[row].cpu().numpy().copy())
    return answers


def _adjust(raw: Tensor, draws: Sequence[Draw]) -> Tensor:
    biases = [
        (row, token, bias)
        for row, draw in enumerate(draws)
        for token, bias in {**draw.sampling.logit_bias, **dict.fromkeys(draw.banned_token_ids, -math.inf)}.items()
    ]
    masks = [(row, draw.mask) for row, draw in enumerate(draws) if draw.mask]
    if not (biases or masks) and not any(draw.history or draw.sampling.allowed_token_ids for draw in draws):
        return raw
    logits = raw.clone(memory_format=torch.contiguous_format)
    places: list[int] = []
    counts: list[int] = []
    for row, draw in enumerate(draws):
        if draw.sampling.allowed_token_ids:
            sampling.keep_only(logits[row], draw.sampling.allowed_token_ids)
        used = dict.fromkeys(draw.history, 0) | Counter(draw.history[draw.prompt_length :])
        places += [row * logits.shape[1] + token for token in used]
        counts += used.values()
    if masks:
        sampling.apply_masks(logits, masks)
    if biases:
        sampling.add_biases(logits, biases)
    if places:
        rules = [draw.sampling for draw in draws]
        penalties = [(s.repetition_penalty, s.frequency_penalty, s.presence_penalty) for s in rules]
        sampling.penalize(logits, places, counts, penalties)
    return logits


def _answer(row: list[float], num_logprobs: int | None) -> Answer:
    token, raw_peak, adjusted_peak, *scores = row
    if not math.isfinite(raw_peak):
        return FloatingPointError(NOT_A_NUMBER)
    if adjusted_peak == -math.inf:
        return InvalidRequestError(NO_TOKEN_ALLOWED)
    if num_logprobs is None:
        return Drawn(int(token))
    logprob, rank, *top = scores
    likeliest = [Scored(int(top[i]), top[len(top) // 2 + i], i + 1) for i in range(num_logprobs)]
    return Drawn(int(token), [Scored(int(token), logprob, int(rank)), *likeliest])
