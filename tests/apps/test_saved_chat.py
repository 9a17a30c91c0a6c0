"""The file that the terminal's /save writes."""

import errno
from pathlib import Path

import pytest

from sideloop_apps.terminal.saved import read_chat, write_chat


def test_a_save_that_fails_leaves_the_earlier_one(tiny, tmp_path, monkeypatch):
    path, messages = tmp_path / "chat.json", [{"role": "user", "content": "Hi"}]
    write_chat(path, tiny.conversation())
    write_chat(path, tiny.conversation(messages=messages))

    def fill_the_disk(file, content):
        file.write_text("{")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        write_chat(path, tiny.conversation(messages=messages * 2))
    assert read_chat(path) == (messages, {})
    assert list(tmp_path.iterdir()) == [path]
