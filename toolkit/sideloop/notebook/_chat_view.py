"""The kernel's half of a chat in a notebook. The page's is `notebook_chat.js`."""

from __future__ import annotations

import base64
import contextlib
import itertools
import threading
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import traitlets

from sideloop_engine.errors import InvalidRequestError
from sideloop_engine.vision.picture import Picture

from .._bridge.threads import start_for_caller
from .._bridge.waiting import wait
from .._chat import static
from .._chat.attachments import read_file, user_content
from .._chat.patches import patches
from .._chat.records import File, Turn
from .._chat.replying import Replying
from .._chat.session import Session
from .._views import assets, markup
from .._views.widget import View

_UPDATE_SECONDS, _SAVE_SECONDS = 0.1, 1.0
_MAX_FILE_BYTES = 7 << 20  # Jupyter's server drops a connection that sends over 10 MiB at once, and base64 adds a third
_MOST_UNSENT = 64
_COPY_NOTE = "A copy of another cell's chat. Run this cell to chat here."


class ChatView(View):
    """Changes go out as numbered patches. A page that has missed one, or has just loaded, asks for the whole."""

    script = "notebook_chat.js"
    sheet = traitlets.Unicode().tag(sync=True)  # for its shadow root

    def __init__(self, session: Session) -> None:
        sheet = "\n".join(map(assets.read, ("tokens.css", "chat.css", "notebook_chat.css")))
        super().__init__(sheet=sheet, copy_note=markup.faint(_COPY_NOTE))
        self._session, self._lock = session, threading.RLock()
        self._sent: dict[str, Any] | None = None
        self._version, self._saved_at = 0, 0.0
        self._followed: Replying | None = None
        self._unsent: dict[int, tuple[File, list[Picture]]] = {}
        self._file_keys = itertools.count()
        self._publish()

    @contextlib.contextmanager
    def changing(self) -> Iterator[Session]:
        with self._lock:
            try:
                yield self._session
            finally:
                if (replying := self._session.replying) not in (None, self._followed):
                    self._followed = replying
                    start_for_caller("view", partial(self._follow, replying))
                self._publish()

    def receive(self, message: Any) -> Any:
        method, given = message["method"], message.get("argument")
        if method == "attach":
            return self._attach(given["name"], base64.b64decode(given["data"]))
        with self.changing() as session:
            if method == "ask":
                self._ask(session, given)
            elif method == "choose":
                session.chosen = session.chosen | given
            elif method == "stop":
                session.conclude()
            elif method == "clear":
                session.clear()
        with self._lock:
            return {"state": self._sent, "version": self._version} if method == "state" else None

    def _attach(self, name: str, content: bytes) -> dict[str, Any]:
        """The file stays here, so that it crosses the connection once."""
        file, _ = self._unsent[key := next(self._file_keys)] = read_file(self._session.controls.handle, name, content)
        self._unsent.pop(key - _MOST_UNSENT, None)
        return {"key": key, "thumbnail": file.get("thumbnail"), "note": file.get("note")}

    def _ask(self, session: Session, question: dict[str, Any]) -> None:
        if "fromEnd" in question:
            session.ask_again(question["fromEnd"], question.get("text"), question.get("branch"))
            return
        keys = [file["key"] for file in question["files"]]
        if not self._unsent.keys() >= set(keys):
            raise InvalidRequestError(f"A message can have {_MOST_UNSENT} files at most. Attach fewer.")
        files = [self._unsent[key][0] for key in keys]
        pictures = [picture for key in keys for picture in self._unsent[key][1]]
        content = user_content(question["text"], files, pictures)
        session.ask(Turn(text=question["text"], files=files), content)
        for key in keys:
            del self._unsent[key]

    def _follow(self, replying: Replying) -> None:
        while not wait(replying.ended.is_set, [replying.ended.listeners], _UPDATE_SECONDS):
            with self.changing():
                pass
        with self.changing() as session:
            if session.replying is replying:
                session.conclude()

    def _publish(self) -> None:
        session = self._session
        about = session.controls.about() | {"max_file_bytes": _MAX_FILE_BYTES}
        turns, is_busy = session.turns(), session.replying is not None
        state = {"turns": turns, "about": about, "settings": session.chosen, "isBusy": is_busy}
        if found := list(patches(self._sent, state, [])):
            is_mid_reply = is_busy and self._sent is not None and self._sent["isBusy"]
            self._sent, self._version = state, self._version + 1
            self.send({"patches": found, "version": self._version})
            if not is_mid_reply or time.monotonic() > self._saved_at + _SAVE_SECONDS:
                self._saved_at = time.monotonic()
                self.save(static.chat_html(turns), static.chat_text(turns))
