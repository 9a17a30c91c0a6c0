"""A chat's history, kept within the context."""

from __future__ import annotations

import bisect
import contextlib
import copy
import functools
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from sideloop_engine.errors import InvalidRequestError, PromptTooLongError
from sideloop_engine.outputs import RequestOutput
from sideloop_engine.params import SamplingParams
from sideloop_engine.protocol.checks import check
from sideloop_engine.protocol.plain import as_dict, as_list, is_null
from sideloop_engine.serving.mailbox import Mailbox
from sideloop_engine.structure.formats import LLAMA
from sideloop_engine.structure.tool_calls import Tools
from sideloop_engine.text.messages import attach, normalize_messages, parts_of, text_of
from sideloop_engine.text.prompt import Prompt

from .._bridge.off_loop import as_it_is_now
from .._bridge.stream import mailbox_of
from .._views import markup
from . import requests
from .settings import check_settings
from .starting import Prepared, Starter, starter_of
from .stream import Stream
from .tool_loop import MAX_TURNS, ToolLoop, are_functions, unanswered

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from .settings import Settings

Message = dict[str, Any]
Content = str | Sequence[Mapping[str, Any]]
Watch = Callable[[Stream, ToolLoop | None], None]

# With no max_tokens a reply may take all that is left, but turns are dropped only to leave it this many tokens.
_LEAST_REPLY_ROOM = 2048
_NO_ANSWER = {"role": "assistant", "content": "(I was stopped before I could answer.)"}


@dataclass
class _Turn:
    messages: list[Message]  # the history, and once the turn is prepared, what of it fits, with the new messages
    content: Any  # None in a tool loop that goes on from the history as it is
    loop: ToolLoop | None = None
    num_dropped: int = 0
    mailbox: Mailbox | None = None  # once it has started. Not the Stream, so that dropping that still cancels


