"""A chat inside a notebook."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import ipywidgets as widgets
from IPython.display import display

from sideloop_engine.errors import SideloopError
from sideloop_engine.system.libraries import private_member
from sideloop_engine.text.messages import attach, normalize_messages, text_of

from .._calls.conversation import Conversation
from .._calls.starting import starter_of
from .._calls.stream import Stream
from .._chat.controls import Controls
from .._chat.history import turn_of
from .._chat.records import Turn
from .._chat.session import Session
from .._handle import Handle
from .._output_history import is_unused, keep_until_replaced
from .._views.widget import WIDGET_MIME
from ._chat_view import ChatView

# ipywidgets keeps every open widget here, and so its model, for ever. Without it, a chat lives until it is closed.
_REGISTRY_NAME = "Widget.widgets" if widgets.__version__.startswith("7.") else "_instances"
_registry = private_member(f"ipywidgets.widgets.widget:{_REGISTRY_NAME}")


class ChatWidget(widgets.VBox):  # type: ignore[misc]
    """A chat that takes files, runs `tools`, and shows each reply's tokens.

    `settings` are keywords of `handle.stream`. The history is in `.conversation`.
    """

    def __init__(self, handle: Handle, *, system: str = "", **settings: Any) -> None:
        conversation = Conversation(handle, None, settings.pop("messages", None), settings, lambda _: None)
        history = conversation.messages
        system = system or "\n\n".join(text_of(turn["content"]) for turn in history if turn["role"] == "system")
        self._session = Session(Controls(handle, system, settings), conversation)
        self._view = ChatView(self._session)
        super().__init__([self._view])
        weakref.finalize(self, self._view.close).atexit = False

    @property
    def conversation(self) -> Conversation:
        return self._session.conversation

    @conversation.setter
    def conversation(self, conversation: Conversation) -> None:
        with self._view.changing() as session:
            session.change_conversation(conversation)

    def send(self, text: str, images: Any = None) -> Stream | None:
        """Stop any running reply, and start a turn. None if it was refused, with the reason on show."""
        asked: list[dict[str, Any]] = [{"role": "user", "content": text}]
        turn = Turn(text=text if isinstance(text, str) else "", files=[])
        with self._view.changing() as session:
            session.conclude()
            try:
                reader = starter_of(self.conversation.handle).history_reader(self.conversation.settings)
                asked = normalize_messages(asked, None, reader)
                attach(asked, reader.read_all(images))
                return session.ask(turn := turn_of(asked), asked[0]["content"])
            except SideloopError as error:
                session.show_refused(turn, asked[0]["content"], str(error))
                return None

    def stop(self) -> None:
        with self._view.changing() as session:
            session.conclude()

    def retry(self) -> Stream | None:
        """Answer the latest message again."""
        with self._view.changing() as session, contextlib.suppress(SideloopError):
            return session.ask_again(1)
        return None

    def clear(self) -> None:
        with self._view.changing() as session:
            session.clear()

    def _ipython_display_(self) -> None:
        if _registry is not None:
            _registry[self.model_id] = self
        self._view.placement.add_running_cell(self._dismiss, self)
        if self.children == (self._view,):
            self._view.show()
        else:  # the user has added to it
            bundle = {"text/plain": "ChatWidget", WIDGET_MIME: self.get_view_spec()}
            display(bundle, raw=True)  # type: ignore[no-untyped-call]

    def _for_history_(self) -> ChatWidget | None:
        return None if is_unused(self.conversation) else self

    def _outlast_deletion_(self, let_go: Callable[[], None]) -> None:
        """Its cell has stayed deleted, so its reply stops. The chat is kept for a late undo or paste."""
        if self.comm is not None:
            self.stop()
            keep_until_replaced(self.conversation.handle, let_go)

    def _dismiss(self) -> None:
        """No cell shows it any more. So its reply stops, and ipywidgets lets go of it."""
        if self.comm is not None:
            self.stop()
            if _registry is not None:
                _registry.pop(self.model_id, None)
            self.comm.on_msg(None)
