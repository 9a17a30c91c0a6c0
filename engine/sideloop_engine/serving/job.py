"""A sequence that belongs to a request: what it asks of a runner, and what it makes of the answer."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from collections.abc import Sequence as Tokens

from ..outputs import Logprob
from ..protocol.plan import Chunk, ChunkResult, Sample, Sampled, Scoring, States
from ..scheduling.sequence import Sequence
from ..text.detokenizer import Vocabulary
from ..vision.layout import ImageLayout
from .inside import StateLog
from .mailbox import Mailbox, Progress


def _cache_key(mailbox: Mailbox) -> bytes:
    """What sequences must have in common, besides their tokens, to share a prefix."""
    adapter = mailbox.adapter.identity if mailbox.adapter else b""
    key = adapter + mailbox.prefix_nonce + mailbox.request.inside.cache_key
    # Callers choose their salts. Hashed again under a label, none can pass for an adapter or for steering.
    return hashlib.sha256(b"salted:" + mailbox.salt_digest + key).digest() if mailbox.salt_digest else key


class Job(Sequence):
    """Only the engine's thread uses it."""

    def __init__(
        self, token_ids: Iterable[int], mailbox: Mailbox, index: int, arrival: int, vocabulary: Vocabulary
    ) -> None:
        self._adapter, inside = mailbox.adapter, mailbox.request.inside
        super().__init__(token_ids, mailbox.request.priority, arrival, _cache_key(mailbox))
        self.mailbox, self.index, self.progress = mailbox, index, Progress()
        self.watched, self._vocabulary = mailbox.streamed, vocabulary
        images = mailbox.request.prompt.images
        self.marks = {image.runs[0].start: image.digest for image in images}
        self.indivisible = [run for image in images if image.two_way for run in image.runs]
        self._image_layout = ImageLayout(images, mailbox.embeddings) if images else None
        self._steering = inside.steering
        self._log = StateLog(inside, self.prompt_length) if inside.layers else None
        self.unread = self._log.unread if self._log else None

    @property
    def finished(self) -> bool:
        return self.progress.finish_reason is not None

    @property
    def room_ahead(self) -> int:
        """How many tokens after the next one may be sampled before the engine has seen that one."""
        return 0

    @property
    def is_at_last_token(self) -> bool:
        """It will have ended after one more sample."""
        return False

    def chunk(self, num_tokens: int) -> Chunk:
        raise NotImplementedError

    def record(self, result: ChunkResult) -> None:
        """Take in a chunk's result, once `num_computed` has moved past it."""
        raise NotImplementedError

    def _chunk(
        self, num_tokens: int, sample: Sample | None = None, scoring: Scoring | None = None, pooled: int = 0
    ) -> Chunk:
        start = self.num_computed
        tokens = self.token_ids[start : start + num_tokens]
        image_span = self._image_layout.image_span(start, start + num_tokens) if self._image_layout else None
        return Chunk(
            tokens,
            start,
            tuple(self.block_table),
            sample,
            self.id,
            self._adapter,
            scoring,
            pooled,
            image_span=image_span,
            window_table=tuple(self.window_table),
            slots=dict(self.slots),
            steering=self._steering,
            reading=self._log.reading(is_last=num_tokens == self.gap) if self._log else None,
        )

    def _log_states(self, result: ChunkResult, end: int) -> States | None:
        if self._log is None:
            return None
        if result.states is not None:
            self._log.add(result.states, end)
            self.unread = self._log.unread
        return self._log.states

    def _scoring(self, num_tokens: int, tokens: Tokens[int], num_logprobs: int) -> Scoring | None:
        """For the unreported positions among the next ones. The row at a position predicts the token after it."""
        rows = self.unreported_within(num_tokens)
        targets = tokens[rows.start + 1 : rows.stop + 1]
        return Scoring(rows.start - self.num_computed, targets, num_logprobs) if rows else None

    def _named(self, sampled: Sampled) -> dict[int, Logprob]:
        return {scored.token_id: self._vocabulary.entry(*scored) for scored in sampled.logprobs or ()}
