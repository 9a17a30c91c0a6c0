"""The `%%ask` cell magic."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import Any

from IPython.core.error import UsageError

from sideloop_engine.errors import ClosedError, InvalidRequestError

from .._calls.stream import Stream
from .._handle import Handle

_USAGE = 'as in `%%ask handle max_tokens=50 system="Be brief."`, with the prompt on the lines below'
_QUOTED = r"""[rR]?(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')"""
_TOKEN = re.compile(rf"{_QUOTED}|[^\s,=:()\[\]{{}}]+|.")  # a quote within a word, as in don't, is only a letter


def _words(line: str) -> Iterator[str]:
    """Split at spaces, commas and equals signs that are outside quotes and brackets. Equals signs are words too."""
    word, depth = "", 0
    for token in _TOKEN.findall(line):
        if token[0] in "'\"" and not re.fullmatch(_QUOTED, token):
            raise UsageError(f"The quote in {word + token} is not closed.")
        if not depth and not word and token.startswith("#"):
            return
        depth += (token in "([{") - (token in ")]}")
        if depth or not (token.isspace() or token in ",="):
            word += token
            continue
        yield from filter(None, [word, token.strip().strip(",")])
        word = ""
    if depth:
        raise UsageError(f"The brackets in {word} do not match.")
    yield from filter(None, [word])


def _parse(line: str) -> tuple[list[str], dict[str, str]]:
    """The lone names, and the text of each keyword's value."""
    words, names, keywords = list(_words(line)), [], {}
    while words:
        name, *words = words
        if not name.isidentifier():
            raise UsageError(f"%%ask cannot read {name}. Give a handle and keywords, {_USAGE}.")
        if words[:1] != ["="]:
            names.append(name)
        elif len(words) < 2 or "=" in words[1:3]:
            raise UsageError(f"{name}= needs a value, {_USAGE}.")
        elif name in keywords:
            raise UsageError(f"{name}= is given twice.")
        else:
            _, keywords[name], *words = words
    return names, keywords


def _value(name: str, text: str) -> Any:
    """A literal, or else a word of text. IPython has already filled in `$name` and `{name}`."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        if text[0] in "([{'\"":
            raise UsageError(f"{name}={text} is not a Python literal. Put text in quotes.") from None
        return text


def _find_handle(shell: Any, names: list[str]) -> Handle:
    handles = {name: value for name, value in shell.user_ns.items() if isinstance(value, Handle)}
    if unknown := [name for name in names if name not in handles]:
        raise UsageError(f"{unknown[0]} is not a handle. Give a handle and keywords, {_USAGE}.")
    if len(names) == 1:
        return handles[names[0]]
    # IPython hides the names that it gives to outputs.
    usable = {name: h for name, h in handles.items() if not h.closed and shell.user_ns_hidden.get(name) is not h}
    if not usable:
        raise UsageError("%%ask needs an open handle. Run `handle = sideloop.load()` first.")
    if names or len(set(usable.values())) > 1:
        raise UsageError(f"Name one handle, as in `%%ask {min(usable)}`. There are: {', '.join(usable)}.")
    return usable[min(usable)]


def register(shell: Any) -> None:
    def ask(line: str, cell: str) -> Stream:
        """%%ask [HANDLE] [KEYWORD=VALUE ...]: send the cell's text to a model, and show the reply live."""
        names, keywords = _parse(line)
        handle = _find_handle(shell, names)
        settings = {name: _value(name, text) for name, text in keywords.items()}
        try:
            return handle.stream(cell.strip(), **settings)
        except (ClosedError, InvalidRequestError, TypeError) as error:
            raise UsageError(str(error)) from None

    shell.register_magic_function(ask, "cell")
