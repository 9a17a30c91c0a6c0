"""What no grammar can hold is checked once a reply has ended."""

import asyncio
import json
import pickle
from typing import Annotated

import jsonschema
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sideloop
from sideloop_engine.structure import validation
from sideloop_engine.structure.validation import find_fault
from tiny_tools import calls_of, serve  # noqa: F401

EITHER = {
    "type": "object",
    "properties": {"a": {"const": 1}, "b": {"const": 2}},
    "additionalProperties": False,
    "oneOf": [{"required": ["a"]}, {"required": ["b"]}],
}
BOTH = '{"a": 1, "b": 2}'
SET = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}


def writing(handle, *texts):
    """Settings that have the model write these, one to a reply, as far as the constraint lets it."""
    scripts = [
        [*handle.tokenizer.encode(text, add_special_tokens=False), handle.tokenizer.eos_token_id] for text in texts
    ]
    started = []

    def steer(written, logits):
        if not written:
            started.append(scripts[len(started) % len(scripts)])
        logits[started[-1][len(written)]] += 1e4

    return {"logits_processors": [steer], "max_tokens": 200}


def formatted(name, valid, invalid):
    return pytest.param(
        {"type": "string", "format": name}, json.dumps(valid, ensure_ascii=False), json.dumps(invalid), name, id=name
    )


@pytest.mark.parametrize(
    ("schema", "valid", "invalid", "named"),
    [
        (EITHER, '{"a": 1}', BOTH, "oneOf"),
        (SET, "[1, 2]", "[1, 1]", "uniqueItems"),
        ({"type": "object"}, '{"a": {"b": 1}}', '{"a": {"b": 1, "b": 2}}', "'b' more than once"),
        ({"propertyNames": {"maxLength": 1}, "minProperties": 2}, '{"a": 1, "b": 1}', '{"a": 1, "a": 1}', "'a' more"),
        ({"propertyNames": {"format": "email"}}, '{"a@b.c": 1}', '{"a": 1}', "email"),
        ({"enum": [1, 2**53 + 1]}, "1", str(2**53), "enum"),  # the grammar rounds it to a float
        formatted("date", "2024-02-29", "2023-02-29"),
        formatted("date-time", "2024-02-29T01:02:03Z", "2023-02-29T01:02:03Z"),
        formatted("idn-email", "é@café.fr", "@"),
        formatted("idn-hostname", "café.fr", "a b"),
        formatted("iri", "http://café.fr/é", "cafe"),
        formatted("iri-reference", "/é", "a b"),
        formatted("json-pointer", "/a/~0", "a"),
        formatted("relative-json-pointer", "1/a", "/a"),
        formatted("regex", r"(?<a>\p{L}+)\k<a>", "(a"),
        formatted("uri-reference", "../a", "a b"),
        formatted("uri-template", "/a/{b}", "/a/{b"),
    ],
)
def test_a_reply_that_breaks_its_schema_cannot_be_parsed(schema, valid, invalid, named, tiny):
    good, bad = (tiny.generate("Hi", json_schema=schema, **writing(tiny, text)) for text in (valid, invalid))
    assert (good.parsed, good.outputs[0].schema_error) == (json.loads(valid), None)
    assert (bad.text, bad.finish_reason) == (invalid, "stop")
    with pytest.raises(sideloop.InvalidOutputError, match=named):
        _ = bad.parsed


def test_the_fault_is_named_and_survives_storage(tiny):
    schema = {"properties": {"ids": {"anyOf": [{"$ref": "#/$defs/ids"}, {"type": "null"}]}}, "$defs": {"ids": SET}}
    output = tiny.generate("Hi", json_schema=schema, **writing(tiny, '{"ids": [1, 1]}'))
    assert "does not fit" in output.summary()
    stored = sideloop.RequestOutput.from_dict(json.loads(json.dumps(output.to_dict())))
    for copy in (output, stored, pickle.loads(pickle.dumps(output))):
        with pytest.raises(ValueError, match=r"\$\.ids is \[1, 1\], which breaks uniqueItems") as raised:
            _ = copy.parsed
    assert repr(pickle.loads(pickle.dumps(raised.value))) == repr(raised.value)


