"""The settings of a reply, which both `run`'s flags and the chat's /set offer."""

from __future__ import annotations

import json
import shlex
from collections.abc import Mapping
from typing import Any, get_args, get_origin

import sideloop

_NOT_FOR_ONE_TEXT = ("n", "logprobs", "prompt_logprobs", "logit_bias", "logits_processors")
REPLY_SETTINGS: dict[str, tuple[Any, str]] = {  # each with its type and its help
    "timeout": (float, "seconds for the whole reply"),
    **{name: (f.kind, f.help) for name, f in sideloop.SAMPLING_FIELDS.items() if name not in _NOT_FOR_ONE_TEXT},
}
_SWITCHES = {"true": True, "on": True, "false": False, "off": False}
_WANTED = {int: "a whole number", float: "a number", bool: "on or off", dict: "JSON", list: "words, or a JSON list"}


def _words(text: str) -> list[str]:
    """As a shell cuts them, but \\n is a line break, and any other backslash stays."""
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split, lexer.commenters, lexer.escape = True, "", ""
    return [word.replace("\\n", "\n") for word in lexer]


def parse_setting(name: str, text: str) -> Any:
    """The value that a user means. Whether it is in range is for the request to say."""
    kind = REPLY_SETTINGS[name][0]
    container = get_origin(kind)
    try:
        if container is dict or (container is list and text.startswith('["')):
            return json.loads(text)
        if container is list:
            return [*map(get_args(kind)[0], _words(text))]
        return _SWITCHES[text.lower()] if kind is bool else kind(text)
    except (ValueError, KeyError, RecursionError):
        wanted = "token ids, with spaces between" if kind == list[int] else _WANTED[container or kind]
        raise sideloop.InvalidRequestError(f"{name} takes {wanted}, not {text!r}.") from None


def is_constrained(settings: Mapping[str, Any]) -> bool:
    """Such a reply is data, and Markdown would eat its backslashes and stars."""
    return any(settings.get(name) is not None for name in ("json_schema", "regex", "choices", "grammar"))
