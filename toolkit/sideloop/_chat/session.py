"""A chat that lives in this process, as the notebook's does. Its conversation is the truth, and users may edit it."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from sideloop_engine.errors import InvalidRequestError
from sideloop_engine.text.messages import image_parts, text_of

from .._bridge.waiting import wait
from .._calls.conversation import Conversation, turn_starts
from .._calls.stream import Stream
from .attachments import user_content
from .controls import Controls
from .history import Message, reply_messages, turn_of
from .records import Branch, Reply, Turn
from .replying import Replying


class _Exchange(NamedTuple):
    turn: Turn
    messages: list[Message]


def _key(messages: Sequence[Message]) -> Hashable:
    digests = [part["image"].digest for part in image_parts(messages) if "image" in part]
    return *((message["role"], text_of(message["content"])) for message in messages), *digests


class Session:
    """One thread at a time."""

    def __init__(self, controls: Controls, conversation: Conversation) -> None:
        self.controls, self.conversation = controls, conversation
        self.chosen: dict[str, Any] = {}
        self.replying: Replying | None = None  # until `conclude`
        self._before: list[_Exchange] = []  # what is shown above that reply
        self._latest: _Exchange | None = None  # the last question, for as long as the conversation lacks it
        self._last_message: Message | None = None  # the conversation's, when that reply began
        self._known: dict[Hashable, Turn] = {}  # with what messages do not hold, such as figures and tokens

    def turns(self) -> list[Turn]:
        if self.replying is None or self._latest is None:
            return [exchange.turn for exchange in self._exchanges()]
        return [*(exchange.turn for exchange in self._before), {**self._latest.turn, "reply": self.replying.state()}]

    def ask(self, turn: Turn, content: Any) -> Stream:
        self.conclude()
        return self._begin(self._history(), turn, content)

    def ask_again(self, from_end: int, text: str | None = None, branch: Branch | None = None) -> Stream:
        """Counted from 1, and from the end, since the oldest turns may be dropped meanwhile."""
        self.conclude()
        exchanges = self._exchanges()
        if not 0 < from_end <= len(exchanges) or exchanges[-from_end].messages[0]["role"] != "user":
            raise InvalidRequestError("That message is no longer in the chat.")
        turn, (asked, *_) = exchanges[-from_end]
        content = asked["content"]
        if text is not None:
            turn = {**turn, "text": text}
            content = user_content(text, turn["files"], [part["image"] for part in image_parts([asked])])
        return self._begin(exchanges[:-from_end], turn, content, branch)

    def show_refused(self, turn: Turn, content: Any, reason: str) -> None:
        reply = Reply(rounds=[], done=True, error=reason)
        self._latest = _Exchange({**turn, "reply": reply}, [{"role": "user", "content": content}])

    def conclude(self) -> None:
        """Stop the reply if it still runs, and take it into the history."""
        if self.replying is None or self._latest is None:
            return
        self.replying.stop()
        turn: Turn = {**self._latest.turn, "reply": self.replying.state()}
        messages, self.replying = self.conversation.messages, None
        if messages and messages[-1] is not self._last_message and _key(self._latest.messages) == self._last_asked():
            self._known[_key(messages[turn_starts(messages)[-1] :])], self._latest = turn, None
        elif not turn["reply"]["error"] and reply_messages(turn["reply"]["rounds"]):
            self._latest = None  # it was answered, and the user has changed the history since
        else:
            self._latest = self._latest._replace(turn=turn)

    def change_conversation(self, conversation: Conversation) -> None:
        self.conclude()
        if conversation.handle is not self.controls.handle:
            self.controls = Controls(conversation.handle, self.controls.start["system"], conversation.settings)
        self.conversation, self._latest = conversation, None

    def clear(self) -> None:
        self.conclude()
        self.conversation.messages, self._latest = [], None

    def _last_asked(self) -> Hashable:
        messages = self.conversation.messages
        return _key([messages[start] for start in turn_starts(messages)[-1:]])

    def _history(self) -> list[_Exchange]:
        messages = [message for message in self.conversation.messages if message["role"] != "system"]
        starts = sorted({0, *turn_starts(messages)}) if messages else []
        groups = [messages[start:end] for start, end in zip(starts, [*starts[1:], None], strict=False)]
        self._known = {(key := _key(group)): self._known.get(key) or turn_of(group) for group in groups}
        return [_Exchange(self._known[_key(group)], group) for group in groups]

    def _exchanges(self) -> list[_Exchange]:
        return [*self._history(), *filter(None, [self._latest])]

    def _begin(self, before: list[_Exchange], turn: Turn, content: Any, branch: Branch | None = None) -> Stream:
        """A question that is refused changes nothing."""
        system, settings = self.controls.watched(self.chosen)
        messages = [{"role": "system", "content": system}] * bool(system)
        messages += [message for exchange in before for message in exchange.messages]
        asked, rounds = {"role": "user", "content": content}, turn["reply"]["rounds"] if branch else []
        if branch and branch["round"]:
            messages, content = [*messages, asked, *reply_messages(rounds[: branch["round"]])], None
        conversation, handle, as_it_was = self.conversation, self.controls.handle, self.conversation.messages
        conversation.messages = messages
        last_message = conversation.messages[-1] if messages and content is not None else None
        ask: tuple[Conversation, Any, Mapping[str, Any]] = conversation, content, settings
        replying = Replying(handle.model_name, handle.max_model_len, lambda: ask, branch, rounds)
        try:
            wait(replying.began.is_set, [replying.began.listeners])
            if replying.began.value is None:
                raise InvalidRequestError(replying.error)
        except BaseException:
            replying.stop()
            conversation.messages = as_it_was
            raise
        self.replying, self._before, self._last_message = replying, before, last_message
        self._latest = _Exchange(turn, [asked])
        return replying.began.value
