"""Rendering a long chat without its earlier turns, where the template writes each of them the same way every time.

The template gets the first exchange, one stand-in exchange and the latest turns. The stand-in's text is then
replaced by that of the exchanges between, which is remembered from the turn before.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jinja2

from .messages import Message

Render = Callable[[list[Message]], str]

# With these, what one message says can change how another is written.
_LOOKING_AROUND = {"namespace", "selectattr", "rejectattr", "map", "groupby", "unique", "break", "changed", "random"}
_LARGEST_NUMBER = 8  # a larger one may count messages, further than the trial goes
_TRIAL_EXCHANGES = 24
_FEWEST_MESSAGES = 8  # to leave out, since it takes four short renders
_REMEMBERED_CHATS = 32


class _Written(NamedTuple):
    messages: list[Message]
    text: str


def _exchange(text: str) -> list[Message]:
    return [{"role": "user", "content": f"{text}u"}, {"role": "assistant", "content": f"{text}a"}]


def _is_plain(message: Message, role: str) -> bool:
    return message["role"] == role and len(message) == 2 and isinstance(message["content"], str)


def _reads_locally(template: object) -> bool:
    tokens = list(jinja2.Environment().lex(template)) if isinstance(template, str) else []
    words = {value for _, kind, value in tokens if kind == "name"}
    numbers = [int(value, 0) for _, kind, value in tokens if kind == "integer"]
    code = "".join(value for _, kind, value in tokens if kind in ("name", "operator"))
    if re.search(r"messages(\[-|\|last|\[\w*messages)", code):  # it looks at the last message
        return False
    return bool(tokens) and words.isdisjoint(_LOOKING_AROUND) and max(numbers, default=0) <= _LARGEST_NUMBER


class EarlierTurns:
    """Any thread may use it, and it takes no lock."""

    def __init__(self, template: object, secret: str, render: Render) -> None:
        self._stand_in, self._ending = _exchange(f"{secret}s"), [*_exchange(secret), _exchange("?")[0]]
        self._chats: dict[str, _Written] = {}
        trial = [*(message for n in range(_TRIAL_EXCHANGES) for message in _exchange(str(n))), *self._ending]
        try:
            self._is_allowed = _reads_locally(template)
            self._is_allowed &= all(
                self.render(chat, {}, render, render) == render(chat) for chat in (trial[2:], trial)
            )
        except Exception:  # the first real request says why
            self._is_allowed = False

    def render(
        self,
        messages: list[Message],
        variables: Mapping[str, Any],
        render: Render,
        finish: Render,
        cache_salt: str = "",
    ) -> str:
        """What `finish` gives for the messages. `render` does the same for a chat that ends with a question."""
        first = 2 + (bool(messages) and messages[0]["role"] == "system")
        plain = map(_is_plain, messages[first - 2 : -2], itertools.cycle(("user", "assistant")))
        count = sum(itertools.takewhile(bool, plain)) // 2 * 2 - 4  # less the first exchange, and one to lead on
        has_numbers = any(type(value) in (int, float) for value in variables.values())
        if not self._is_allowed or count < _FEWEST_MESSAGES or has_numbers or messages[-1]["role"] != "user":
            return finish(messages)
        opening, between = messages[:first], messages[first : first + count]
        bare, marked = render([*opening, *self._ending]), render([*opening, *self._stand_in, *self._ending])
        place = marked.find(self._stand_in[0]["content"])  # so a stretch runs from one question's text to the next

        key = repr((cache_salt, opening, variables, bare))
        known = self._chats.get(key)
        if known is None or between[: len(known.messages)] != known.messages:
            known = _Written([], "")
        added = _inserted(bare, place, render([*opening, *between[len(known.messages) :], *self._ending]))
        stand_in, frame = (
            _inserted(bare, place, marked),
            finish([*opening, *self._stand_in, *messages[first + count :]]),
        )
        if added is None or not stand_in or frame.count(stand_in) != 1:
            return finish(messages)
        others = [entry for entry in self._chats.copy().items() if entry[0] != key]
        self._chats = dict([*others, (key, _Written(between, known.text + added))][-_REMEMBERED_CHATS:])
        return frame.replace(stand_in, known.text + added)


def _inserted(bare: str, place: int, longer: str) -> str | None:
    """What `longer` has at `place`, if it is otherwise the same."""
    end = len(longer) - (len(bare) - place)
    return longer[place:end] if 0 <= place <= end and longer[:place] + longer[end:] == bare else None
