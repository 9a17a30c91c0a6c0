"""What the chat page calls. The browser holds the chats, so all that is kept here is the latest replies."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import pydantic

from sideloop_engine.errors import InvalidRequestError, LoadError, SideloopError
from sideloop_engine.vision.picture import Picture

from .._bridge.off_loop import off_the_loop
from .._calls.conversation import Conversation
from .._calls.starting import starter_of
from .._handle import Handle
from .._views.markup import markdown_html
from .attachments import read_file, sent_pictures, user_content
from .controls import Controls
from .held_replies import HeldReplies, until
from .history import reply_messages
from .importing import read_chat
from .loading import Loading
from .records import File, Question, Turn, bytes_of
from .replying import Replying, in_users_words

_LOAD_UPDATE_SECONDS = 0.2

Answer = dict[str, Any]
_questions, _files = pydantic.TypeAdapter(Question), pydantic.TypeAdapter(File)
_texts = pydantic.TypeAdapter(list[str])


class ChatService:
    """Its methods run on the server's loop."""

    def __init__(self, source: Handle | Loading, system: str, defaults: Mapping[str, Any]) -> None:
        self._source, self._make_controls = source, partial(Controls, system=system, defaults=defaults)
        self.known = None if isinstance(source, Loading) else self._make_controls(source)
        self._replies = HeldReplies()

    async def controls(self) -> Controls:
        """Waits for the load."""
        if self.known is None:
            assert isinstance(self._source, Loading)
            await until(self._source.outcome)
            if not isinstance(outcome := self._source.outcome.value, Handle):
                raise LoadError(outcome)
            self.known = await off_the_loop(partial(self._make_controls, outcome))
        return self.known

    async def answer(self, method: str, argument: Any, cache_salt: str | None = None) -> Answer:
        methods: dict[str, Callable[[Any], Any]] = {
            "hello": self._hello,
            "attach": self._attach,
            "ask": partial(self._ask, cache_salt),
            "poll": self._poll,
            "stop": self._stop,
            "leave": self._leave,
            "render": self._render,
            "import": self._import,
        }
        try:
            answer: Answer = await methods[method](argument)
        except (pydantic.ValidationError, KeyError, TypeError):
            return {"error": "The page sent something that this server does not understand. Reload it."}
        except Exception as error:
            return {"error": in_users_words(error, self.known.handle.max_model_len if self.known else 0)}
        return answer

    async def _hello(self, _: None) -> Answer:
        if isinstance(source := self._source, Loading):
            await until(source.outcome, _LOAD_UPDATE_SECONDS)
            if not source.outcome.is_set():
                return {"loading": {"model": source.model_name, **source.step._asdict()}}
        try:
            return {"about": (await self.controls()).about()}
        except SideloopError as error:
            return {"loading": {"model": source.model_name, "error": str(error)}}

    async def _attach(self, given: Any) -> Answer:
        file, handle = _files.validate_python(given), (await self.controls()).handle
        return {"file": await off_the_loop(lambda: read_file(handle, file["name"], bytes_of(file), with_data=True)[0])}

    async def _ask(self, cache_salt: str | None, given: Any) -> Answer:
        question, controls = await off_the_loop(partial(_questions.validate_python, given)), await self.controls()
        if not question["turns"]:
            raise InvalidRequestError("There is no message to answer.")
        handle, earlier = controls.handle, question["turns"][-1].get("reply", {"rounds": []})["rounds"]
        read = partial(_read, question, controls, cache_salt)
        replying = Replying(handle.model_name, handle.max_model_len, read, question.get("branch"), earlier)
        reply_id = self._replies.add(replying, str(given.get("tab")))
        await until(replying.began)
        if replying.began.value is None:
            self._replies.stop(reply_id, is_fetched=True)
            return {"error": replying.error}
        return {"id": reply_id, "about": controls.about()}

    async def _poll(self, given: Any) -> Answer:
        return await self._replies.news(given["id"], str(given.get("tab")), given["version"])

    async def _stop(self, given: Any) -> Answer:
        """With "forget", the browser has saved all that it wants of the reply."""
        self._replies.stop(given["id"], is_fetched=bool(given.get("forget")))
        return {}

    async def _leave(self, given: Any) -> Answer:
        self._replies.leave(str(given["tab"]))
        return {}

    async def _render(self, given: Any) -> Answer:
        """For each text, its blocks of HTML."""
        texts = _texts.validate_python(given["texts"])
        return {"html": await off_the_loop(lambda: [[markdown_html(text)] if text else [] for text in texts])}

    async def _import(self, given: Any) -> Answer:
        return {"chat": await off_the_loop(partial(read_chat, given["name"], given["text"]))}


def _read(question: Question, controls: Controls, cache_salt: str | None) -> tuple[Conversation, Any, dict[str, Any]]:
    *earlier, asked = question["turns"]
    handle, (system, settings) = controls.handle, controls.watched(question["settings"])
    reader = starter_of(handle).images.reader()

    def content(turn: Turn) -> Any:
        pictures: list[Picture] = []
        for file in sent_pictures(turn["files"]):
            # An earlier one is left out if it is past the limits, or if the model is now one that reads only text.
            with contextlib.nullcontext() if turn is asked else contextlib.suppress(InvalidRequestError):
                pictures.append(reader.read(file["name"], bytes_of(file)))
        return user_content(turn["text"], turn["files"], pictures)

    new, exchanges = content(asked), []
    for turn in reversed(earlier):
        if replies := reply_messages(turn.get("reply", {"rounds": []})["rounds"]):
            exchanges.append([{"role": "user", "content": content(turn)}, *replies])
    messages = [message for exchange in reversed(exchanges) for message in exchange]
    if (branch := question.get("branch")) and branch["round"]:
        messages += [{"role": "user", "content": new}, *reply_messages(asked["reply"]["rounds"][: branch["round"]])]
        new = None
    defaults = controls.defaults | {"cache_salt": cache_salt}
    return Conversation(handle, system, messages, defaults, on_drop=lambda _: None), new, settings
