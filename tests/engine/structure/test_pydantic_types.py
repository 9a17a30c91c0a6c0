"""Whatever Pydantic writes for ordinary field types, and the schemas that cost most."""

import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import ipaddress
import json
import pathlib
import uuid
from typing import Annotated, Any, Literal, NamedTuple

import jsonschema
import pydantic
import pytest
from typing_extensions import TypedDict

import sideloop
from sideloop_engine.protocol import limits


class Colour(enum.Enum):
    RED, BLUE = "red", "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(pydantic.BaseModel):
    kind: Literal["dog", "puppy"] = "dog"
    good: bool = True


class Tree(pydantic.BaseModel):
    left: "Tree | None" = None


class Point(NamedTuple):
    x: bool
    y: bool = True


class Row(TypedDict):
    done: bool


@dataclasses.dataclass
class Box:
    full: bool


Tag, Field = pydantic.Tag, pydantic.Field
Pet = Annotated[Cat | Dog, Field(discriminator="kind")]
BY_FUNCTION = Annotated[
    Annotated[Cat, Tag("cat")] | Annotated[bool, Tag("flag")],
    pydantic.Discriminator(lambda value: value["kind"] if isinstance(value, dict) else "flag"),
]
# Every reply to these is one that the class takes.
EXACT = [
    *(bool, int, float, str, bytes, complex, None, Any, pathlib.Path, Colour, Literal[1, "a", None], int | str | None),
    *(decimal.Decimal, pydantic.condecimal(max_digits=3), pydantic.condecimal(decimal_places=1)),
    *(pydantic.condecimal(max_digits=5, decimal_places=2), pydantic.condecimal(max_digits=2, decimal_places=2)),
    *(pydantic.condecimal(gt=0, le=5, decimal_places=2), pydantic.condecimal(ge=0, max_digits=4, decimal_places=1)),
    *(fractions.Fraction, datetime.time, uuid.UUID, pydantic.UUID1, pydantic.UUID4, pydantic.UUID5),
    *(ipaddress.IPv4Address, ipaddress.IPv6Address, ipaddress.IPv4Interface, ipaddress.IPv6Interface),
    *(pydantic.IPvAnyAddress, pydantic.SecretStr, pydantic.Base64Bytes, pydantic.PositiveInt, pydantic.JsonValue),
    *(pydantic.conint(multiple_of=3), pydantic.confloat(ge=0, lt=1), pydantic.constr(pattern=r"^[a-c]{2}\d$")),
    *(list[bool], set[Colour], frozenset[int], tuple[()], tuple[bool, Colour], tuple[bool, ...], Point, Row, Box),
    *(collections.deque[bool], dict[str, bool], dict[int, bool], dict[Colour, bool], dict[Literal["a", "b"], bool]),
    *(dict[uuid.UUID, bool], dict[pydantic.constr(max_length=2), bool], dict[pydantic.constr(pattern="^a$"), bool]),
    *(pydantic.condecimal(ge=0, max_digits=30, decimal_places=2), pydantic.FiniteFloat),
    *(Pet, list[Pet], Pet | None, BY_FUNCTION, Tree),
]
# The class knows more than a grammar can, such as leap years.
LOOSE = [
    *(datetime.date, datetime.datetime, pydantic.NaiveDatetime, datetime.timedelta, dict[datetime.date, bool]),
    *(pydantic.HttpUrl, pydantic.AnyUrl, ipaddress.IPv4Network, pydantic.ByteSize, pydantic.Json[list[int]]),
]


def replies(handle, schema, **settings):
    """A random model, nudged to end its strings, numbers and lists."""
    tokens = handle.tokenizer.convert_tokens_to_ids(['"', "}", "]", ","])
    settings |= {"n": 6, "seed": 0, "temperature": 2, "max_tokens": 200, "logit_bias": dict.fromkeys(tokens, 9)}
    ended = [c for c in handle.generate("Hi", json_schema=schema, **settings).outputs if c.finish_reason == "stop"]
    assert ended
    return ended


def repeats_a_key(reply):
    repeats = []
    json.loads(reply.text, object_pairs_hook=lambda pairs: repeats.append(len(dict(pairs)) < len(pairs)))
    return any(repeats)


