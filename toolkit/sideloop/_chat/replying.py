"""One reply in the making, through any calls of tools, as the front end shows it."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from sideloop_engine.errors import ClosedError, InvalidRequestError, PromptTooLongError, SideloopError
from sideloop_engine.outputs import RequestOutput
from sideloop_engine.system.latch import Latch

from .._bridge.stream import mailbox_of
from .._bridge.threads import start_for_caller
from .._calls.conversation import Conversation, run_watched
from .._calls.stream import Stream
from .._calls.tool_loop import MAX_TURNS, ToolLoop, is_unanswered
from .._views import markup
from .._views.growing import GrowingMarkdown
from .._views.tokens import Piece, pieces
from .history import arguments_text
from .records import Branch, Call, Progress, Reply, Round

_logger = logging.getLogger("sideloop")
_QUEUED_AFTER_SECONDS = 1.0

Ask = Callable[[], tuple[Conversation, Any, Mapping[str, Any]]]  # gives a conversation, new content and settings


def in_users_words(error: Exception, context: int) -> str:
    if isinstance(error, PromptTooLongError):
        if not error.size:  # it is past another limit, which it names
            return str(error)
        return (
            f"This message is too long for the model, which reads {context:,} tokens at most. "
            f"It takes {error.size}. Shorten it or the system prompt, or attach less."
        )
    if isinstance(error, ClosedError):
        return "The model has been closed."
    if isinstance(error, InvalidRequestError) and "reply_start" in str(error):
        return "The reply cannot go on from that token: it lies past the longest reply, or the settings rule it out."
    if not isinstance(error, SideloopError):
        _logger.error("A chat's reply failed.", exc_info=error)
        return f"Something went wrong: {type(error).__name__}. The program's log has the details."
    return str(error).encode(errors="replace").decode()


class _Request:
    def __init__(self, stream: Stream, earlier: Sequence[Piece]) -> None:
        self.stream, self.started_at = stream, time.monotonic()
        self._reasoning, self._answer = GrowingMarkdown(markup.markdown_html), GrowingMarkdown(markup.markdown_html)
        self._pieces = list(earlier)

    def progress(self) -> Progress | None:
        progress = self.stream.prompt_progress
        if progress is None or not progress.is_long:
            return None
        return Progress(fraction=round(progress.fraction, 3), text=progress.summary())

    def written(self, output: RequestOutput, result_of: Callable[[str], str | None]) -> Round:
        first = self._pieces[-1]["start"] + len(self._pieces[-1]["ids"]) if self._pieces else 0
        self._pieces = self._pieces + pieces(output.token_ids, output.logprobs or (), first, final=output.finished)
        return Round(
            reasoning=output.reasoning,
            text=output.text,
            calls=[
                Call(id=call.id, name=call.name, arguments=arguments_text(call.arguments), result=result_of(call.id))
                for call in output.tool_calls
            ],
            reasoning_html=self._reasoning.parts(output.reasoning, final=output.finished),
            html=self._answer.parts(output.text, final=output.finished),
            pieces=self._pieces if output.token_ids else [],
        )


class Replying:
    """It runs on a thread of its own, since a tool may block. Any thread may read it and stop it.

    With a `branch`, it keeps what the `earlier` rounds wrote before that place.
    """

    def __init__(
        self, model: str, context: int, ask: Ask, branch: Branch | None = None, earlier: Sequence[Round] = ()
    ) -> None:
        self.began: Latch[Stream | None] = Latch()  # with the first request, or with None if there will be none
        self.ended: Latch[bool] = Latch()
        self.error = ""
        self._model, self._context, self._branch = model, context, branch
        self._kept_rounds, self._kept_pieces = list[Round](), list[Piece]()
        if branch is not None:
            if not 0 <= branch["round"] < len(earlier):
                raise InvalidRequestError("That reply is no longer in the chat.")
            self._kept_rounds, cut = list(earlier[: branch["round"]]), len(branch["token_ids"]) - 1
            self._kept_pieces = [piece for piece in earlier[branch["round"]].get("pieces", ()) if piece["start"] < cut]
        self._requests: list[_Request] = []
        self._results: dict[str, Mapping[str, Any]] = {}
        self._conversation: Conversation | None = None
        self._loop: ToolLoop | None = None
        self._num_dropped = self._dropped_before = 0
        self._has_new_picture = self._is_stopped = False
        self._reading = threading.Lock()
        start_for_caller("reply", partial(self._run, ask))

    def stop(self) -> None:
        """What was written stays. A tool that is running finishes unseen."""
        self._is_stopped = True
        if self._loop is not None:
            self._loop.is_over = True
        for request in self._requests[-1:]:
            request.stream.cancel()
        self._end()

    def state(self) -> Reply:
        with self._reading:
            done, requests = self.ended.is_set(), list(self._requests)
            self._collect_results()
            outputs = [request.stream.snapshot() for request in requests]
            result_of = partial(self._result_of, done)
            rounds = [request.written(output, result_of) for request, output in zip(requests, outputs, strict=True)]
        last = outputs[-1] if outputs else None
        return Reply(
            rounds=self._kept_rounds + rounds,
            done=done,
            status="" if done or last is None else self._status(requests[-1], last),
            progress=None if done or last is None else requests[-1].progress(),
            figures=last.summary() if last and last.token_ids else "",
            note=self._note(),
            error=self.error or (last.outputs[0].schema_error if last else None) or "",
            context_used=len(last.prompt_token_ids) + len(last.token_ids) if last else 0,
            model=self._model,
        )

    def _run(self, ask: Ask) -> None:
        try:
            conversation, content, settings = ask()
            self._dropped_before = conversation.num_dropped
            self._conversation, self._has_new_picture = conversation, isinstance(content, list)
            start = {"reply_start": self._branch["token_ids"]} if self._branch else {}
            if not self._is_stopped:
                run_watched(conversation, content, {**settings, **start}, self._watch)
        except Exception as error:
            if not self._is_stopped:
                self.error = in_users_words(error, self._context)
        finally:
            self._end()

    def _watch(self, stream: Stream, loop: ToolLoop | None) -> None:
        self._loop = loop
        self._collect_results()
        self._requests.append(_Request(stream, () if self._requests else self._kept_pieces))
        if self._is_stopped:  # while it was prepared
            self.stop()
        self.began.set(stream)

    def _end(self) -> None:
        # `_run` misses a failure that comes just before a stop, or that ends its thread because Python is exiting.
        if self._requests and not self.error and (error := mailbox_of(self._requests[-1].stream).error()):
            self.error = in_users_words(error, self._context)
        if self._conversation is not None and not self.ended.is_set():
            # Reading it also takes the reply into the history, and gives its calls their results.
            self._num_dropped = self._conversation.num_dropped - self._dropped_before
        self.ended.set(True)
        self.began.set(None)

    def _collect_results(self) -> None:
        self._results.update({result["tool_call_id"]: result for result in (self._loop.results if self._loop else ())})

    def _result_of(self, done: bool, call_id: str) -> str | None:
        result = self._results.get(call_id)
        return None if result is None or (is_unanswered(result) and not done) else result["content"]

    def _status(self, request: _Request, output: RequestOutput) -> str:
        mailbox = mailbox_of(request.stream)
        if output.token_ids:
            is_writing_call = len(mailbox.reply(mailbox.view()[0][0]).calls) > len(output.tool_calls)
            return "Writing a call" if is_writing_call else ""
        if request is not self._requests[0]:
            return "Reading the results"
        if (progress := request.stream.prompt_progress) and progress.is_long:
            return f"Reading {progress.num_tokens:,} tokens"
        if self._has_new_picture:
            count = len({image.digest for image in mailbox.request.prompt.images})
            number = min(len(mailbox.embeddings) + 1, count)
            return f"Looking at picture {number} of {count}" if count > 1 else "Looking at the picture"
        is_queued = not mailbox.started.is_set() and time.monotonic() - request.started_at > _QUEUED_AFTER_SECONDS
        if is_queued and not mailbox.request.prompt.images:
            return "Waiting for its turn"
        return "Reading"

    def _note(self) -> str:
        notes = []
        if self._num_dropped:
            notes.append(f"The context is full, so the model did not see the oldest {self._num_dropped} messages.")
        if self._loop is not None and self._loop.is_out_of_turns:
            notes.append(f"The model was still calling tools after {MAX_TURNS} rounds, and was stopped.")
        return " ".join(notes)
