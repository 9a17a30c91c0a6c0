"""The grammar of a whole reply: an answer, or calls in the model's own format."""

from __future__ import annotations

import json
import re
from collections.abc import Callable

import llguidance

from ..errors import InvalidRequestError
from .arguments import Schema, branches, is_plain_string
from .formats import MARKER, NAME, Tags, ToolFormat
from .grammars import json_rule, literal
from .tool_calls import Tools

_MOST_CALLS = 16
_DEFINITIONS = ("$defs", "definitions")
_BEYOND_PROPERTIES = {
    *("anyOf", "oneOf", "allOf", "not", "if", "$ref", "enum", "const", "minProperties", "maxProperties"),
    *("patternProperties", "propertyNames", "dependentRequired", "dependentSchemas", "dependencies"),
}
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')  # which would point astray from one property

SpecialId = Callable[[str], int | None]  # finds a marker that no text spells


class _Rules:
    def __init__(self, special_id: SpecialId) -> None:
        self.lines: list[str] = []
        self._special_id = special_id

    def add(self, body: str, prefix: str = "rule") -> str:
        name = f"{prefix}_{len(self.lines)}"
        self.lines.append(f"{name}: {body}")
        return name

    def markup(self, text: str, name: str = "") -> str:
        pieces = filter(None, re.split(f"({MARKER.pattern})", text))
        tokens = ((piece, self._special_id(piece) if MARKER.fullmatch(piece) else None) for piece in pieces)
        return " ".join(literal(piece.replace(NAME, name)) if i is None else f"<[{i}]>" for piece, i in tokens)

    def _text_until(self, tail: str) -> str:
        """Any text that lacks the tail's marker, and then the tail."""
        marker = next(iter(MARKER.findall(tail)), tail)
        text = f"/(?s:.*)/ & ~/(?s:.*){llguidance.regex_to_lark(re.escape(marker), '')}(?s:.*)/"
        if self._special_id(marker) is None:  # one lexeme, or the text would swallow the start of the tail
            return self.add(f"({text}) {literal(tail)}", "TEXT")
        return f"{self.add(text, 'TEXT')} {self.markup(tail)}"

    def _value(self, schema: object, root: Schema, quote: str, tail: str) -> str:
        """With its tail. Only plain strings are in the format's own way, and all else is JSON."""
        options, definitions = branches(schema, root), {key: root[key] for key in _DEFINITIONS if key in root}
        strings, others = [*filter(is_plain_string, options)], [o for o in options if not is_plain_string(o)]
        choices = [
            f"{self.markup(quote)} "
            + (self.markup(NAME + quote + tail, o["const"]) if "const" in o else self._text_until(quote + tail))
            for o in strings
        ]
        if others:
            rest = schema if isinstance(schema, dict) and not strings else {"anyOf": others}
            choices.append(f"{self.add(json_rule({**rest, **definitions}))} {self.markup(tail)}")
        return self.add(" | ".join(choices))

    def arguments(self, name: str, schema: Schema, form: ToolFormat) -> str:
        tags, properties = form.arguments if isinstance(form.arguments, Tags) else None, schema.get("properties", {})
        whole, required = json_rule(schema), schema.get("required", [])  # the first refuses what no grammar can hold
        is_plain = isinstance(required, list) and properties.keys() >= set(required)
        is_plain &= _BEYOND_PROPERTIES.isdisjoint(schema) and not _OTHER_REFERENCE.search(whole)
        if tags and not is_plain:
            raise InvalidRequestError(
                f"In this model's format a call of {name!r} cannot be forced, since its parameters are more than a "
                "list of properties. Simplify them, or use tool_choice='auto'."
            )
        if not tags and not (form.quote and is_plain and all(re.fullmatch(r"[\w.-]+", key) for key in properties)):
            return self.add(whole)
        head, tail, comma = (tags.head, tags.tail, "") if tags else (f"{NAME}:", "", '","')
        first = later = ""  # the properties from one on, if none has been written yet and if one has
        for key in reversed(properties):
            written = f"{self.markup(head, key)} {self._value(properties[key], schema, form.quote, tail)} {later}"
            skips = [(" | " + (rest or '""')) * (key not in required) for rest in (first, later)]
            first, later = self.add(written + skips[0]), self.add(f"{comma} {written}{skips[1]}")
        return first if tags else f'"{{" {first} "}}"'


def whole_grammar(answer: str | None, answer_head: str, tools: Tools | None, special_id: SpecialId) -> str:
    """A reply is an answer, or calls, or with both given either."""
    if tools is None and not answer_head:
        return json.dumps({"grammars": [{"lark_grammar": answer}]})
    rules, choices = _Rules(special_id), []
    if tools is not None:
        form, calls = tools.format, []
        for name, schema in tools.parameters.items():
            if tools.chosen_name in (None, name):
                spelt = json.dumps(name, ensure_ascii=False)[1:-1] if form.arguments == "object" else name
                parts = rules.markup(form.head, spelt), rules.arguments(name, schema, form), rules.markup(form.tail)
                calls.append(" ".join(parts))
        call = rules.add(" | ".join(calls))
        if form.between is not None and not tools.chosen_name:
            call += f" ({rules.markup(form.between)} {call}){{0,{_MOST_CALLS - 1}}}"
        choices.append(f"{rules.markup(form.block[0])} {call} {rules.markup(form.block[1])}")
    if answer:
        choices.append(f"{rules.markup(answer_head)} @answer")
    main = "\n".join([f"start: {' | '.join(choices)}", *rules.lines])
    others = [{"name": "answer", "lark_grammar": answer}] if answer else []
    return json.dumps({"grammars": [{"lark_grammar": main}, *others]})