class Conversation:
    """A history of turns, made by `handle.conversation`. It runs one turn at a time.

    A turn joins `messages` when it ends with a reply, or is stopped after some text. A failed one changes nothing.
    """

    def __init__(
        self,
        handle: Any,
        system: str | None,
        messages: Sequence[Any] | None,
        settings: Mapping[str, Any],
        on_drop: Callable[[int], object] | None = None,
    ) -> None:
        """`on_drop` is told how many messages a turn drops, in place of a warning."""
        if "images" in check_settings(None, settings):
            raise InvalidRequestError(
                "images= belongs to one turn, so pass it to the conversation's stream or generate."
            )
        self.handle, self._on_drop = handle, on_drop
        self.settings: dict[str, Any] = dict(settings)
        self._messages = copy.deepcopy(self._normalized(messages, system))
        self._num_dropped = 0
        self._turn: _Turn | None = None
        self._loop: ToolLoop | None = None

    @property
    def messages(self) -> list[Message]:
        """The history as plain dicts, which you may edit between turns."""
        self._settle()
        return self._messages

    @messages.setter
    def messages(self, messages: Sequence[Any]) -> None:
        self._abandon_turn()
        self._messages = self._normalized(messages, None)

    @property
    def num_dropped(self) -> int:
        """How many messages have been dropped to fit the context."""
        self._settle()
        return self._num_dropped

    def stream(self, content: Content, params: SamplingParams | None = None, **settings: Unpack[Settings]) -> Stream:
        """Add a user turn, or a list of `tool` messages, and stream the reply."""
        return self._stream(content, params, settings)

    async def astream(
        self, content: Content, params: SamplingParams | None = None, **settings: Unpack[Settings]
    ) -> Stream:
        """Like `stream`, but the event loop runs on while the turn is prepared."""
        return await self._astream(content, params, settings)

    def generate(
        self, content: Content, params: SamplingParams | None = None, **settings: Unpack[Settings]
    ) -> RequestOutput:
        with self.stream(content, params, **settings) as stream:
            return stream.result()

    async def agenerate(
        self, content: Content, params: SamplingParams | None = None, **settings: Unpack[Settings]
    ) -> RequestOutput:
        with await self.astream(content, params, **settings) as stream:
            return await stream

    def run(
        self,
        content: Content | None = None,
        params: SamplingParams | None = None,
        *,
        max_turns: int = MAX_TURNS,
        **settings: Unpack[Settings],
    ) -> RequestOutput:
        """Add a user turn, and call the `tools` until the model answers, for `max_turns` replies at most.

        Returns the last reply. Without `content`, it goes on from the results that end the history.
        """
        with self._tool_loop(params, settings, max_turns) as loop:
            output = self._run(content, loop, lambda *_: None)
        loop.warn_if_out_of_turns()
        return output

    async def arun(
        self,
        content: Content | None = None,
        params: SamplingParams | None = None,
        *,
        max_turns: int = MAX_TURNS,
        **settings: Unpack[Settings],
    ) -> RequestOutput:
        """Like `run`. Async functions run in the calling task, and the others on a thread."""
        with self._tool_loop(params, as_it_is_now(settings), max_turns) as loop:
            while True:
                with await self._astream(content, None, loop.settings, loop) as stream:
                    output = await stream
                self._settle()
                await loop.acall_functions(output)
                if not loop.goes_on(output):
                    loop.warn_if_out_of_turns()
                    return output
                content = None

    def undo(self) -> str | None:
        """Remove the last turn, running or not, and return its user message. None if there is no turn."""
        messages = self.messages
        if (turn := self._abandon_turn()) and turn.content is not None:
            parts = [as_dict(part) for part in parts_of(as_list(turn.content))]
            return text_of([part for part in parts if isinstance(part, Mapping)])
        if not (starts := turn_starts(messages)):
            return None
        asked = messages[starts[-1]]["content"]
        del messages[starts[-1] :]
        return text_of(asked)

    def fork(self) -> Conversation:
        """An independent copy of the finished turns, on the same handle."""
        copied = Conversation(self.handle, None, self.messages, copy.deepcopy(self.settings))
        copied._num_dropped = self._num_dropped
        return copied

    def __deepcopy__(self, memo: object) -> Conversation:
        return self.fork()

    def __repr__(self) -> str:
        return f"<sideloop.Conversation with {self._starter.model_name!r}: {len(self.messages)} messages>"

    def _repr_html_(self) -> str:
        return markup.messages_html(self.messages)

    @property
    def _starter(self) -> Starter:
        return starter_of(self.handle)

    def _normalized(self, messages: Any, system: str | None) -> list[Message]:
        listed = [] if is_null(messages) else list(as_list(messages))
        return normalize_messages(
            listed, None if is_null(system) else system, self._starter.history_reader(self.settings)
        )

    def _stream(self, content: Any, params: object, settings: Any, loop: ToolLoop | None = None) -> Stream:
        with self._next_turn(content, loop) as turn:
            prepare = partial(self._prepare, turn, content, params, settings)
            return self._begin(turn, self._starter.start(prepare, Stream))

    async def _astream(self, content: Any, params: object, settings: Any, loop: ToolLoop | None = None) -> Stream:
        content, settings = as_it_is_now((content, settings))
        with self._next_turn(content, loop) as turn:
            prepare = partial(self._prepare, turn, content, params, settings)
            return self._begin(turn, await self._starter.astart(prepare, Stream))

    def _run(self, content: Any, loop: ToolLoop, watch: Watch) -> RequestOutput:
        while True:
            with self._stream(content, None, loop.settings, loop) as stream:
                watch(stream, loop)
                output = stream.result()
            self._settle()
            loop.call_functions(output)
            if not loop.goes_on(output):
                return output
            content = None

    def _check_idle(self, loop: ToolLoop | None = None) -> None:
        self._settle()
        if self._loop is not None and self._loop is not loop and not self._loop.is_over:
            raise InvalidRequestError("This conversation's run() is still going. Wait for it, or use a fork().")
        if self._turn is not None:
            raise InvalidRequestError("The previous turn is still running. Wait for its stream, or cancel it.")

    @contextlib.contextmanager
    def _tool_loop(self, params: object, settings: Mapping[str, Any], max_turns: int) -> Iterator[ToolLoop]:
        self._check_idle()
        loop = ToolLoop(self.settings | check_settings(params, settings), max_turns)
        try:
            self._loop = loop
            yield loop
        finally:
            loop.is_over = True
            if (turn := self._turn) and turn.loop is loop and turn.mailbox:  # an interrupt came before the wait
                turn.mailbox.cancel()

    @contextlib.contextmanager
    def _next_turn(self, content: Content | None, loop: ToolLoop | None) -> Iterator[_Turn]:
        self._check_idle(loop)
        turn = _Turn(list(self._messages), content, loop)
        try:
            if loop is None or not loop.is_over:  # another thread may have ended the loop, and begun a turn
                self._turn = turn
            yield turn
        finally:
            if self._turn is turn and turn.mailbox is None:
                self._turn = None

    def _prepare(self, turn: _Turn, content: Any, params: object, settings: Any, started: float) -> Prepared:
        """This may run on another thread, so it changes nothing but `turn`."""
        given = check_settings(None, self.settings | check_settings(params, settings))
        reader, content = self._starter.history_reader(given), as_list(content)
        pictures = reader.read_all(given.pop("images", None))
        last_role = turn.messages[-1]["role"] if turn.messages else None
        goes_on = content is None and turn.loop is not None and last_role in ("tool", "user")
        added = [] if goes_on else _new_messages(content, bool(pictures))
        attach(whole := normalize_messages([*turn.messages, *added], None, reader), pictures)
        try:
            kept, encoded = self._fit(whole, given)
        except InvalidRequestError as error:
            if last_role != "tool" or not added or added[0]["role"] != "user" or isinstance(error, PromptTooLongError):
                raise
            whole.insert(len(turn.messages), dict(_NO_ANSWER))  # Mistral's templates want an answer to each question
            kept, encoded = self._fit(whole, given)
        turn.messages, turn.num_dropped = kept, len(whole) - len(kept)
        turn.content = None if goes_on else whole[-1]["content"]
        if turn.loop is not None:
            encoded = _without_tool_schemas(encoded)
        return self._starter.prepare(partial(requests.generation, encoded), given, started, streamed=True)

    def _begin(self, turn: _Turn, stream: Stream) -> Stream:
        turn.mailbox = mailbox_of(stream)
        if self._turn is not turn:  # undone while it was prepared
            stream.cancel()
        elif turn.num_dropped and self._on_drop:
            self._on_drop(turn.num_dropped)
        elif turn.num_dropped:
            warnings.warn(f"The context is full, so the oldest {turn.num_dropped} messages are dropped.", stacklevel=4)
        return stream

    def _abandon_turn(self) -> _Turn | None:
        loop, turn, self._loop, self._turn = self._loop, self._turn, None, None
        if loop is not None:
            loop.is_over = True
        if turn is not None and turn.mailbox is not None:
            turn.mailbox.cancel()
        return turn

    def _settle(self) -> None:
        turn = self._turn
        if turn is None or turn.mailbox is None or not turn.mailbox.ending.is_set():
            return
        output = turn.mailbox.output()
        joins = not turn.mailbox.error() and (output.text or output.tool_calls or output.finish_reason != "abort")
        reply = _reply(output, turn.mailbox.request.prompt.reply.tools)
        if output.tool_calls and output.reasoning:  # the model picks up its thought when the results come
            reply[0]["reasoning"] = output.reasoning
        results = list(map(unanswered, output.tool_calls)) if turn.loop else []
        whole = [*turn.messages, *reply, *results]
        # No call is made from here on, so no other thread can settle it too, and no interrupt parts calls and results.
        if self._turn is turn:
            if joins:
                if turn.loop is not None:
                    turn.loop.results = results
                self._messages[:] = whole
                self._num_dropped += turn.num_dropped
            if turn.loop is not None and not results:  # whoever has seen the reply end need not wait for its thread
                turn.loop.is_over = True
            self._turn = None

    def _fit(self, messages: list[Message], settings: Mapping[str, Any]) -> tuple[list[Message], Prompt]:
        """Drop whole turns from the start until there is room for a reply. System messages before them stay."""
        context, starts = self._starter.context_length, turn_starts(messages)

        @functools.cache
        def without(turns: int) -> tuple[list[Message], Prompt]:
            kept = messages[: starts[0]] + messages[starts[turns] :] if turns else messages
            return kept, requests.encode(self._starter.model(), kept, settings)

        def length(turns: int) -> int:
            try:
                return len(without(turns)[1].token_ids)
            except PromptTooLongError:
                return context

        reply_room = settings.get("max_tokens") or _LEAST_REPLY_ROOM + settings.get("thinking_token_budget", 0)
        limit = context - max(1, min(reply_room, context // 4))
        if len(starts) <= 1 or length(0) <= limit:
            return without(0)
        # A drop spoils the prefix cache, so cut only every `context` characters, about a quarter of the context.
        # These places stay put as a history grows, which serves callers who pass the whole of it each time.
        sizes = [0, *itertools.accumulate(len(text_of(message["content"])) for message in messages)]
        strides = [(sizes[start] - sizes[starts[0]]) // context for start in starts]
        cuts = [n for n in range(1, len(starts) - 1) if strides[n] > strides[n - 1]]
        if not cuts or length(cuts[-1]) > limit:  # few characters to a token, or a few long turns
            cuts, limit = list(range(1, len(starts))), limit * 3 // 4
        return without(cuts[bisect.bisect_left(cuts, True, hi=len(cuts) - 1, key=lambda n: length(n) <= limit)])


def run_watched(conversation: Conversation, content: Any, settings: Mapping[str, Any], watch: Watch) -> None:
    """Like `run`, but `watch` gets each reply as it starts. Tools that are only described are left uncalled."""
    if are_functions(conversation.settings.get("tools")):
        with conversation._tool_loop(None, settings, MAX_TURNS) as loop:  # noqa: SLF001
            conversation._run(content, loop, watch)  # noqa: SLF001
    else:
        with conversation.stream(content, **settings) as stream:
            watch(stream, None)
            stream.result()


def _without_tool_schemas(prompt: Prompt) -> Prompt:
    """A tool loop checks arguments against the function itself, and tells the model of a fault so that it can retry."""
    tools = prompt.reply.tools and replace(prompt.reply.tools, declared={})
    return replace(prompt, reply=replace(prompt.reply, tools=tools))


def _new_messages(content: Any, has_pictures: bool) -> list[Any]:
    if not isinstance(content, str | list | tuple) or not (content or (has_pictures and content == "")):
        check.refuse("A turn", content, "a string that is not empty, or a list of parts")
    entries = [] if isinstance(content, str) else list(map(as_dict, content))
    are_messages = bool(entries) and all(isinstance(entry, Mapping) and "role" in entry for entry in entries)
    return entries if are_messages else [{"role": "user", "content": content}]


def _reply(output: RequestOutput, tools: Tools | None) -> list[Message]:
    calls = [call.to_dict() for call in output.tool_calls]
    if tools is not None and tools.format is LLAMA and calls:  # its templates take one call to a message
        return [
            {"role": "assistant", "content": "" if i else output.text, "tool_calls": [c]} for i, c in enumerate(calls)
        ]
    return [{"role": "assistant", "content": output.text, **({"tool_calls": calls} if calls else {})}]


def turn_starts(messages: list[Message]) -> list[int]:
    return [i for i, message in enumerate(messages) if message["role"] == "user"]
