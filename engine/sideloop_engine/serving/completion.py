"""One completion on the engine's thread: its tokens, its text, and the decision to stop."""

from __future__ import annotations

import dataclasses
import functools
import time
from array import array
from collections.abc import Sequence

from ..outputs import Logprob
from ..protocol.plan import CARRIED, DRAFTED, Chunk, ChunkResult, Sample, Sampled
from ..structure.reasoning import ThinkingBudget
from ..text.detokenizer import Vocabulary
from ..text.transcript import Transcript
from .job import Job
from .mailbox import Mailbox, Progress
from .speculation import DraftProposer, NgramProposer


class Completion(Job):
    def __init__(self, mailbox: Mailbox, index: int, arrival: int, vocabulary: Vocabulary) -> None:
        self._request = request = mailbox.request
        super().__init__(request.prompt.token_ids, mailbox, index, arrival, vocabulary)
        self._sampling, self._stopping = request.sampling, request.stopping
        reply, budget = request.prompt.reply, request.stopping.thinking_tokens
        self._guide = request.constraint.guide(reply) if request.constraint else None
        self._budget: ThinkingBudget | None = None  # until thinking is over
        if budget is not None:
            self._budget = ThinkingBudget(budget, reply.thinking, reply.thinking_format, reply.closing_tokens)
        skipped = vocabulary.skipped_ids(request.skip_special_tokens, reply.markers)
        if self._guide is not None:
            skipped |= self._stopping.eos_token_ids
        self._transcript = Transcript(
            vocabulary, skipped, self._stopping.stop_strings, self._stopping.include_stop_string, bool(self._guide)
        )
        self.draft = DraftProposer()
        self._output_ids: list[int] = []
        self._logprobs: list[dict[int, Logprob]] = []
        if request.prompt_logprobs is not None and index == 0:
            self.unreported = range(self.prompt_length - 1)
        # The last given token is forced in a step instead, so that it is scored, and can end the reply, like any other.
        self._forced = request.reply_start[-1] if request.reply_start else None
        for token_id in request.reply_start[:-1]:
            self._take(token_id, may_stop=False)
            self._logprobs.append({})

    def chunk(self, num_tokens: int) -> Chunk:
        scoring = (
            self._scoring(num_tokens, self.token_ids, self._request.prompt_logprobs or 0) if self.unreported else None
        )
        return self._chunk(num_tokens, self._sample() if num_tokens == self.gap else None, scoring)

    @property
    def room_ahead(self) -> int:
        if self._guide or self._request.logits_processors or self.gap != 1 or not self.progress.num_tokens:
            return 0  # the first token comes alone, and so at once
        room = self._stopping.max_tokens - len(self._output_ids) - 1
        return min(room, self._budget.room_ahead) if self._budget else room

    @property
    def is_at_last_token(self) -> bool:
        return self.gap == 1 and len(self._output_ids) + 1 >= self._stopping.max_tokens

    @functools.cached_property
    def proposer(self) -> NgramProposer:
        return NgramProposer(self.token_ids)

    def chunk_with_speculation(self, speculative: Sequence[int]) -> Chunk:
        chunk, verifications = self.chunk(1), [self._sample(speculative[: i + 1]) for i in range(len(speculative))]
        known = self.token_ids[:] if speculative[0] == DRAFTED else ()
        return chunk._replace(
            token_ids=[*chunk.token_ids, *speculative], verifications=verifications, known_tokens=known
        )

    def chunk_with_extra_passes(self, count: int) -> Chunk:
        """The runner fills in the blanks at the end of their histories."""
        return self.chunk(1)._replace(extra_passes=[self._sample([0] * (i + 1)) for i in range(count)])

    def following_chunk(self) -> Chunk:
        """For the token that is being sampled now. The runner fills it in, also at the end of the history."""
        return self.chunk_with_extra_passes(1).extra_pass(0)._replace(token_ids=(CARRIED,))

    def _sample(self, after: Sequence[int] = ()) -> Sample:
        sampling, stopping = self._sampling, self._stopping
        too_soon = len(self._output_ids) + len(after) < stopping.min_tokens
        banned = stopping.eos_token_ids | stopping.stop_token_ids if too_soon else frozenset()
        mask = self._guide.mask if self._guide else None
        if (forced := self._forced_token()) is not None:  # the bans are for what the model chooses
            sampling, banned = dataclasses.replace(sampling, allowed_token_ids=(), logit_bias={}), frozenset()
            mask = (1 << forced).to_bytes(-(-stopping.vocab_size // 64) * 8, "little")
        return Sample(
            sampling=sampling,
            completion_index=self.index,
            banned_token_ids=banned,
            history=self.token_ids + array("q", after) if self._sampling.has_penalties else (),
            prompt_length=self.prompt_length,
            mask=mask,
            wants_logits=bool(self._request.logits_processors),
        )

    def _forced_token(self) -> int | None:
        """The next token, if it is the last of `reply_start`, or part of a marker that opens or closes thinking."""
        if self._forced is not None:
            return self._forced
        if self._budget and self._budget.forced is not None:
            return self._budget.forced
        return self._guide.forced if self._guide else None

    def record(self, result: ChunkResult) -> None:
        if result.scores:
            self.mailbox.prompt_logprobs += map(self._named, result.scores)
            self.unreported = self.unreported[len(result.scores) :]
        self.draft.record(result.num_drafted, len(result.tokens) or 1)
        for sampled in result.tokens:
            if sampled.logits is not None:
                from .logits_processors import sample_after  # imports torch

                processors, tokens = self._request.logits_processors, self.token_ids.tolist()
                sampled = sample_after(processors, sampled.logits, self._sample(), tokens, self._forced_token())
            self._append(sampled)
            if self.finished:
                break
        if (states := self._log_states(result, len(self.token_ids) - 1)) and result.tokens:
            self.progress = self.progress._replace(states=states)

    def _take(self, token_id: int, *, may_stop: bool) -> str | None:
        """Add a token, and return the stop string that it completes."""
        self.token_ids.append(token_id)
        self._output_ids.append(token_id)
        stop_string = self._transcript.push(token_id, may_stop=may_stop)
        if self._guide is not None:
            self._guide.advance(token_id, self._transcript.text + self._transcript.held_text)
        if self._budget is not None:
            self._budget.advance(token_id, self._transcript.text + self._transcript.held_text)
            self._budget = None if self._budget.is_over else self._budget
        return stop_string

    def _append(self, sampled: Sampled) -> None:
        cumulative_logprob, self._forced = self.progress.cumulative_logprob, None
        if sampled.logprobs is not None:
            cumulative_logprob += sampled.logprobs[0].logprob
            self._logprobs.append(self._named(sampled))
        stop_string = self._take(sampled.token_id, may_stop=len(self._output_ids) + 1 >= self._stopping.min_tokens)
        text, held_text = self._transcript.text, self._transcript.held_text
        finish_reason, stop_reason = self._reasons(sampled.token_id, stop_string)
        now = time.perf_counter()
        self.progress = Progress(
            text=text + held_text if finish_reason else text,
            held_text="" if finish_reason else held_text,
            num_tokens=len(self._output_ids),
            token_ids=self._output_ids,
            logprobs=self._logprobs,
            cumulative_logprob=cumulative_logprob,
            finish_reason=finish_reason,
            stop_reason=stop_reason,
            num_cached_tokens=self.num_cached,
            first_token_at=self.progress.first_token_at or now,
            last_token_at=now,
        )

    def _reasons(self, token_id: int, stop_string: str | None) -> tuple[str | None, int | str | None]:
        if stop_string is not None:
            return "stop", stop_string
        if token_id in self._stopping.eos_token_ids or (self._guide is not None and self._guide.complete):
            return "stop", None
        if token_id in self._stopping.stop_token_ids and len(self._output_ids) > self._stopping.min_tokens:
            return "stop", token_id
        return "length" if len(self._output_ids) >= self._stopping.max_tokens else None, None
