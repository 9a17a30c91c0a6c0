"""A chat in the terminal, and its slash commands."""

from __future__ import annotations

import difflib
import json
import os
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.table import Table

import sideloop

from .editor import open_editor, unquote
from .reply import open_console, show_reply
from .saved import read_chat, write_chat
from .settings import REPLY_SETTINGS, is_constrained, parse_setting
from .text import one_line, printable

_HELP = {
    "/system [TEXT]": 'show or set the system prompt; /system "" removes it',
    "/set [NAME [VALUE]]": 'show the settings, or change one; the value "default" resets it',
    "/clear": "forget the turns, and keep the system prompt and the settings",
    "/save FILE": "write the chat and its settings to a JSON file",
    "/load FILE": "go on with a saved chat",
    "/help": "show this",
    "/bye, Ctrl-D": "leave",
    '"""': "begin and end a message of several lines; or use Alt-Enter",
    "Ctrl-C": "stop a reply, or drop what you have typed",
    "Up, Ctrl-R": "recall or search earlier messages",
}


def _first_word(text: str) -> tuple[str, str]:
    first, rest, *_ = *text.split(maxsplit=1), "", ""
    return first, rest.strip()


def _unknown(kind: str, name: str, known: Iterable[str], lister: str) -> sideloop.InvalidRequestError:
    close = difflib.get_close_matches(name, list(known), n=1)
    advice = f"Did you mean {close[0]}?" if close else f"{lister} lists them."
    return sideloop.InvalidRequestError(f"There is no {kind} {name}. {advice}")


def _path(command: str, argument: str) -> Path:
    if not argument:
        raise sideloop.InvalidRequestError(f"{command} needs a file, as in {command} chat.json")
    return Path(os.path.expanduser(argument.strip("'\"")))


class Chat:
    """`files`, which are texts, and `images` go with the first message."""

    def __init__(
        self,
        handle: sideloop.Handle,
        system: str | None,
        settings: Mapping[str, Any],
        files: Sequence[str],
        images: Sequence[str | bytes],
    ) -> None:
        self._handle, self._files, self._images = handle, files, images
        self._console = open_console()
        self._commands: dict[str, Callable[[str], None]] = {
            "/system": self._system,
            "/set": self._set,
            "/clear": self._clear,
            "/save": self._save,
            "/load": self._load,
            **dict.fromkeys(("/help", "/?"), self._help),
            **dict.fromkeys(("/bye", "/exit"), self._bye),
        }
        self._switch_to([{"role": "system", "content": system}] if system else [], settings)

    def run(self) -> None:
        editor = open_editor()
        self._note(f"Chatting with {self._handle.model_name}.")
        self._note("/help lists the commands, and Ctrl-D leaves.")
        if self._files or self._images:
            self._note("The files go with your first message, unless you /clear them.")
        while True:
            try:
                self._take(editor.prompt())
            except EOFError:
                return
            except KeyboardInterrupt:
                self._note("Use Ctrl-D or /bye to leave.")
            except sideloop.RequestTimeoutError:  # whose own advice is for Python
                self._error("The reply ran out of time, and is not kept. See /set timeout.")
            except (sideloop.SideloopError, OSError) as error:  # not fatal even if the engine died: /save still works
                self._error(error)

    def _take(self, typed: str) -> None:
        word, argument = _first_word(typed)
        if word in self._commands:
            self._commands[word](argument)
        elif re.fullmatch(r"/\w+", word) and not os.path.exists(word):  # "/tmp is full" is a message
            raise _unknown("command", word, self._commands, "/help")
        elif (message := unquote(typed)).strip():
            self._send(message)

    def _send(self, message: str) -> None:
        with warnings.catch_warnings(record=True) as caught:  # such as that old turns are dropped
            warnings.simplefilter("always", UserWarning)
            stream = self._conversation.stream("\n\n".join([*self._files, message]), images=self._images or None)
        for warning in caught:
            self._note(warning.message)
        settings = self._conversation.settings
        output = show_reply(self._console, stream, verbatim=is_constrained(settings))
        if output.text or output.finish_reason != "abort":  # the turn has joined the history
            self._files = self._images = ()
        if output.finish_reason == "abort":
            self._note("Stopped.")
        elif schema_error := output.outputs[0].schema_error:
            self._note(schema_error)
        elif output.finish_reason == "length" and "max_tokens" not in settings:
            self._note("The reply was cut short, since the context is full. See /clear, or --max-model-len.")

    def _switch_to(self, messages: Sequence[Any], settings: Mapping[str, Any]) -> None:
        """Only a request finds every fault, such as a bad regex, so one is tried before anything changes."""
        given = {name: value for name, value in settings.items() if value is not None}
        conversation = self._handle.conversation(messages=messages, **given)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            conversation.fork().stream("Hi").cancel()
        self._conversation = conversation

    def _system_and_turns(self) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        messages = self._conversation.messages
        first_turn = 1 if messages and messages[0]["role"] == "system" else 0
        return messages[:first_turn], messages[first_turn:]

    def _system(self, argument: str) -> None:
        system, turns = self._system_and_turns()
        if not argument:
            self._console.print(printable(str(system[0]["content"])) if system else "There is no system prompt.")
            return
        is_quoted = argument[0] == argument[-1] == '"' and argument.count('"') == 2
        text = argument[1:-1] if is_quoted else unquote(argument)
        system = [{"role": "system", "content": text}] if text else []
        self._switch_to(system + turns, self._conversation.settings)
        self._note("Set the system prompt." if text else "Removed the system prompt.")

    def _set(self, argument: str) -> None:
        name, text = _first_word(argument.removeprefix("parameter"))  # ollama's form
        name = name.replace("-", "_")
        if name == "system":
            self._system(text)
        elif name and name not in REPLY_SETTINGS:
            raise _unknown("setting", name, REPLY_SETTINGS, "/set")
        elif not text:
            self._table((n, self._value(n), REPLY_SETTINGS[n][1]) for n in ([name] if name else REPLY_SETTINGS))
        else:
            value = None if text == "default" else parse_setting(name, unquote(text))
            self._switch_to(self._conversation.messages, self._conversation.settings | {name: value})
            self._note(f"Set {name} to {self._value(name)}.")

    def _value(self, name: str) -> str:
        value = self._conversation.settings.get(name)
        return "default" if value is None else json.dumps(value, ensure_ascii=False)

    def _clear(self, _: str) -> None:
        self._conversation.messages = self._system_and_turns()[0]
        self._files = self._images = ()
        self._note("Cleared the chat.")

    def _save(self, argument: str) -> None:
        write_chat(path := _path("/save", argument), self._conversation)
        self._note(f"Saved the chat to {path}.")

    def _load(self, argument: str) -> None:
        self._switch_to(*read_chat(path := _path("/load", argument)))
        self._note(f"Loaded {len(self._conversation.messages)} messages from {path}.")

    def _help(self, _: str) -> None:
        self._table(_HELP.items())

    def _bye(self, _: str) -> None:
        raise EOFError

    def _note(self, message: object) -> None:
        self._console.print(one_line(message), style="dim", soft_wrap=True)

    def _error(self, message: object) -> None:
        self._console.print(f"Error: {one_line(message)}", style="red", soft_wrap=True)

    def _table(self, rows: Iterable[Sequence[str]]) -> None:
        table = Table.grid(padding=(0, 2))
        for row in rows:
            table.add_row(*map(printable, row))
        for column in table.columns:
            column.overflow = "fold"
        self._console.print(table)
