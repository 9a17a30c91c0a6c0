"""Checks on values that users pass. Each message names the field, the value and what would do."""

from __future__ import annotations

import difflib
import math
import numbers
import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NoReturn

from ..errors import InvalidRequestError, SideloopError, UnknownKeywordError


def brief(value: object) -> str:
    """A repr that stays short whatever the value."""
    if isinstance(value, int) and value.bit_length() > 256:
        return f"an integer of {value.bit_length()} bits"
    shortener = reprlib.Repr()
    shortener.maxstring = shortener.maxother = 60
    return shortener.repr(value)


def check_keywords(given: Iterable[str], known: Collection[str], advice: Mapping[str, str]) -> None:
    """Raise a TypeError for an unknown keyword. `advice` covers names that other libraries use."""
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            guess = f"Did you mean {close[0]!r}?" if close else f"The keywords are: {', '.join(sorted(known))}."
            raise UnknownKeywordError(f"Unknown keyword {brief(name)}. {advice.get(name, guess)}")


@dataclass(frozen=True)
class Checker:
    error: type[SideloopError]

    def refuse(self, name: str, value: object, wanted: str) -> NoReturn:
        raise self.error(f"{name} must be {wanted}, not {brief(value)}.")

    def integer(self, name: str, value: object, low: float = -math.inf, high: float = math.inf) -> int:
        if isinstance(value, float) and value.is_integer():  # as pandas and some JSON writers give them
            value = int(value)
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
            bounds = f" from {low} to {high}" if high < math.inf else f" of at least {low}" if low > -math.inf else ""
            self.refuse(name, value, f"an integer{bounds}")
        return int(value)

    def number(self, name: str, value: object, accepts: Callable[[float], bool], wanted: str) -> float:
        """`accepts` should be written so that NaN fails it, as any plain comparison does."""
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            self.refuse(name, value, f"a number {wanted}")
        try:
            number = float(value)
        except OverflowError:
            number = -math.inf if value < 0 else math.inf
        if not accepts(number):
            self.refuse(name, value, f"a number {wanted}")
        return number

    def flag(self, name: str, value: object) -> bool:
        is_numpy_bool = type(value).__module__ == "numpy" and type(value).__name__.startswith("bool")
        if not isinstance(value, bool) and not is_numpy_bool:
            self.refuse(name, value, "True or False")
        return bool(value)


check = Checker(InvalidRequestError)
