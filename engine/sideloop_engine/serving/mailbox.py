"""Where the engine leaves one request's progress, for readers on any thread."""

from __future__ import annotations

import copy
import hashlib
import os
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..errors import InvalidOutputError, RequestTimeoutError, SideloopError
from ..outputs import CompletionOutput, Logprob, PromptProgress, RequestMetrics, RequestOutput, ToolCall
from ..protocol.adapter import Adapter
from ..protocol.plan import States
from ..structure.reply import Reply
from ..structure.schema_check import Faults
from ..system.latch import Latch, Listeners
from .prompt_clock import PromptClock
from .request import Request


class Progress(NamedTuple):
    """One completion so far. The engine keeps appending to the two lists, so read only `num_tokens` of each."""

    text: str = ""
    held_text: str = ""  # what follows `text` if the completion ends now
    num_tokens: int = 0
    token_ids: Sequence[int] = ()
    logprobs: Sequence[dict[int, Logprob]] = ()
    cumulative_logprob: float = 0.0
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    num_cached_tokens: int = 0
    first_token_at: float = 0.0
    last_token_at: float = 0.0
    pooled: Any = None  # an embedding, as an array
    states: States | None = None  # its arrays may go on past its rows


@dataclass(frozen=True)
class Ending:
    """How a request, or a whole engine, ended."""

    cancelled: bool = False
    error_type: type[SideloopError] | None = None
    message: str = ""
    cause: BaseException | None = None

    def error(self) -> SideloopError | None:
        """A new exception for each caller, since raising one writes a traceback into it."""
        if self.error_type is None:
            return None
        error = self.error_type(self.message)
        error.__cause__ = self.cause
        return error


FINISHED, CANCELLED = Ending(), Ending(cancelled=True)


