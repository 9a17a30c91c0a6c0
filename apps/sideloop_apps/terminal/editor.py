"""The line editor of the chat, and its history."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable
from pathlib import Path

import platformdirs
from prompt_toolkit import PromptSession
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import FileHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

_QUOTES = '"""'
_STARTS_QUOTED = re.compile(rf"\s*(/\w+\s+(\w+\s+)?)?{_QUOTES}")  # also as a command's argument


class _PrivateHistory(FileHistory):
    """Only its owner can read it. Where it cannot be kept, it lasts for this run."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._path = path

    def load_history_strings(self) -> Iterable[str]:
        with contextlib.suppress(OSError):
            return super().load_history_strings()
        return ()

    def store_string(self, string: str) -> None:
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._path.touch(mode=0o600)
            self._path.chmod(0o600)
            super().store_string(string)


def open_editor() -> PromptSession[str]:
    """Enter sends, unless triple quotes are open. A bracketed paste presses no key, so it stays one message."""
    keys = KeyBindings()

    @keys.add("enter", filter=~is_searching)
    def send(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if _STARTS_QUOTED.match(buffer.text) and buffer.text.count(_QUOTES) % 2:
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def break_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    history = _PrivateHistory(platformdirs.user_state_path("sideloop", appauthor=False) / "history")
    return PromptSession(
        ">>> ", multiline=True, prompt_continuation="... ", key_bindings=keys, history=history, enable_suspend=True
    )


def unquote(text: str) -> str:
    """The text without the triple quotes around it, if there are any."""
    quoted = re.fullmatch(rf"\s*{_QUOTES}(.*){_QUOTES}\s*", text, re.DOTALL)
    return quoted[1].strip("\n") if quoted else text