@pytest.mark.parametrize("kind", EXACT + LOOSE, ids=lambda kind: str(kind)[-40:].partition(" at 0x")[0])
def test_a_field_of_each_type_as_a_class_and_as_a_dict(tiny, kind):
    model = pydantic.create_model("Holder", value=(kind, ...))
    schema = model.model_json_schema()
    as_class, as_dict = replies(tiny, model), replies(tiny, schema)
    if kind in EXACT:
        for reply in as_class:
            assert "more than once" in reply.schema_error if repeats_a_key(reply) else isinstance(reply.parsed, model)
    schema["properties"]["value"].pop("uniqueItems", None)
    for reply in as_class + as_dict:
        jsonschema.validate(json.loads(reply.text), schema)


def test_a_default_of_infinity(tiny):
    assert all(reply.parsed for reply in replies(tiny, pydantic.create_model("Limit", most=(float, float("inf")))))


def test_a_union_as_a_dict_writes_its_tag_too(tiny):
    adapter = pydantic.TypeAdapter(Pet)
    assert {type(adapter.validate_json(reply.text)) for reply in replies(tiny, adapter.json_schema())} == {Cat, Dog}


@pytest.mark.parametrize(
    ("rest", "limits"),
    [
        (r"\d*\.?\d*$", {}),
        (r"\d*\.?\d{0,2}0*$", {"decimal_places": 2}),
        (r"(?:\d{0,3}|(?=[\d.]{1,4}0*$)\d*\.\d*0*$)", {"max_digits": 3}),
        (r"(?:\d{0,1}|(?=[\d.]{1,4}0*$)\d{0,1}\.\d{0,2}0*$)", {"max_digits": 3, "decimal_places": 2}),
    ],
)
def test_the_decimal_patterns_of_pydantic_2_13(tiny, rest, limits):
    schema = {"type": "string", "pattern": "^(?!^[-+.]*$)[+-]?0*" + rest}
    for reply in replies(tiny, schema):
        jsonschema.validate(reply.parsed, schema)
        pydantic.TypeAdapter(pydantic.condecimal(**limits)).validate_json(reply.text)


def test_a_branch_or_a_property_that_nothing_fits(tiny):
    optional = {"anyOf": [{"not": {}}, {"const": 1}]}
    schema = {"type": "object", "properties": {"no": {"not": {}}, "a": optional}, "required": ["a"]}
    assert {reply.text for reply in replies(tiny, schema | {"additionalProperties": False})} == {'{"a": 1}'}


@pytest.mark.parametrize(
    "constraint",
    [{"json_schema": '{"const": 1}'}, {"grammar": 'start: "1"'}, {"grammar": 'root ::= "1"'}, {"regex": "1"}],
)
def test_a_constraint_from_a_file_with_a_byte_order_mark(tiny, constraint):
    assert tiny.generate("Hi", **{kind: f"\ufeff{text}" for kind, text in constraint.items()}).text == "1"


def optional(count):
    return {"type": "object", "properties": {f"p{i}": {"type": "null"} for i in range(count)}}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"json_schema": '{\n"a" 1}'}, "line 2 column 5"),
        ({"json_schema": optional(4000)}, "4,000 optional properties"),
        ({"regex": "((a{1000}){1000}){1000}"}, "repeats"),
        ({"regex": "(x|y)(a{1000,}){1000}"}, "repeats"),
        ({"json_schema": {"pattern": "(a{1000}){1000}"}}, "repeats"),
        ({"grammar": 'start: (("a"){1000} "b") {1000}'}, "repeats"),
        ({"grammar": 'start: b{1000}\nb: c{1000}\nc: "a"{1000}'}, "cannot be enforced"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_take_seconds_and_then_fail_is_refused(tiny, settings, message):
    with pytest.raises(sideloop.InvalidRequestError, match=message):
        tiny.stream("Hi", **settings)


def test_what_is_just_within_the_limits_works(tiny):
    assert tiny.generate("Hi", regex=r"(a{10}){10}b{1000}\x{1000}{1000}", max_tokens=3).text.startswith("aaa")
    schema = optional(limits.MAX_OPTIONAL_PROPERTIES)
    assert tiny.generate("Hi", json_schema=schema, max_tokens=20).text.startswith("{")