class Mailbox:
    """The engine's thread alone calls `publish`. Any thread may read, and any thread may set `ending`.

    Progress is cumulative and replaced whole, so a reader that falls behind costs the engine nothing.
    """

    def __init__(self, request: Request, cache_salt: str = "") -> None:
        self.request = request
        # Only requests with the same one share blocks or images' embeddings.
        self.salt_digest = hashlib.sha256(cache_salt.encode(errors="surrogatepass")).digest() if cache_salt else b""
        self.adapter: Adapter | None = None  # while it is unfinished, so that an old result holds none in memory
        self.embeddings: dict[bytes, Any] = {}  # likewise, of its images by their digests
        self.prompt_logprobs: list[dict[int, Logprob]] = []  # from the second token on; only ever appended to
        self._call_prefix = f"call_{secrets.token_hex(6)}" if request.prompt.reply.tools else ""
        self.process_id = os.getpid()
        self.prefix_nonce = b""  # set before it is submitted, to keep its blocks from every other request
        self.streamed = False  # set before it is submitted
        self.started: Latch[bool] = Latch()  # it has been in a step
        self.prompt_clock: PromptClock | None = None  # of a stream. The engine replaces it at each step of the prompt
        self.ending: Latch[Ending] = Latch()
        self.progress_listeners = Listeners()
        self._submitted_at = time.perf_counter()
        self._progress = [Progress()] * request.n
        self._parsed: tuple[Progress, Reply] | None = None  # the latest, since a reader asks several times
        self._faults: dict[int, Faults] = {}  # of the completions that have been checked, by index
        self._final: Latch[tuple[Progress, ...]] = Latch()

    def publish(self, index: int, progress: Progress) -> None:
        self._progress[index] = progress
        self.progress_listeners.notify()

    def cancel(self) -> None:
        self.ending.set(CANCELLED)

    def view(self) -> tuple[tuple[Progress, ...], bool]:
        """Each completion's progress, and whether it is final. A later view never shows less than an earlier one."""
        progress = tuple(self._progress)  # read before the ending, so that it cannot be newer than the final view
        if not self.ending.is_set():
            return progress, False
        return self._final.value or self._final.set(tuple(map(_closed, tuple(self._progress)))), True

    def prompt_progress(self) -> PromptProgress | None:
        """None before the prompt's first step, and from the first token on."""
        if (clock := self.prompt_clock) is None or self._progress[0].num_tokens or self.ending.is_set():
            return None
        return clock.progress(len(self.request.prompt.token_ids), time.perf_counter())

    def texts(self, progress: Progress) -> tuple[str, str]:
        """The reasoning and the answer."""
        return self.reply(progress)[:2]

    def reply(self, progress: Progress) -> Reply:
        if (parsed := self._parsed) is None or parsed[0] is not progress:
            final, is_constrained = progress.finish_reason is not None, self.request.constraint is not None
            reply = self.request.prompt.reply.parse(progress.text, final=final, is_constrained=is_constrained)
            self._parsed = parsed = progress, reply
        return parsed[1]

    def call_id(self, index: int, number: int) -> str:
        return f"{self._call_prefix}_{index}_{number}"

    def output(self) -> RequestOutput:
        completions, ended = self.view()
        return RequestOutput(
            request_id=self.request.id,
            prompt=self.request.prompt.text,
            prompt_token_ids=list(self.request.prompt.token_ids),
            prompt_logprobs=None if self.request.prompt_logprobs is None else [None, *self.prompt_logprobs],
            outputs=[self._completion(index, progress, ended) for index, progress in enumerate(completions)],
            finished=ended,
            metrics=self._metrics(completions[0]),
            num_cached_tokens=completions[0].num_cached_tokens,
        )

    def error(self) -> SideloopError | None:
        ending = self.ending.value
        error = ending.error() if ending else None
        if isinstance(error, RequestTimeoutError):
            error.partial = self.output()
        # A call has no `parsed` to raise, and whoever gets its arguments acts on them.
        for index, progress in enumerate(self._progress) if ending is FINISHED else ():
            if fault := self._checked(index, progress).call:
                return InvalidOutputError(fault)
        return error

    def _checked(self, index: int, progress: Progress) -> Faults:
        if progress.finish_reason is None:
            return Faults()
        if index not in self._faults:
            self._faults[index] = self.request.faults(progress.text, progress.finish_reason)
        return self._faults[index]

    def _completion(self, index: int, progress: Progress, ended: bool) -> CompletionOutput:
        (reasoning, answer, calls), inside = self.reply(progress), self.request.inside
        scored = self.request.sampling.logprobs is not None
        return CompletionOutput(
            index=index,
            text=answer,
            token_ids=list(progress.token_ids[: progress.num_tokens]),
            cumulative_logprob=progress.cumulative_logprob if scored else None,
            logprobs=list(progress.logprobs[: progress.num_tokens]) if scored else None,
            finish_reason=progress.finish_reason,
            stop_reason=progress.stop_reason,
            reasoning=reasoning,
            raw_text=progress.text,
            tool_calls=[
                ToolCall(self.call_id(index, number), call.name, copy.deepcopy(call.arguments))
                for number, call in enumerate(calls)
                if call.arguments is not None
            ],
            json_type=self.request.json_type,
            schema_error=self._checked(index, progress).answer,
            # Not before the end, since an array that NumPy views can no longer grow.
            hidden_states=inside.arrays(progress.states) if inside.layers and ended else None,
        )

    def _metrics(self, progress: Progress) -> RequestMetrics:
        if not progress.first_token_at:
            return RequestMetrics()
        decoding_seconds = progress.last_token_at - progress.first_token_at
        pace = (
            (progress.num_tokens - (len(self.request.reply_start) or 1)) / decoding_seconds
            if decoding_seconds
            else None
        )
        return RequestMetrics(progress.first_token_at - self._submitted_at, pace)


def _closed(progress: Progress) -> Progress:
    if progress.finish_reason is not None:
        return progress
    return progress._replace(text=progress.text + progress.held_text, held_text="", finish_reason="abort")
