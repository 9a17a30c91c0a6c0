"""Getting several tokens from one decoding step: by checking guesses, or by several passes in one call.

A draw depends only on the logits and the position, so neither changes a result.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection
from typing import cast

from .completion import Completion
from .job import Job
from .pacer import Pacer
from .plan import Plan
from .scheduler import Scheduler

_MAX_GUESSES = 11
_MARGIN = 1.5  # by which a guess must be expected to pay, since its chance is only an estimate


def look_ahead(jobs: Collection[Job], scheduler: Scheduler, pacer: Pacer) -> Plan | None:
    """For jobs that each have a grant of one token: a plan that goes further, if one pays."""
    config = scheduler.config
    passes = min(config.max_passes, pacer.passes_worth_joining())
    if not all(job.room_ahead for job in jobs):
        passes = 1  # one that must see each token would be left waiting
    guesses: dict[Job, list[int]] = {}
    if config.speculative:
        guesses, expected = _guess(jobs, scheduler, _MARGIN * pacer.break_even(len(jobs)))
        rows = len(jobs) + sum(map(len, guesses.values()))
        if (len(jobs) + expected) / pacer.seconds(rows, 1) < passes * len(jobs) / pacer.seconds(len(jobs), passes):
            guesses = {}
    if guesses:
        return [cast(Completion, j).chunk_with_guesses(guesses[j]) if j in guesses else j.chunk(1) for j in jobs]
    if passes == 1:
        return None
    counts = [scheduler.reserve(job, min(passes - 1, job.room_ahead)) for job in jobs]
    return [cast(Completion, j).chunk_with_sequels(n) if n else j.chunk(1) for j, n in zip(jobs, counts, strict=True)]


def _guess(jobs: Collection[Job], scheduler: Scheduler, least_chance: float) -> tuple[dict[Job, list[int]], float]:
    """Each job's guesses, with blocks reserved for them, and how many of all should be right."""
    spare_rows, guesses, expected = scheduler.config.max_logit_rows - len(jobs), {}, 0.0
    for job in jobs:
        if most := min(job.room_ahead, _MAX_GUESSES, spare_rows):
            offered = itertools.islice(cast(Completion, job).guesser.guesses(), most)
            likely = list(itertools.takewhile(lambda guess: guess[1] > least_chance, offered))
            if likely := likely[: scheduler.reserve(job, len(likely))]:
                guesses[job] = [token_id for token_id, _ in likely]
                expected += sum(chance for _, chance in likely)
                spare_rows -= len(likely)
    return guesses, expected
