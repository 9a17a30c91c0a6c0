"""One completion on the engine's thread: its tokens, its text, and the decision to stop."""

from __future__ import annotations

import time

from .mailbox import Mailbox, Progress
from .outputs import Logprob
from .plan import Chunk, Draw, Drawn
from .sequence import Sequence
from .text.detokenizer import Vocabulary
from .text.reasoning import Thinking
from .text.transcript import Transcript


class Completion(Sequence):
    def __init__(self, mailbox: Mailbox, index: int, arrival: int, vocabulary: Vocabulary) -> None:
        request = mailbox.request
        super().__init__(request.prompt.token_ids, request.priority, arrival, request.cache_key)
        self.mailbox, self.index, self.progress = mailbox, index, Progress()
        self.watched = mailbox.streamed
        self._sampling, self._stopping, self._vocabulary = request.sampling, request.stopping, vocabulary
        skipped = vocabulary.skipped_ids(request.skip_special_tokens, request.prompt.thinking is not Thinking.NEVER)
        self._transcript = Transcript(
            vocabulary, skipped, request.stopping.stop_strings, request.stopping.include_stop_string
        )
        self._output_ids: list[int] = []
        self._logprobs: list[dict[int, Logprob]] = []

    @property
    def finished(self) -> bool:
        return self.progress.finish_reason is not None

    def chunk(self, num_tokens: int) -> Chunk:
        start = self.num_computed
        draw = self._draw() if num_tokens == self.gap else None
        return Chunk(self.token_ids[start : start + num_tokens], start, tuple(self.block_table), draw, self.id)

    def _draw(self) -> Draw:
        stopping = self._stopping
        too_soon = len(self._output_ids) < stopping.min_tokens
        return Draw(
            sampling=self._sampling,
            sample_index=self.index,
            banned_token_ids=stopping.eos_token_ids | stopping.stop_token_ids if too_soon else frozenset(),
            history=self.token_ids[:] if self._sampling.has_penalties else (),
            prompt_length=self.prompt_length,
        )

    def append(self, drawn: Drawn) -> None:
        self.token_ids.append(drawn.token_id)
        self._output_ids.append(drawn.token_id)
        cumulative_logprob = self.progress.cumulative_logprob
        if drawn.logprobs is not None:
            cumulative_logprob += drawn.logprobs[0].logprob
            name = self._vocabulary.token_text
            self._logprobs.append({s.token_id: Logprob(s.logprob, s.rank, name(s.token_id)) for s in drawn.logprobs})

        stop_string = self._transcript.push(drawn.token_id, may_stop=len(self._output_ids) >= self._stopping.min_tokens)
        finish_reason, stop_reason = self._reasons(drawn.token_id, stop_string)
        text, held_text = self._transcript.text, self._transcript.held_text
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
        if token_id in self._stopping.eos_token_ids:
            return "stop", None
        if token_id in self._stopping.stop_token_ids:
            return "stop", token_id
        return "length" if len(self._output_ids) >= self._stopping.max_tokens else None, None
