"""Rewriting a checked JSON schema in the keywords that llguidance enforces, and that Python's types accept.

Most rewrites allow fewer replies than the schema does. Some rules no grammar can express: that the branches of a
`oneOf` do not overlap, that items and keys are unique, and some formats. `validation.py` checks those afterwards.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

from ..protocol.schemas import drop_nulls, resolve, subschemas

Schema = dict[str, Any]

_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_IPV6 = "([0-9a-f]{1,4}(:[0-9a-f]{1,4}){7}|{0}?::{0}?)".replace("{0}", "([0-9a-f]{1,4}(:[0-9a-f]{1,4}){0,2})")
_IPV4_PREFIX, _IPV6_PREFIX = f"{_IPV4}/(3[0-2]|[12]?[0-9])", f"{_IPV6}/(12[0-8]|1[01][0-9]|[1-9]?[0-9])"
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_BASE64 = "^(%s{4})*(%s{2}==|%s{3}=)?$"
_NARROWER = {
    "time": "^[0-9]{2}:[0-9]{2}:[0-5]",  # no leap second
    "date-time": "^[0-9-]{10}T[0-9]{2}:[0-9]{2}:[0-5]",
    # The rest are Pydantic's own.
    **{f"uuid{version}": _UUID % version for version in range(1, 9)},
    **{f"ipv4{kind}": f"^{_IPV4_PREFIX}$" for kind in ("network", "interface")},
    **{f"ipv6{kind}": f"^{_IPV6_PREFIX}$" for kind in ("network", "interface")},
    **{f"ipvany{kind}": f"^({_IPV4_PREFIX}|{_IPV6_PREFIX})$" for kind in ("network", "interface")},
    "ipvanyaddress": f"^({_IPV4}|{_IPV6})$",
    "base64": _BASE64.replace("%s", "[A-Za-z0-9+/]"),
    "base64url": _BASE64.replace("%s", "[A-Za-z0-9_-]"),
    "fraction": "^-?[0-9]+(/[1-9][0-9]*)?$",
}
_KEY_FORMATS = {
    "uuid": _UUID % "[1-8]",
    "date": "^[1-9][0-9]{3}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])$",
    "ipv4": f"^{_IPV4}$",
    "ipv6": f"^{_IPV6}$",
}
_REMARKS = {"type", "title", "description", "default", "examples"}
_PYDANTICS_DECIMAL = "^(?!^[-+.]*$)[+-]?0*"
_MOST_DIGITS = 64


def enforceable(schema: Mapping[str, Any]) -> Schema:
    whole: Schema = json.loads(json.dumps(schema))
    drop_nulls(whole)
    for part in list(subschemas(whole)):
        if "oneOf" in part and "anyOf" not in part:
            _require_tags(whole, part)
            part["anyOf"] = part.pop("oneOf")
        if part.get("not") in ({}, True):
            del part["not"]
            part["enum"] = []
        if _is_set(part):
            del part["uniqueItems"]
        if "propertyNames" in part:
            _spell_out_keys(whole, part)
    for part in subschemas(whole):
        _narrow_string(part)
    return whole


def _is_set(part: Schema) -> bool:
    """Whether it is as Pydantic writes a set."""
    return "uniqueItems" in part and ("items" in part or not part["uniqueItems"])


def decimal_pattern(max_digits: int | None, places: int | None) -> str:
    """For the plain spellings of a number with at most so many digits, and so many of them after the point."""

    def spelling(before: int | None, after: int | None) -> str:
        whole = f"(0|[1-9][0-9]{{0,{_MOST_DIGITS if before is None else before - 1}}})"
        fraction = rf"\.[0-9]{{1,{_MOST_DIGITS if after is None else after}}}"
        if before == 0:  # Pydantic counts the digit of a bare zero
            return rf"0\.[0-9]{{0,{max(0, (after or 1) - 1)}}}[1-9]"
        return whole + ("" if after == 0 else f"({fraction})?")

    if max_digits is None:
        return f"^-?{spelling(None, places)}$"
    if places is not None:
        return f"^-?{spelling(max(0, max_digits - places), min(places, max_digits))}$"
    count = min(max_digits, _MOST_DIGITS)
    return f"^-?({'|'.join(spelling(before, count - before) for before in range(count + 1))})$"


def _narrow_string(part: Schema) -> None:
    if isinstance(kind := part.get("format"), str):
        if kind in _NARROWER:
            part.setdefault("pattern", _NARROWER[kind])
        if kind not in _FORMATS:
            del part["format"]
    # Pydantic 2.12 and 2.13 count a Decimal's digits by looking ahead, which llguidance cannot.
    if isinstance(pattern := part.get("pattern"), str) and pattern.startswith(_PYDANTICS_DECIMAL):
        digits, places = re.search(r"\[\\d\.\]\{1,(\d{1,9})\}", pattern), re.search(r"\\d\{0,(\d{1,9})\}0\*", pattern)
        part["pattern"] = decimal_pattern(int(digits[1]) - 1 if digits else None, int(places[1]) if places else None)


def _followed(whole: Schema, part: Any) -> Schema:
    """The schema that a `$ref` stands for."""
    if isinstance(part, dict) and isinstance(part.get("$ref"), str):
        part = resolve(whole, part["$ref"])
    return part if isinstance(part, dict) else {}


def _require_tags(whole: Schema, union: Schema) -> None:
    """A tag with a default is optional in its own class, but a union cannot tell its members apart without it."""
    discriminator = union.get("discriminator")
    named = discriminator.get("propertyName") if isinstance(discriminator, dict) else discriminator
    pending, seen = [union], {id(union)}
    while pending:
        member = pending.pop()
        for branches in (member.get("oneOf"), member.get("anyOf")):
            for branch in (_followed(whole, branch) for branch in branches) if isinstance(branches, list) else ():
                if id(branch) not in seen and branch:
                    seen.add(id(branch))
                    pending.append(branch)
        properties, required = member.get("properties"), member.get("required", [])
        if isinstance(properties, dict) and isinstance(required, list):
            may_guess = not named and member is not union  # what all the branches share cannot tell them apart
            tags = [
                n for n, tag in properties.items() if n == named or (may_guess and "const" in _followed(whole, tag))
            ]
            member["required"] = [*required, *(tag for tag in tags if tag not in required)]


def _spell_out_keys(whole: Schema, part: Schema) -> None:
    """Turn `propertyNames` into the properties that it allows. What cannot be is left, and so refused by name."""
    rule = _followed(whole, part["propertyNames"])
    rule = {keyword: value for keyword, value in rule.items() if keyword not in _REMARKS}
    if "properties" in part or part["propertyNames"] is False:
        return
    values = part.get("additionalProperties", True)
    if not rule:
        del part["propertyNames"]
        return
    if "patternProperties" in part:  # one pattern cannot be laid over another
        return
    if rule.keys() <= {"enum", "const"} and isinstance(keys := rule.get("enum", [rule.get("const")]), list):
        part["properties"] = {key if isinstance(key, str) else json.dumps(key): values for key in keys}
    elif pattern := _key_pattern(rule):
        part["patternProperties"] = {pattern: values}
    else:
        return
    part["additionalProperties"] = False
    del part["propertyNames"]


def _key_pattern(rule: Schema) -> str | None:
    if rule.keys() <= {"minLength", "maxLength"}:
        return rf"^[^\x00-\x1f]{{{rule.get('minLength', 0)},{rule.get('maxLength', '')}}}$"
    if rule.keys() == {"pattern"}:
        return str(rule["pattern"])
    if rule.keys() == {"format"}:
        return (_NARROWER | _KEY_FORMATS).get(str(rule["format"]), "^.*$")
    return None
