"""The file that /save writes and /load reads."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import sideloop

from .settings import REPLY_SETTINGS
from .text import decode


def read_chat(path: Path) -> tuple[list[Any], dict[str, Any]]:
    """The messages and the settings."""
    try:
        saved = json.loads(decode(path.read_bytes(), str(path)))
    except (ValueError, RecursionError) as error:
        raise sideloop.InvalidRequestError(f"{path} is not a saved chat: {error}") from None
    if not isinstance(saved, dict) or not isinstance(saved.get("messages"), list):
        raise sideloop.InvalidRequestError(f'{path} is not a saved chat: it has no list of "messages".')
    settings = saved.get("settings", {})
    if not isinstance(settings, dict) or not settings.keys() <= REPLY_SETTINGS.keys():
        raise sideloop.InvalidRequestError(f'{path} is not a saved chat: it has "settings" that /set does not know.')
    return saved["messages"], settings


def write_chat(path: Path, conversation: sideloop.Conversation) -> None:
    """Only a saved chat is overwritten, so that a slip of the hand costs no other file."""
    if path.is_file() and path.stat().st_size:
        try:
            read_chat(path)
        except sideloop.InvalidRequestError:
            raise sideloop.InvalidRequestError(f"{path} exists and is not a saved chat. Choose another name.") from None
    if not all(isinstance(message["content"], str) for message in conversation.messages):
        raise sideloop.InvalidRequestError("A chat with images cannot be saved.")
    saved = {"messages": conversation.messages, "settings": conversation.settings}
    _write_whole(path, f"{json.dumps(saved, indent=2, ensure_ascii=False)}\n".encode(errors="backslashreplace"))


def _write_whole(path: Path, content: bytes) -> None:
    """A write that fails, as on a full disk, leaves an earlier save as it was."""
    if not path.is_file():
        path.write_bytes(content)
        return
    target = path.resolve()
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        draft = Path(folder, target.name)
        draft.write_bytes(content)
        shutil.copymode(target, draft)
        os.replace(draft, target)
