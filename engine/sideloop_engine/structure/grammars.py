"""Each kind of constraint, written in llguidance's dialect of Lark."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Mapping
from typing import Any

import llguidance
import llguidance.gbnf_to_lark

from ..errors import InvalidRequestError
from ..protocol import limits
from ..protocol.schemas import BYTE_ORDER_MARK, check_repeats
from .narrowing import enforceable

# Fixed separators, since any pattern of whitespace can repeat for ever. These replace the schema's own options.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# The work allowed for one token. The defaults stop ordinary constraints, such as "up to 200 words", in mid-reply.
PARSER_LIMITS = llguidance.LLParserLimits(
    step_lexer_fuel=10_000_000, max_items_in_row=10_000, step_max_items=500_000, verbose_errors=False
)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def json_rule(schema: Mapping[str, Any]) -> str:
    return "%json " + json.dumps({**enforceable(schema), "x-guidance": _JSON_OPTIONS}, ensure_ascii=False)


def answer_grammar(kind: str, value: Any) -> str:
    """A `json_schema` must have been through `read_schema`."""
    if kind == "json_schema":
        return f"start: {json_rule(value)}"
    if kind == "choices":
        return "start: CHOICE\nCHOICE: " + " | ".join(map(literal, value))
    value = value.removeprefix(BYTE_ORDER_MARK)
    _check_nesting(kind, value)
    check_repeats(kind, value)
    if kind == "regex":
        return f"start: /{llguidance.regex_to_lark(value, '')}/"
    try:
        return str(llguidance.gbnf_to_lark.any_to_lark(value))
    except Exception as error:
        raise InvalidRequestError(f"grammar is neither Lark nor GBNF: {error}") from None


def _check_nesting(name: str, text: str) -> None:
    """The compilers recurse. Brackets within literals are counted too, which a real grammar has room for."""
    depths = itertools.accumulate(((c in "([{") - (c in ")]}") for c in text), lambda depth, step: max(0, depth + step))
    deepest = max(depths, default=0)
    if deepest > limits.MAX_GRAMMAR_DEPTH:
        raise InvalidRequestError(f"{name} is nested more than {limits.MAX_GRAMMAR_DEPTH} deep. Flatten it.")
    if len(text) > (limit := limits.MAX_REGEX_CHARACTERS if name == "regex" else limits.MAX_LARK_CHARACTERS):
        raise InvalidRequestError(f"{name} has {len(text):,} characters, and the limit is {limit:,}.")
    rules = len(re.findall(r"^\s*[?!]?[\w.-]+(\[.*\])?\s*:", text, re.MULTILINE)) + text.count("$ref")
    if rules * max(1, deepest) > 2 * limits.MAX_CHAINED_DEPTH:
        raise InvalidRequestError(
            f"{name} has too many rules for how deeply they are nested: {rules:,}, {deepest} deep."
        )
