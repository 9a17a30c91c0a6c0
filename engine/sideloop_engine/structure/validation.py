"""Checking a finished reply against its JSON schema, for the rules that no grammar can hold.

jsonschema does the checking. A few of its keywords are replaced, where its own would refuse a reply that is valid, or
would take time out of all proportion to the reply. Importing it is slow.
"""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import referencing
from jsonschema import Draft202012Validator, FormatChecker, ValidationError, validators
from llguidance import LLMatcher, LLTokenizer

from ..protocol.checks import brief
from ..protocol.schemas import drop_nulls, subschemas
from .grammars import PARSER_LIMITS, json_rule, literal
from .narrowing import Schema
from .pydantic_schemas import CLASS_CHOOSES

Errors = Iterator[ValidationError]


class _RepeatedKeyError(ValueError):
    pass


@dataclass
class _Memo:
    """What one check has worked out so far."""

    matchers: dict[str, LLMatcher] = field(default_factory=dict)  # by pattern
    references: dict[tuple[int, int], ValidationError | None] = field(default_factory=dict)  # by ids: schema, value


_memo: ContextVar[_Memo] = ContextVar("memo")  # since jsonschema passes nothing of ours to a keyword's function
_BYTES = LLTokenizer("byte")


def find_fault(schema: Mapping[str, Any], text: str) -> str | None:
    """How the JSON in `text` breaks the schema, or None if it is valid. Any thread may call this."""
    token = _memo.set(_Memo())
    try:
        value = json.loads(text, object_pairs_hook=_without_repeats, strict=False)
        # Unlike the default registry, an empty one fetches nothing.
        validator = _Validator(_modernized(schema), registry=referencing.Registry(), format_checker=_formats)
        error = _first(validator.iter_errors(value))
    except _RepeatedKeyError as repeat:
        return f"an object has the key {brief(repeat.args[0])} more than once"
    except Exception as failure:  # such as nesting that is too deep. A reply that cannot be checked does not pass
        return f"checking it failed with {type(failure).__name__}: {str(failure)[:200]}"
    finally:
        _memo.reset(token)
    if error is None:
        return None
    rule = f"breaks {error.validator}={brief(error.validator_value)}" if error.validator else "is not allowed there"
    fault = f"{error.json_path} is {brief(error.instance)}, which {rule}"
    return fault.encode(errors="backslashreplace").decode()  # a key may be half of an emoji


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        raise _RepeatedKeyError(Counter(key for key, _ in pairs).most_common(1)[0][0])
    return members


def _first(errors: Errors) -> ValidationError | None:
    """The first error, followed into a union if only one of its branches takes a value of that type."""
    error = next(errors, None)
    while error is not None and error.context:
        others = {fault.schema_path[0] for fault in error.context if fault.validator == "type" and not fault.path}
        closer = [fault for fault in error.context if fault.schema_path and fault.schema_path[0] not in others]
        if len({fault.schema_path[0] for fault in closer}) != 1:
            break
        error = closer[0]
    return error


def _modernized(schema: Mapping[str, Any]) -> Schema:
    """A copy in the words of draft 2020-12. The grammar takes those of older drafts too, whichever is declared."""
    whole: Schema = json.loads(json.dumps(schema))
    drop_nulls(whole)
    for part in list(subschemas(whole)):
        part.pop("$schema", None)  # or jsonschema would go back to its own keywords there
        for name in ("id", "$id"):
            if str(part.get(name)).startswith("#"):
                part["$anchor"] = part.pop(name).removeprefix("#")
        if isinstance(part.get("items"), list):
            part["prefixItems"] = part["items"]
            part["items"] = part.pop("additionalItems", True)
        for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
            if isinstance(part.get(exclusive), bool) and part.pop(exclusive) and bound in part:
                part[exclusive] = part.pop(bound)
        if part.get(CLASS_CHOOSES) and "oneOf" in part:
            part["anyOf"] = part.pop("oneOf")
    return whole


def _matches(pattern: str, text: str) -> bool:
    """By the grammar's own engine. Python's differs on what `\\d`, `\\w` and `$` mean, and can backtrack for ever."""
    matchers = _memo.get().matchers
    if pattern not in matchers:
        grammar = f"start: {json_rule({'type': 'string', 'pattern': pattern})}"
        matchers[pattern] = LLMatcher(_BYTES, grammar, log_level=0, limits=PARSER_LIMITS)
    if matchers[pattern].is_error():
        raise ValueError(f"the pattern {brief(pattern)} cannot be compiled")
    matcher = matchers[pattern].deep_copy()
    return matcher.consume_tokens(list(literal(text).encode(errors="replace"))) and matcher.is_accepting()


def _pattern(validator: Any, pattern: str, value: Any, schema: Schema) -> Errors:
    if isinstance(value, str) and not _matches(pattern, value):
        yield ValidationError("no match")


