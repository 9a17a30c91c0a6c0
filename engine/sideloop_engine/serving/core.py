"""The step function: schedule, execute, record. Everything here runs on the engine's thread."""

from __future__ import annotations

import itertools
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import NamedTuple, cast

from ..errors import EngineError
from ..outputs import Stats
from ..protocol.plan import ChunkResult, Plan
from ..runners.base import RunnerDiedError, Spawn
from ..runners.current import CurrentRunner
from ..scheduling.pacer import Pacer
from ..scheduling.scheduler import Scheduler
from ..system.progress import notify
from ..text.detokenizer import Vocabulary
from .completion import Completion
from .job import Job
from .lookahead import follow, look_ahead
from .mailbox import FINISHED, Ending, Mailbox
from .prompt_clock import PromptClock
from .scoring import kind_of

_Grants = dict[Job, int]


class _Flight(NamedTuple):
    grants: _Grants
    plan: Plan
    started: float
    cpu_before: float  # this thread's
    results: Awaitable[Sequence[ChunkResult]]
    is_early: bool = False  # launched behind the step before it. A job joins it only as it comes out of that one


class EngineCore:
    def __init__(
        self, current: CurrentRunner, spawn: Spawn, vocabulary: Vocabulary, weights_revision: Callable[[], int] = int
    ) -> None:
        self._weights_revision, self._known_revision = weights_revision, weights_revision()
        self.requests: dict[Mailbox, list[Job]] = {}
        self._current, self._spawn, self._vocabulary = current, spawn, vocabulary
        self._start_runner()
        self._arrivals = itertools.count()
        self._flights: deque[_Flight] = deque()
        self._retries: deque[tuple[Job, int]] = deque()
        self._has_run_short = False
        self._prompt_tokens = self._cached_tokens = self._generated_tokens = self._steps = 0

    def _start_runner(self) -> None:
        runner, scheduling = self._current.setup
        self._runner = runner
        self.scheduler, self.alarms = Scheduler(scheduling, runner.forget), runner.alarms
        self._pacer = Pacer(runner.attention_parity, runner.routing, computes_here=runner.depth == 1)
        runner.start(self._spawn)

    def _follow_handover(self) -> None:
        """Unfinished jobs go on as if preempted. The results of a plan in flight are then thrown away."""
        if self._runner is self._current.runner:
            return
        jobs = [job for own in self.requests.values() for job in own if not job.finished]
        for job in jobs:
            self.scheduler.remove(job)
        self._retries.clear()
        self._runner.close()
        self._start_runner()
        for job in jobs:
            self.scheduler.add(job)

    def add(self, mailbox: Mailbox) -> None:
        self._follow_handover()
        request = mailbox.request
        kind = kind_of(request) or Completion
        jobs: list[Job] = [kind(mailbox, i, next(self._arrivals), self._vocabulary) for i in range(request.n)]
        self.requests[mailbox] = jobs
        self._prompt_tokens += len(request.prompt.token_ids) + sum(map(len, request.continuations))
        self.scheduler.add_in_turn(jobs, len(request.prompt.token_ids) - 1 if request.in_turn else 0)
        for job in jobs:
            mailbox.ending.listeners.add(partial(self._runner.abandon, job.id))

    def remove(self, mailbox: Mailbox, *, distrust: bool = False) -> None:
        for job in self.requests.pop(mailbox, ()):
            self.scheduler.remove(job, distrust=distrust)

    @property
    def busy(self) -> bool:
        return bool(self.requests or self._flights)

    def rest(self) -> None:
        self._runner.rest()

    def sleep(self) -> None:
        """It must not be `busy`."""
        self._follow_handover()
        self.scheduler.forget_prefixes()
        self._runner.sleep()

    def stats(self) -> Stats:
        running = len({cast(Job, sequence).mailbox for sequence in self.scheduler.running})
        return Stats(
            running=running,
            waiting=len(self.requests) - running,
            used_blocks=self.scheduler.pool.num_used,
            total_blocks=self.scheduler.pool.num_blocks,
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self._cached_tokens,
            generated_tokens=self._generated_tokens,
            steps=self._steps,
        )

    async def step(self) -> list[tuple[Mailbox, Ending]]:
        """Run one step, and return the requests that it ended. It must be `busy`."""
        if (revision := self._weights_revision()) != self._known_revision:
            self._known_revision = revision
            self._follow_handover()
            self.scheduler.forget_prefixes()
        # Prefills differ in length, so a pipeline queues one plan more than it has stages, to leave none of them idle.
        room = self._runner.depth + (self._runner.depth > 1)
        while len(self._flights) < room and (grants := (retry := self._next_retry()) or self._schedule()):
            self._flights.append(self._launch(grants, may_look_ahead=not retry))
        flight = self._flights.popleft()
        following = self._launch_early(flight) if self._runner.overlaps and not self._retries else None
        try:
            results = await flight.results
        except RunnerDiedError:
            raise
        except Exception as error:
            return self._recover({job: count for job, count in flight.grants.items() if self._land(job, flight)}, error)
        # The first kind waited its turn, and the second would make tokens look cheap.
        if not flight.is_early and all(chunk.final_states is None for chunk in flight.plan):
            seconds = time.perf_counter() - flight.started
            self._pacer.observe(flight.plan, seconds, time.thread_time() - flight.cpu_before)
        self._steps += 1
        ended = []
        for (job, num_tokens), result in zip(flight.grants.items(), results, strict=True):
            if not self._land(job, flight):
                continue
            if ending := self._record(job, num_tokens, result):
                ended.append((job.mailbox, ending))
            elif following and job in following.grants and not job.finished:
                job.flight = following.plan
        return ended

    def _schedule(self) -> _Grants:
        # More groups of decodes than stages would only make each smaller, and a row dearer.
        depth, groups = self._runner.depth, sum(any(len(c.token_ids) == 1 for c in f.plan) for f in self._flights)
        return cast(_Grants, self.scheduler.schedule(self._pacer.prefill_budget, depth, may_decode=groups < depth))

    def _launch(self, grants: _Grants, *, may_look_ahead: bool) -> _Flight:
        for job, num_tokens in grants.items():
            self.scheduler.prepare(job, num_tokens)
        decodes_only = may_look_ahead and all(job.gap == 1 for job in grants)
        further = look_ahead(grants, self.scheduler, self._pacer) if decodes_only else None
        plan = further or [job.chunk(num_tokens) for job, num_tokens in grants.items()]
        for job, num_tokens in grants.items():
            job.flight = plan
            if job.watched and job.num_computed < job.prompt_length and job.index == 0:
                self._time_prompt(job, num_tokens)
            if not job.mailbox.started.is_set():
                job.mailbox.started.set(True)
        execute = self._execute_repacked if self._runner is not self._current.first else self._runner.execute
        return _Flight(grants, plan, time.perf_counter(), time.thread_time(), execute(plan))

    def _time_prompt(self, job: Job, num_tokens: int) -> None:
        """Nobody is woken for this. A reader that shows it looks when it draws."""
        start = job.num_computed
        job.mailbox.prompt_clock = PromptClock(
            num_read=start,
            num_cached=job.num_cached,
            work_left=self._pacer.work_between(start, len(job.token_ids)),
            step_work=self._pacer.work_between(start, start + num_tokens),
            step_started_at=time.perf_counter(),
        ).after(job.mailbox.prompt_clock)

    def _launch_early(self, running: _Flight) -> _Flight | None:
        if not (chunks := follow(running.plan, self.scheduler)):
            return None
        plan = list(chunks.values())
        self._flights.append(_Flight(dict.fromkeys(chunks, 1), plan, 0, 0, self._runner.execute(plan), is_early=True))
        return self._flights[-1]

    async def _execute_repacked(self, plan: Plan) -> Sequence[ChunkResult]:
        return await self._runner.execute(self._current.repack(plan))

    def _land(self, job: Job, flight: _Flight) -> bool:
        """False if the job was preempted or removed meanwhile, which makes its result worthless."""
        if landed := job.flight is flight.plan:
            job.flight = None
        return landed

    def _record(self, job: Job, num_tokens: int, result: ChunkResult) -> Ending | None:
        mailbox = job.mailbox
        if result.error is not None:
            return self._fail(mailbox, result.error)
        self.scheduler.advance(job, num_tokens)
        if ending := mailbox.ending.value:  # the inbox says so too, unless an interrupt cut the cancel short
            self.remove(mailbox)
            return ending
        before = job.progress
        try:
            job.record(result)
        except Exception as error:
            return self._fail(mailbox, error)
        if len(result.tokens) > 1:  # all but the last token have been computed too
            self.scheduler.advance(job, job.gap - 1)
        self.scheduler.roll_back(job)
        if job.progress is not before:
            self._generated_tokens += min(len(result.tokens), job.progress.num_tokens - before.num_tokens)
            if job.index == 0 and not before.num_tokens:
                self._cached_tokens += job.num_cached
            mailbox.publish(job.index, job.progress)
        if job.finished:
            self.scheduler.remove(job)
        if job.finished and all(sibling.finished for sibling in self.requests[mailbox]):
            del self.requests[mailbox]
            return FINISHED
        return None

    def _fail(self, mailbox: Mailbox, cause: Exception) -> Ending:
        self.remove(mailbox, distrust=True)
        message = f"Request {mailbox.request.id} failed with {type(cause).__name__}: {cause}"
        return Ending(error_type=EngineError, message=message, cause=cause)

    def _recover(self, grants: _Grants, error: Exception) -> list[tuple[Mailbox, Ending]]:
        """Retry a failed step one sequence at a time, then in halves. It is final when it cannot be cut."""
        if type(error).__name__ in ("MemoryError", "OutOfMemoryError") and not self._has_run_short:
            self._has_run_short = True
            notify(
                f"a step ran out of memory on {self._runner.device}, and such steps are retried in pieces, which is "
                "slow. Free some memory, or load with a smaller KV cache or a lower max_num_batched_tokens."
            )
        if len(grants) != 1:
            self._retries.extend(grants.items())
            return []
        ((job, num_tokens),) = grants.items()
        if 0 < (fewer := job.cut(num_tokens // 2)) < num_tokens:
            self._retries.appendleft((job, fewer))
            return []
        return [(job.mailbox, self._fail(job.mailbox, error))]

    def _next_retry(self) -> _Grants:
        while self._retries:
            job, num_tokens = self._retries.popleft()
            if job.mailbox in self.requests:
                return {job: num_tokens}
        return {}