def test_a_class_judges_its_own_sets_and_unions_and_the_schema_the_rest(tiny):
    number = Annotated[
        Annotated[int, pydantic.Tag("i")] | Annotated[float, pydantic.Tag("f")], pydantic.Discriminator(lambda _: "i")
    ]

    class Entry(pydantic.BaseModel):
        ids: set[int]
        size: number
        path: Annotated[str, pydantic.Field(json_schema_extra={"format": "json-pointer"})]

    text = '{"ids": [1, 1], "size": 2, "path": "/a"}'
    assert tiny.generate("Hi", json_schema=Entry, **writing(tiny, text)).parsed == Entry(ids={1}, size=2, path="/a")
    with pytest.raises(sideloop.InvalidOutputError, match="json-pointer"):
        _ = tiny.generate("Hi", json_schema=Entry, **writing(tiny, text.replace("/", ""))).parsed


def test_a_row_of_a_table_fails_alone_and_is_done_again(tiny, tmp_path):
    def run():
        fits, repeats = (
            {"type": "array", "items": {"const": 1}, "uniqueItems": True, "minItems": n, "maxItems": n} for n in (1, 2)
        )
        params = [sideloop.SamplingParams(json_schema=schema) for schema in (fits, repeats)]
        before = tiny.stats().generated_tokens
        batch = tiny.batch(
            [{"text": "Hi"}] * 2, params, template="{text}", checkpoint=tmp_path / "rows", progress=False
        )
        return [row["error"] for row in batch.to_frame()], tiny.stats().generated_tokens - before

    (errors, at_first), (errors_again, on_resume) = run(), run()
    assert errors == errors_again
    assert errors[0] is None and errors[1].startswith("InvalidOutputError")
    assert 0 < on_resume < at_first


def call(arguments, name="f"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def test_a_forced_call_that_breaks_its_schema_fails_the_request(serve):  # noqa: F811
    handle = serve("hermes")
    forced = {"tools": [{"name": "f", "parameters": EITHER}], "tool_choice": "f"}
    assert calls_of(handle.generate("Hi", **forced, **writing(handle, call('{"b": 2}')))) == [("f", {"b": 2})]
    chat, broken = handle.conversation(), forced | writing(handle, call(BOTH))
    for attempt in (
        lambda: chat.generate("Hi", **broken),
        lambda: list(handle.stream("Hi", **broken).events()),
        lambda: handle.submit("Hi", **broken).result(),
        lambda: asyncio.run(handle.agenerate("Hi", **broken)),
        lambda: handle.batch(["Hi"], progress=False, **broken).results(),
        lambda: handle.generate("Hi", **broken | {"tool_choice": "auto", "choices": ["no"]}),
    ):
        with pytest.raises(sideloop.InvalidOutputError, match=r"call of 'f'.*oneOf"):
            attempt()
    assert chat.messages == []
    open_tool = {"tools": [{"name": "f", "parameters": {"additionalProperties": True}}], "tool_choice": "required"}
    for arguments, message in [('{"a": 1, "a": 2}', "more than once"), ('{"a": 1e999}', "cannot be read")]:
        with pytest.raises(sideloop.InvalidOutputError, match=message):
            handle.generate("Hi", **open_tool, **writing(handle, call(arguments)))


def test_in_a_tool_loop_the_function_judges_its_arguments(serve):  # noqa: F811
    def f(ids: set[int]):
        return len(ids)

    handle = serve("hermes")
    chat = handle.conversation(tools=[f], tool_choice="required", **writing(handle, call('{"ids": [1, 1]}'), "One."))
    assert (chat.run("Hi").text, chat.messages[-2]["content"]) == ("One.", "1")


DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"multipleOf": 0.01}, "0.07", "0.071"),
        ({"multipleOf": 0.07}, "7000000000000000000.07", "7000000000000000001"),
        ({"pattern": r"^\W\d$"}, '"é1"', '"é\u0661"'),
        ({"pattern": r"^\p{L}$"}, '"é"', r'"é\n"'),
        ({"pattern": "^(a+)+$"}, f'"{"a" * 99}"', f'"{"a" * 99}b"'),
        ({"patternProperties": {r"^\p{Lu}": {"const": 1}}, "additionalProperties": False}, '{"É": 1}', '{"é": 1}'),
        ({"minimum": 1, "exclusiveMinimum": True, "maximum": 2, "exclusiveMaximum": False}, "2", "1"),
        ({"items": [{"const": 1}], "additionalItems": False}, "[1]", "[1, 1]"),
        (DRAFT_7 | {"items": {"$ref": "#"}, "multipleOf": 0.01}, "[[0.07]]", "[[0.071]]"),
        (DRAFT_7 | {"$ref": "#one", "definitions": {"a": {"$id": "#one", "const": 1}}}, "1", "2"),
        (
            {"uniqueItems": True},
            '[1, true, [1], [true], {"a": 0}, {"a": false}]',
            '[{"a": 1, "b": 2}, {"b": 2, "a": 1.0}]',
        ),
        ({"type": "string", "maxLength": None}, '"a"', "1"),
        ({"items": {"$ref": "#"}}, "[" * 50 + "]" * 50, "[" * 900 + "]" * 900),
    ],
    ids=lambda value: "" if isinstance(value, str) else "-".join(value),
)
def test_the_check_reads_a_schema_as_the_grammar_does(schema, valid, invalid):
    assert find_fault(schema, valid) is None
    assert find_fault(schema, invalid)