def _pattern_properties(validator: Any, patterns: Schema, value: Any, schema: Schema) -> Errors:
    for key in value if isinstance(value, dict) else ():
        for pattern, rule in patterns.items():
            if _matches(pattern, key):
                yield from validator.descend(value[key], rule, path=key)


def _additional_properties(validator: Any, rule: Any, value: Any, schema: Schema) -> Errors:
    listed, patterns = schema.get("properties", {}), schema.get("patternProperties", {})
    for key in value if isinstance(value, dict) else ():
        if key not in listed and not any(_matches(pattern, key) for pattern in patterns):
            yield from validator.descend(value[key], rule, path=key)


def _multiple_of(validator: Any, step: float, value: Any, schema: Schema) -> Errors:
    """As the numbers were written: 0.07 is a multiple of 0.01, though its float is not."""
    if validator.is_type(value, "number"):
        exact_step = Fraction(repr(step))
        remainder = Fraction(value) % exact_step
        rounding = math.ulp(value) if isinstance(value, float) else 0
        if min(remainder, exact_step - remainder) > rounding:
            yield ValidationError("no multiple")


def _hashable(value: Any) -> Hashable:
    """Equal for values that are equal in JSON, where 1 is 1.0 and is not true."""
    if isinstance(value, dict):
        return frozenset((key, _hashable(member)) for key, member in value.items())
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    return (bool, value) if isinstance(value, bool) else value


def _unique_items(validator: Any, is_wanted: bool, value: Any, schema: Schema) -> Errors:
    """jsonschema's own compares every pair of objects."""
    if is_wanted and isinstance(value, list) and len(set(map(_hashable, value))) < len(value):
        yield ValidationError("a repeat")


def _reference(validator: Any, reference: str, value: Any, schema: Schema) -> Errors:
    """Once for each value. In a recursive union every branch checks the children, which multiplies with each level."""
    known, key = _memo.get().references, (id(schema), id(value))
    if key not in known:
        known[key] = _first(iter(Draft202012Validator.VALIDATORS["$ref"](validator, reference, value, schema)))
    if error := known[key]:  # a new one, since each caller adds to its path
        yield ValidationError(
            error.message,
            validator=error.validator,
            validator_value=error.validator_value,
            instance=error.instance,
            path=error.absolute_path,
        )


def _skipped(validator: Any, rule: Any, value: Any, schema: Schema) -> Errors:
    """For keywords that the grammar refuses, unless the schema's draft is older than they are."""
    return iter(())


_Validator = validators.extend(  # type: ignore[no-untyped-call]
    Draft202012Validator,
    {
        "$ref": _reference,
        "additionalProperties": _additional_properties,
        "multipleOf": _multiple_of,
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "unevaluatedItems": _skipped,
        "unevaluatedProperties": _skipped,
        "uniqueItems": _unique_items,
    },
)

_formats = FormatChecker(())
_formats.checkers.update(Draft202012Validator.FORMAT_CHECKER.checkers)


def _as_uri(iri: str) -> str:
    """An IRI is a URI that may have characters beyond ASCII wherever it may have escapes."""
    return re.sub("[\xa0-\ud7ff\ue000-\ufdcf\ufdf0-\uffef\U00010000-\U0010fffd]", "%20", iri)


@_formats.checks("iri")
def _is_iri(value: object) -> bool:
    return not isinstance(value, str) or _formats.conforms(_as_uri(value), "uri")


@_formats.checks("iri-reference")
def _is_iri_reference(value: object) -> bool:
    return not isinstance(value, str) or _formats.conforms(_as_uri(value), "uri-reference")


@_formats.checks("idn-email")
def _is_idn_email(value: object) -> bool:
    """jsonschema's own only looks for an @."""
    if not isinstance(value, str):
        return True
    mailbox, _, host = value.rpartition("@")
    is_mailbox = re.fullmatch(r'[^\0- "(),.:;<>@\[\\\]]+(\.[^\0- "(),.:;<>@\[\\\]]+)*|"[^\0-\x1f]*"', mailbox)
    return bool(is_mailbox) and (_formats.conforms(host, "idn-hostname") or bool(re.fullmatch(r"\[[!-Z^-~]+\]", host)))


_PYTHONS_SPELLINGS = {r"\(\?<(?=\w)": "(?P<", r"\\k<(\w+)>": r"(?P=\1)", r"\\[pP]\{[\w=]+\}": r"\\w"}


@_formats.checks("regex", raises=(re.error, OverflowError))
def _is_regex(value: object) -> bool:
    """JSON Schema's dialect is JavaScript's, which spells named groups in another way, and has Unicode classes."""
    if isinstance(value, str):
        for theirs, pythons in _PYTHONS_SPELLINGS.items():
            value = re.sub(theirs, pythons, value)
        re.compile(value)
    return True
