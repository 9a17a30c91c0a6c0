"""The `%%ask` cell magic."""

from __future__ import annotations

import ast
import re
from typing import Any

from IPython.core.error import UsageError

from sideloop_engine.errors import InvalidRequestError

from .._calls.stream import Stream
from .._handle import Handle

_WORD = re.compile(r"""(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|\[[^\]]*\]|\{[^}]*\}|\S)+""")  # quotes are kept


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def _find_handle(namespace: dict[str, Any], names: list[str]) -> Handle:
    handles = {name: value for name, value in namespace.items() if isinstance(value, Handle) and name[0] != "_"}
    chosen = {handles.get(name) for name in names} or set(handles.values())
    if len(chosen) == 1 and (handle := chosen.pop()):
        return handle
    if not handles:
        raise UsageError("%%ask needs a handle. Run `handle = sideloop.load()` first.")
    raise UsageError(f"Name one handle, as in `%%ask {min(handles)}`. There are: {', '.join(handles)}.")


def register(shell: Any) -> None:
    def ask(line: str, cell: str) -> Stream:
        """%%ask [HANDLE] [KEYWORD=VALUE ...]: send the cell's text to a model, and show the reply live."""
        words = [word.partition("=") for word in _WORD.findall(line)]
        handle = _find_handle(shell.user_ns, [name for name, equals, _ in words if not equals])
        try:
            return handle.stream(cell.strip(), **{name: _literal(value) for name, equals, value in words if equals})
        except (InvalidRequestError, TypeError) as error:
            raise UsageError(str(error)) from None

    shell.register_magic_function(ask, "cell")