def test_the_formats_that_need_a_package_are_checked():
    for name in ("duration", "hostname", "time", "uri"):
        assert name in find_fault({"format": name}, '"a b"')


def test_a_recursive_union_is_checked_once_at_each_level(monkeypatch):
    matched, matches = [], validation._matches
    monkeypatch.setattr(validation, "_matches", lambda *arguments: matched.append(1) or matches(*arguments))
    branches = [{"properties": {"of": {"$ref": "#"}, "op": {"pattern": op}}, "required": ["op"]} for op in "abc"]
    assert find_fault({"oneOf": branches}, '{"op": "c", "of": ' * 8 + '{"op": "a"}' + "}" * 8) is None
    assert len(matched) <= 3 * 3 * 9


KEYS = st.sampled_from("ab")
VALUES = st.recursive(
    st.sampled_from([None, True, 0, 1, 1.0, 1.5, 2, "", "a", "ab", "/a"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner),
    max_leaves=5,
)
RULES = [
    *({"type": kind} for kind in ("string", "integer", "array", "object")),
    *({"pattern": "^a"}, {"pattern": "b"}, {"format": "json-pointer"}, {"multipleOf": 0.5}, {"multipleOf": 2}),
    *({"uniqueItems": True}, {"required": ["a"]}, {"minProperties": 2}, {"const": 1}, {"items": {"$ref": "#"}}),
]
SCHEMAS = st.recursive(
    st.sampled_from(RULES),
    lambda inner: (
        st.dictionaries(st.sampled_from(["oneOf", "anyOf", "allOf"]), st.lists(inner, min_size=2, max_size=3))
        | st.dictionaries(st.sampled_from(["items", "additionalProperties", "propertyNames"]), inner)
        | st.fixed_dictionaries(
            {"additionalProperties": inner | st.booleans()},
            optional={name: st.dictionaries(KEYS, inner) for name in ("properties", "patternProperties")},
        )
    ),
    max_leaves=5,
)


@settings(max_examples=100)
@given(SCHEMAS, st.lists(VALUES, min_size=5, max_size=5))
def test_the_check_agrees_with_plain_jsonschema(schema, values):
    plain = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER)
    for value in values:
        fault = find_fault(schema, json.dumps(value))
        assert (fault is None) == plain.is_valid(value)
        assert "checking it failed" not in str(fault)
