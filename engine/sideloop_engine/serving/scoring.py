"""Jobs that read a text and write none."""

from __future__ import annotations

from collections.abc import Callable

from ..outputs import Logprob
from ..protocol.plan import Chunk, ChunkResult
from ..text.detokenizer import Vocabulary
from .job import Job
from .mailbox import Mailbox, Progress
from .request import Request


class Continuation(Job):
    """A completion whose tokens are given. Its siblings share the prompt through the prefix cache."""

    def __init__(self, mailbox: Mailbox, index: int, arrival: int, vocabulary: Vocabulary) -> None:
        prompt, self._given = mailbox.request.prompt.token_ids, mailbox.request.continuations[index]
        self._whole = prompt + self._given
        super().__init__(self._whole[:-1], mailbox, index, arrival, vocabulary)
        self.unreported = range(len(prompt) - 1, len(self.token_ids))
        self._logprobs: list[dict[int, Logprob]] = []

    def chunk(self, num_tokens: int) -> Chunk:
        return self._chunk(num_tokens, scoring=self._scoring(num_tokens, self._whole, 0))

    def record(self, result: ChunkResult) -> None:
        self._logprobs += map(self._named, result.scores)
        self.unreported = self.unreported[len(result.scores) :]
        if not self.unreported:
            self.progress = Progress(
                num_tokens=len(self._given),
                token_ids=self._given,
                logprobs=self._logprobs,
                cumulative_logprob=sum(step[t].logprob for t, step in zip(self._given, self._logprobs, strict=True)),
                finish_reason="stop",
                num_cached_tokens=self.num_cached,
            )


class Embedding(Job):
    """The mean of a text's final hidden states, or the last of them."""

    needs_logits = False

    def __init__(self, mailbox: Mailbox, index: int, arrival: int, vocabulary: Vocabulary) -> None:
        super().__init__(mailbox.request.continuations[index], mailbox, index, arrival, vocabulary)
        everything = range(len(self.token_ids))
        self.unreported = everything if mailbox.request.pooling == "mean" else everything[-1:]
        self._count, self._sum = len(self.unreported), 0.0

    def chunk(self, num_tokens: int) -> Chunk:
        return self._chunk(num_tokens, pooled=len(self.unreported_within(num_tokens)))

    def record(self, result: ChunkResult) -> None:
        if result.hidden is not None:
            if not abs(result.hidden).max() < float("inf"):
                raise FloatingPointError("the model's hidden states are NaN or infinite")
            total = self._sum = result.hidden + self._sum
            self.unreported = range(self.num_computed, self.unreported.stop)
            if not self.unreported:
                self.progress = Progress(finish_reason="stop", pooled=total / self._count)


class StateReading(Job):
    """The outputs of some layers over a prompt."""

    def __init__(self, mailbox: Mailbox, index: int, arrival: int, vocabulary: Vocabulary) -> None:
        tokens = mailbox.request.prompt.token_ids + mailbox.request.continuations[index]
        super().__init__(tokens, mailbox, index, arrival, vocabulary)

    def chunk(self, num_tokens: int) -> Chunk:
        return self._chunk(num_tokens)

    def record(self, result: ChunkResult) -> None:
        states = self._log_states(result, len(self.token_ids))
        if not self.gap:
            self.progress = Progress(finish_reason="stop", states=states)


class Unembedding(Job):
    """The likeliest tokens of given hidden states. Blank tokens stand in for them, so that steps stay bounded."""

    is_shareable = False  # its blocks are never written

    def __init__(self, mailbox: Mailbox, index: int, arrival: int, vocabulary: Vocabulary) -> None:
        self._rows, self._width = mailbox.request.final_states[index], mailbox.request.inside.width
        super().__init__([0] * (len(self._rows) // self._width), mailbox, index, arrival, vocabulary)
        self.unreported = range(len(self.token_ids))
        self._logprobs: list[dict[int, Logprob]] = []

    def chunk(self, num_tokens: int) -> Chunk:
        scoring = self._scoring(num_tokens, [0, *self.token_ids], self.mailbox.request.sampling.logprobs or 0)
        rows = self._rows[self.num_computed * self._width : (self.num_computed + num_tokens) * self._width]
        return self._chunk(num_tokens, scoring=scoring)._replace(final_states=rows)

    def record(self, result: ChunkResult) -> None:
        self._logprobs += [
            self._named(scored._replace(logprobs=(scored.logprobs or ())[1:])) for scored in result.scores
        ]
        self.unreported = self.unreported[len(result.scores) :]
        if not self.unreported:
            self.progress = Progress(logprobs=self._logprobs, finish_reason="stop")


def kind_of(request: Request) -> Callable[[Mailbox, int, int, Vocabulary], Job] | None:
    """None if it writes."""
    if request.final_states:
        return Unembedding
    if not request.continuations:
        return None
    return StateReading if request.inside.layers else Embedding if request.pooling else Continuation
