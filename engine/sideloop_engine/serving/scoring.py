"""Jobs that read a text and write none."""

from __future__ import annotations

from ..outputs import Logprob
from ..protocol.plan import Chunk, ChunkResult
from ..text.detokenizer import Vocabulary
from .job import Job
from .mailbox import Mailbox, Progress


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
