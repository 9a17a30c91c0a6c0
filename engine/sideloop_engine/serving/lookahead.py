"""Going past the next token: by checking speculative ones, by several passes in one call, or by planning a step early.

A sample depends only on the logits and the position, so none of these changes a result.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Collection, Iterator
from operator import itemgetter
from typing import cast

from ..protocol.plan import DRAFTED, Chunk, Plan
from ..scheduling.pacer import Pacer
from ..scheduling.scheduler import Scheduler
from .completion import Completion
from .job import Job
from .speculation import DraftProposer, NgramProposer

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
        speculative, expected, drafting = _speculate(jobs, scheduler, pacer)
        rows = len(jobs) + sum(map(len, speculative.values()))
        if expected / pacer.seconds(rows, 1, drafting) < passes * len(jobs) / pacer.seconds(len(jobs), passes):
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


def _speculate(jobs: Collection[Job], scheduler: Scheduler, pacer: Pacer) -> tuple[dict[Job, list[int]], float, float]:
    """The proposals that pay, likeliest first and with blocks reserved; the tokens to expect; and the draft's work."""
    share = scheduler.config.draft_share

    def offers(job: Completion) -> Iterator[tuple[float, int, Job]]:
        best: NgramProposer | DraftProposer = job.proposer
        if share and next(job.draft.proposals())[1] > next(best.proposals(), (0, 0.0))[1]:
            best = job.draft
        for token_id, chance in itertools.islice(best.proposals(), min(job.room_ahead, _MAX_SPECULATIVE)):
            yield chance, token_id, job

    speculative: dict[Job, list[int]] = {}
    rows, expected, draft_passes = len(jobs), float(len(jobs)), 0
    if pacer.break_even(rows, expected) + _MARGIN >= 1:
        return speculative, expected, 0.0
    everyone = [offers(cast(Completion, job)) for job in jobs if job.room_ahead]
    for chance, token_id, job in heapq.merge(*everyone, key=itemgetter(0), reverse=True):
        wanted = len(speculative.get(job, ())) + 1
        deepens = token_id == DRAFTED and wanted > draft_passes  # sequences share the draft's passes
        cost = pacer.break_even(rows, expected, share * draft_passes, share * deepens)
        if rows >= scheduler.config.max_logit_rows or chance < cost + _MARGIN:
            break
        if scheduler.reserve(job, wanted) == wanted:
            speculative.setdefault(job, []).append(token_id)
            rows, expected, draft_passes = rows + 1, expected + chance, draft_passes + deepens
    return speculative, expected, share * draft_passes
