"""Going past the next token: by checking speculative ones, by several passes in one call, or by planning a step early.

A sample depends only on the logits and the position, so none of these changes a result.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Collection, Iterator
from operator import itemgetter
from typing import cast

from ..protocol.plan import Chunk, Plan
from ..scheduling.pacer import Pacer
from ..scheduling.scheduler import Scheduler
from .completion import Completion
from .job import Job

_MAX_SPECULATIVE = 11
_MARGIN = 0.08  # by which a speculative token's chance must clear its cost, since both are estimates


def look_ahead(jobs: Collection[Job], scheduler: Scheduler, pacer: Pacer) -> Plan | None:
    """For jobs that each have a grant of one token: a plan that goes further, if one pays."""
    config = scheduler.config
    passes = min(config.max_passes, pacer.passes_worth_joining())
    if not all(job.room_ahead for job in jobs):
        passes = 1  # one that must see each token would be left waiting
    speculative: dict[Job, list[int]] = {}
    if config.speculative:
        speculative, expected = _speculate(jobs, scheduler, pacer)
        rows = len(jobs) + sum(map(len, speculative.values()))
        if expected / pacer.seconds(rows) < passes * len(jobs) / pacer.seconds(len(jobs), passes):
            speculative = {}
    if speculative:
        return [
            cast(Completion, j).chunk_with_speculation(speculative[j]) if j in speculative else j.chunk(1) for j in jobs
        ]
    if passes == 1:
        return None
    counts = [scheduler.reserve(job, min(passes - 1, job.room_ahead)) for job in jobs]
    return [
        cast(Completion, j).chunk_with_extra_passes(n) if n else j.chunk(1) for j, n in zip(jobs, counts, strict=True)
    ]


def follow(running: Plan, scheduler: Scheduler) -> dict[Job, Chunk]:
    """The step after one that is still running, if it is plain decoding that takes everyone along."""
    if not scheduler.runs_only(running):
        return {}
    jobs = [job for job in cast(list[Job], scheduler.running) if not job.is_at_last_token]
    if all(job.room_ahead and job.unread is None for job in jobs) and all(scheduler.reserve(job, 1) for job in jobs):
        return {job: cast(Completion, job).following_chunk() for job in jobs}
    return {}


def _speculate(jobs: Collection[Job], scheduler: Scheduler, pacer: Pacer) -> tuple[dict[Job, list[int]], float]:
    """The proposals that pay, likeliest first and with blocks reserved, and the tokens to expect of the step."""

    def offers(job: Completion) -> Iterator[tuple[float, int, Job]]:
        for token_id, chance in itertools.islice(job.proposer.proposals(), min(job.room_ahead, _MAX_SPECULATIVE)):
            yield chance, token_id, job

    speculative: dict[Job, list[int]] = {}
    rows, expected = len(jobs), float(len(jobs))
    if pacer.break_even(rows, expected) + _MARGIN >= 1:
        return speculative, expected
    everyone = [offers(cast(Completion, job)) for job in jobs if job.room_ahead]
    for chance, token_id, job in heapq.merge(*everyone, key=itemgetter(0), reverse=True):
        if rows >= scheduler.config.max_logit_rows or chance < pacer.break_even(rows, expected) + _MARGIN:
            break
        wanted = len(speculative.get(job, ())) + 1
        if scheduler.reserve(job, wanted) == wanted:
            speculative.setdefault(job, []).append(token_id)
            rows, expected = rows + 1, expected + chance
    return speculative, expected
