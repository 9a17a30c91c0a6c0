"""What the chat page calls. The browser holds the chats, so all that is kept here is the replies in the making."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pydantic

from sideloop_engine.errors import InvalidRequestError, LoadError, SideloopError
from sideloop_engine.system.latch import Latch
from sideloop_engine.vision.picture import Picture

from .._bridge.off_loop import off_the_loop
from .._bridge.threads import start_for_caller
from .._bridge.waiting import wait, wait_async
from .._calls.conversation import Conversation
from .._calls.starting import starter_of
from .._handle import Handle
from .attachments import read_file, sent_pictures, user_content
from .controls import Controls
from .history import reply_messages
from .loading import Loading
from .patches import patches
from .records import File, Question, Reply, Turn
from .replying import Replying, in_users_words

LEASE_SECONDS = 8.0  # a reply that no page asks after for this long is stopped. A reload takes less
_KEPT_SECONDS = 300.0  # for a phone that comes back to its page
_KEPT_VERSIONS = 16
_UPDATE_SECONDS, _LOAD_UPDATE_SECONDS, _LONGEST_POLL_SECONDS = 0.04, 0.2, 2.0

Answer = dict[str, Any]
_questions, _files = pydantic.TypeAdapter(Question), pydantic.TypeAdapter(File)


@dataclass
class _Followed:
    replying: Replying
    sent: dict[int, Reply] = field(default_factory=dict)  # the latest few, since each tab is at a version of its own
    version: int = 0
    asked_at: float = field(default_factory=time.monotonic)
    forgetting: asyncio.TimerHandle | None = None

    def stop_when_unwanted(self) -> None:
        """On a thread, since the server's loop may itself be what has gone."""
        ended = self.replying.ended
        while not wait(ended.is_set, [ended.listeners], self.asked_at + LEASE_SECONDS - time.monotonic()):
            if time.monotonic() >= self.asked_at + LEASE_SECONDS:
                self.replying.stop()


async def _until(latch: Latch[Any], seconds: float | None = None) -> None:
    with contextlib.suppress(asyncio.TimeoutError):
        await asyncio.wait_for(wait_async(latch.is_set, [latch.listeners]), seconds)


class ChatService:
    """Its methods run on the server's loop. A reply's id is a secret between it and the page that asked."""

    def __init__(self, source: Handle | Loading, system: str, defaults: Mapping[str, Any]) -> None:
        self._source, self._make_controls = source, partial(Controls, system=system, defaults=defaults)
        self.known = None if isinstance(source, Loading) else self._make_controls(source)
        self._replies: dict[str, _Followed] = {}

    async def controls(self) -> Controls:
        """Waits for the load."""
        if self.known is None:
            assert isinstance(self._source, Loading)
            await _until(self._source.outcome)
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
            await _until(source.outcome, _LOAD_UPDATE_SECONDS)
            if not source.outcome.is_set():
                return {"loading": {"model": source.model_name, **source.step._asdict()}}
        try:
            return {"about": (await self.controls()).about()}
        except SideloopError as error:
            return {"loading": {"model": source.model_name, "error": str(error)}}

    async def _attach(self, given: Any) -> Answer:
        file, handle = _files.validate_python(given), (await self.controls()).handle
        return {"file": await off_the_loop(lambda: read_file(handle, file["name"], _content(file), with_data=True)[0])}

    async def _ask(self, cache_salt: str | None, given: Any) -> Answer:
        question, controls = await off_the_loop(partial(_questions.validate_python, given)), await self.controls()
        if not question["turns"]:
            raise InvalidRequestError("There is no message to answer.")
        handle, earlier = controls.handle, question["turns"][-1].get("reply", {"rounds": []})["rounds"]
        read = partial(_read, question, controls, cache_salt)
        replying = Replying(handle.model_name, handle.max_model_len, read, question.get("branch"), earlier)
        followed = self._replies[reply_id := secrets.token_urlsafe()] = _Followed(replying)
        try:
            await _until(replying.began)
        finally:
            self._renew(reply_id)
            start_for_caller("lease", followed.stop_when_unwanted)
        if replying.began.value is None:
            self._forget(reply_id)
            return {"error": replying.error}
        return {"id": reply_id, "about": controls.about()}

    async def _poll(self, given: Any) -> Answer:
        """Waits for news. A page that has no recent version, after a reload or a lost answer, gets the whole reply."""
        if (followed := self._replies.get(given["id"])) is None:
            return {"gone": True}
        self._renew(given["id"])
        deadline = asyncio.get_running_loop().time() + _LONGEST_POLL_SECONDS
        while True:
            await _until(followed.replying.ended, _UPDATE_SECONDS)
            state = await off_the_loop(followed.replying.state)
            found = list(patches(followed.sent.get(given["version"]), state, []))
            if found or state["done"] or asyncio.get_running_loop().time() > deadline:
                followed.version += 1
                followed.sent[followed.version] = state
                followed.sent.pop(followed.version - _KEPT_VERSIONS, None)
                return {"patches": found, "version": followed.version}

    async def _stop(self, given: Any) -> Answer:
        """With "forget", this page has no more need of it. Another tab, or a reload, may have yet to see its end."""
        if followed := self._replies.get(given["id"]):
            followed.replying.stop()
            if given.get("forget"):
                self._renew(given["id"], LEASE_SECONDS)
        return {}

    def _renew(self, reply_id: str, kept_seconds: float = _KEPT_SECONDS) -> None:
        followed = self._replies[reply_id]
        if followed.forgetting:
            followed.forgetting.cancel()
        followed.asked_at = time.monotonic()
        followed.forgetting = asyncio.get_running_loop().call_later(kept_seconds, self._forget, reply_id)

    def _forget(self, reply_id: str) -> None:
        if (followed := self._replies.pop(reply_id, None)) and followed.forgetting:
            followed.forgetting.cancel()


def _content(file: File) -> bytes:
    """Only ever bytes that the page sent, and never a path or a URL."""
    try:
        return base64.b64decode(file.get("data", ""), validate=True)
    except ValueError:
        raise InvalidRequestError(f"{file['name']} did not arrive whole. Attach it again.") from None


def _read(question: Question, controls: Controls, cache_salt: str | None) -> tuple[Conversation, Any, dict[str, Any]]:
    *earlier, asked = question["turns"]
    handle, (system, settings) = controls.handle, controls.watched(question["settings"])
    reader = starter_of(handle).images.reader()

    def content(turn: Turn) -> Any:
        pictures: list[Picture] = []
        for file in sent_pictures(turn["files"]):
            # An earlier one is left out if it is past the limits, or if the model is now one that reads only text.
            with contextlib.nullcontext() if turn is asked else contextlib.suppress(InvalidRequestError):
                pictures.append(reader.read(file["name"], _content(file)))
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
