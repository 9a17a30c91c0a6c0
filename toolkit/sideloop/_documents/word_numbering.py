"""The numbers and bullets that Word puts before paragraphs. A file holds only the rules that make them."""

from __future__ import annotations

import re
from typing import Any

from lxml import etree

_NUM_LEVELS = 9
_INDENT = "\xa0\xa0"  # HTML would drop plain spaces
_ROMAN = {"m": 1000, "cm": 900, "d": 500, "cd": 400, "c": 100, "xc": 90, "l": 50, "xl": 40}
_ROMAN |= {"x": 10, "ix": 9, "v": 5, "iv": 4, "i": 1}
_LARGEST_IN_LETTERS = 4000


def _attribute(element: Any, name: str) -> str | None:
    return None if element is None else element.get(f"{{{etree.QName(element).namespace}}}{name}")


def _value(parent: Any, path: str) -> str | None:
    """Of the element at a path such as "numPr/numId"."""
    return None if parent is None else _attribute(parent.find("{*}" + path.replace("/", "/{*}")), "val")


def _children(parent: Any, tag: str, key: str) -> dict[str | None, Any]:
    return {} if parent is None else {_attribute(child, key): child for child in parent.iterfind(f"{{*}}{tag}")}


class Numbering:
    """Counts a document's paragraphs, which it must be shown in order."""

    def __init__(self, numbering: Any, styles: Any) -> None:
        """Each is the root of that part of the file, or None."""
        self._lists = _children(numbering, "num", "numId")
        self._definitions = _children(numbering, "abstractNum", "abstractNumId")
        self._styles = _children(styles, "style", "styleId")
        self._counts: dict[Any, dict[int, int]] = {}  # by definition and level, since lists that share one count on
        self._begun: set[tuple[str | None, int]] = set()  # lists and levels

    def next_label(self, properties: Any) -> str | None:
        """What goes before the paragraph with these properties. None if it is in no list."""
        list_id, level = self._inherited(properties, "numPr/numId"), int(self._inherited(properties, "numPr/ilvl") or 0)
        if (definition := self._definition(list_id)) is None or (rule := self._rule(list_id, level)) is None:
            return None
        counts = self._counts.setdefault(definition, {})
        restart = _value(self._override(list_id, level), "startOverride")
        if restart is not None and (list_id, level) not in self._begun:
            counts[level] = int(restart)
        else:
            counts[level] = counts[level] + 1 if level in counts else int(_value(rule, "start") or 0)
        self._begun.add((list_id, level))
        for deeper in range(level + 1, _NUM_LEVELS):
            if _value(self._rule(list_id, deeper), "lvlRestart") != "0":
                counts.pop(deeper, None)

        def number_at(placeholder: re.Match[str]) -> str:
            its_level = int(placeholder[1]) - 1
            its_rule = self._rule(list_id, its_level)
            count = counts.setdefault(its_level, int(_value(its_rule, "start") or 0))
            return _written(count, "decimal" if rule.find("{*}isLgl") is not None else _value(its_rule, "numFmt"))

        is_bullet = _value(rule, "numFmt") == "bullet"
        label = "-" if is_bullet else re.sub(r"%([1-9])", number_at, _value(rule, "lvlText") or "")
        return f"{_INDENT * level}{label} " if label else ""

    def _inherited(self, properties: Any, path: str) -> str | None:
        """From the paragraph itself, or else from its style or one that this is based on."""
        found, style_id, seen = _value(properties, path), _value(properties, "pStyle"), set()
        while found is None and style_id in self._styles and style_id not in seen:
            seen.add(style_id)
            style = self._styles[style_id]
            found, style_id = _value(style, f"pPr/{path}"), _value(style, "basedOn")
        return found

    def _definition(self, list_id: str | None) -> Any:
        definition = self._definitions.get(_value(self._lists.get(list_id), "abstractNumId"))
        if style_id := _value(definition, "numStyleLink"):  # its levels are those of a list style
            linked = self._lists.get(_value(self._styles.get(style_id), "pPr/numPr/numId"))
            return self._definitions.get(_value(linked, "abstractNumId"))
        return definition

    def _override(self, list_id: str | None, level: int) -> Any:
        return _children(self._lists[list_id], "lvlOverride", "ilvl").get(str(level))

    def _rule(self, list_id: str | None, level: int) -> Any:
        levels = _children(self._definition(list_id), "lvl", "ilvl")
        return (levels | _children(self._override(list_id, level), "lvl", "ilvl")).get(str(level))


def _written(number: int, form: str | None) -> str:
    """In digits, where the form is not one of the Latin ones."""
    if form == "none":
        return ""
    if form == "decimalZero":
        return f"{number:02}"
    if form not in ("lowerLetter", "upperLetter", "lowerRoman", "upperRoman") or not 0 < number < _LARGEST_IN_LETTERS:
        return str(number)
    letters = ""
    if form.endswith("Letter"):  # after z come aa and bb
        rounds, place = divmod(number - 1, 26)
        letters = chr(ord("a") + place) * (rounds + 1)
    else:
        for numeral, worth in _ROMAN.items():
            times, number = divmod(number, worth)
            letters += numeral * times
    return letters.upper() if form.startswith("upper") else letters
