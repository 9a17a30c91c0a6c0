"""Constrained replies."""

import datetime
import enum
import json
import pathlib
import pickle
import re
import socket
from typing import Annotated

import jsonschema
import pydantic
import pytest
import torch

import sideloop
from sideloop_engine.runners.eager.sampling import sample_on_device
from support import ENDLESS, Gate, runner_of
from tiny import EOS, TEMPLATE, make_tokenizer, save_model
from tiny_lora import adapt
from tiny_tools import Pet


class Mood(str, enum.Enum):
    GLAD = "glad"
    SAD = "très triste"


class Person(pydantic.BaseModel):
    name: Annotated[str, pydantic.Field(max_length=12)]
    mood: Mood
    pet: Pet | None


def short(length=8, **others):
    return {"type": "string", "maxLength": length, **others}


SCHEMAS = [
    Person.model_json_schema(),
    {"type": "boolean"},
    {"type": "number", "minimum": -2.5, "exclusiveMaximum": 7, "multipleOf": 0.5},
    {"enum": [None, 3, 'a "quoted" \\ word', [1, 2], {"k": "日本"}]},
    {"type": "array", "items": short(5, minLength=2), "minItems": 1, "maxItems": 3},
    {
        "type": "array",
        "prefixItems": [{"const": "x"}, {"type": "integer", "minimum": 1, "maximum": 99}],
        "items": False,
    },
    {"type": "string", "pattern": r"^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "format": "date"},
    {"anyOf": [short(), {"type": "null"}], "x-guidance": {"whitespace_flexible": True, "whitespace_pattern": " +"}},
    {
        "type": "object",
        "properties": {"a": short(), "b": {"type": "boolean"}},
        "required": ["b"],
        "additionalProperties": False,
    },
]


@pytest.mark.slow
def test_200_sampled_replies_from_smollm_are_valid(smol):
    settings = {"n": 20, "temperature": 1.2, "max_tokens": 150}
    futures = [
        smol.submit("Make up some JSON.", json_schema=s, seed=i, **settings)
        for i, s in enumerate([Person, *SCHEMAS[1:]])
    ]
    replies = [
        (schema, reply) for schema, future in zip(SCHEMAS, futures, strict=True) for reply in future.result().outputs
    ]
    for schema, reply in replies:
        assert reply.finish_reason == "stop"
        jsonschema.validate(json.loads(reply.text), schema)
    assert len(replies) == 200
    assert len({reply.text for _, reply in replies}) > 100
    assert all(isinstance(reply.parsed, Person) for _, reply in replies[:20])


@pytest.mark.parametrize("style", ["byte_level", "sentencepiece"])
@pytest.mark.parametrize("runner_name", ["fused", "paged", "native", "device sampler"])
def test_each_kind_of_constraint_in_a_mixed_batch(tmp_path, load, runner_name, style):
    folder = save_model(tmp_path, tokenizer=make_tokenizer(style))
    handle = load(folder, runner=runner_name.replace("device sampler", "paged"))
    if runner_name == "device sampler":
        runner_of(handle)._sample = sample_on_device
    choices = [" the", " the dog", 'a|b."\\', "日本語 🙂", "</s>", "line\nbreak"]
    cases = [
        ({"regex": r" [0-9]{2}/(a|é)+!?"}, r" [0-9]{2}/(a|é)+!?"),
        ({"regex": re.compile(r"x{3}")}, "xxx"),
        ({"choices": choices}, "|".join(map(re.escape, choices))),
        ({"grammar": 'start: "(" start ")" | "o"'}, r"\(*o\)*"),
        ({"grammar": 'root ::= ("yes" | "no") [.!]'}, "(yes|no)[.!]"),
        ({"json_schema": Pet}, r'\{"kind": "(cat|dog)", "age": \d+\}'),
        ({"json_schema": '{"const": [1]}'}, r"\[1\]"),
    ]
    settings = {"n": 4, "seed": 0, "temperature": 9, "max_tokens": 200}
    with Gate(handle):
        free = handle.submit("Hi", max_tokens=9)
        futures = [handle.submit("Hi", **constraint, **settings) for constraint, _ in cases]
    for future, (_, pattern) in zip(futures, cases, strict=True):
        assert all(c.finish_reason == "stop" and re.fullmatch(pattern, c.text) for c in future.result().outputs)
    assert free.result().text == handle.generate("Hi", max_tokens=9).text


def test_whitespace_cannot_run_away(tiny):
    spaces = dict.fromkeys(tiny.tokenizer.encode(" \n\t\r", add_special_tokens=False), 100)
    assert tiny.generate("Hi", json_schema=Pet, logit_bias=spaces).text.count(" ") == 3


def test_long_chains_within_the_limits_and_costly_patterns_work(tiny, smol):
    assert tiny.generate("Hi", json_schema=chain(390), max_tokens=3).text.startswith("[")
    rules = "start: r0\n" + "".join(f'r{i}: "a" r{i + 1}\n' for i in range(1500)) + 'r1500: "b"'
    assert set(tiny.generate("Hi", grammar=rules, max_tokens=3).text) == {"a"}
    assert smol.generate("Hi", regex=r"(\w{1,20} ?){1,50}\.", max_tokens=12).finish_reason


def test_pydantics_own_formats_and_a_visible_end_token(tiny):
    class Entry(pydantic.BaseModel):
        at: datetime.time
        id: pydantic.UUID4
        path: Annotated[pathlib.Path, pydantic.Field(json_schema_extra={"maxLength": 3})]

    settings = {"n": 12, "seed": 0, "temperature": 9, "skip_special_tokens": False}
    assert all(reply.parsed.id.version == 4 for reply in tiny.generate("Hi", json_schema=Entry, **settings).outputs)
    assert all(c.text.isdigit() for c in tiny.generate("Hi", regex="[0-9]+", logit_bias={EOS: 99}, **settings).outputs)


def test_parsed(tiny):
    class Local(pydantic.BaseModel):
        done: bool

    output = tiny.generate("Hi", json_schema=Pet)
    assert pickle.loads(pickle.dumps(output)).parsed == output.parsed == Pet.model_validate_json(output.text)
    assert sideloop.RequestOutput.from_dict(json.loads(json.dumps(output.to_dict()))).parsed == json.loads(output.text)
    assert list(pickle.loads(pickle.dumps(tiny.generate("Hi", json_schema=Local))).parsed) == ["done"]
    assert tiny.generate("Hi", max_tokens=1).parsed is None
    assert tiny.generate("Hi", json_schema=Pet, max_tokens=len(output.token_ids)).parsed == output.parsed
    with pytest.raises(sideloop.IncompleteOutputError, match="max_tokens"):
        _ = tiny.generate("Hi", json_schema={"type": "integer", "minimum": 100}, max_tokens=1).parsed


@pytest.mark.parametrize("runner_name", ["fused", "paged"])
def test_through_every_call_and_with_every_other_feature(tiny_folder, load, tmp_path, runner_name):
    handle = load(tiny_folder, runner=runner_name)
    handle.load_lora("a", adapt(tiny_folder))
    settings = {"json_schema": Pet, "lora": "a", "seed": 3, "prompt_logprobs": 1, "repetition_penalty": 1.2}
    expected = handle.generate("Hi", **settings)
    assert "".join(handle.stream("Hi", logits_processors=[lambda ids, logits: logits], **settings)) == expected.text
    assert handle.conversation(**settings).generate("Hi").parsed == expected.parsed
    for _ in ("run", "resumed"):
        before = handle.stats().generated_tokens
        lengths = [sideloop.SamplingParams(), sideloop.SamplingParams(max_tokens=2)]
        table = handle.batch(["Hi"] * 2, lengths, checkpoint=tmp_path / "rows", progress=False, **settings).to_pandas()
        assert list(table.parsed) == [expected.parsed, None]
        assert "max_tokens" in table.error[1]
    assert handle.stats().generated_tokens == before


@pytest.mark.parametrize("markers", ["special", "added", "spelt out"])
@pytest.mark.parametrize("start", ["chooses to think", "told to think", "does not think"])
def test_the_constraint_starts_after_the_thinking_block(tmp_path, load, markers, start):
    tokenizer = make_tokenizer(template=TEMPLATE + "{# </think> #}")
    if markers != "spelt out":
        tokenizer.add_tokens(["<think>", "</think>"], special_tokens=markers == "special")
    handle = load(save_model(tmp_path, tokenizer=tokenizer))
    thought = {"chooses to think": "<think>the dog</think>\n", "told to think": "the dog</think>\n"}.get(start, "")
    script = tokenizer.encode(thought, add_special_tokens=False)

    def steer(ids, logits):
        wanted = script[len(ids)] if len(ids) < len(script) else EOS
        return logits + 100 * (torch.arange(len(logits)) == wanted) - 100 * (torch.arange(len(logits)) == opener)

    opener = -1 if thought else tokenizer.encode("<think>", add_special_tokens=False)[0]
    blank = dict.fromkeys(tokenizer.encode("\n", add_special_tokens=False), -50)
    opening = {"opener": "<think>\n"} if start == "told to think" else {}
    output = handle.generate("Hi", json_schema=Pet, logits_processors=[steer], chat_template_kwargs=opening)
    assert (output.reasoning, type(output.parsed)) == ("the dog" if thought else "", Pet)
    spaced = handle.generate(
        "Hi", regex=r"[ \n]x", logits_processors=[steer], chat_template_kwargs=opening, logit_bias=blank
    )
    assert spaced.text == " x"


def nested(depth):
    schema = {}
    for _ in range(depth):
        schema = {"type": "array", "items": schema}
    return schema


def chain(length):
    definitions = {f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{length}": {}}}


LOOP = {}
LOOP["items"] = LOOP


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"json_schema": 5}, "dict, or a Pydantic class"),
        ({"json_schema": "{"}, "not JSON"),
        ({"json_schema": {"const": object()}}, "not JSON"),
        ({"json_schema": {"type": "strnig"}}, "strnig"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"json_schema": {"type": "integer", "minimum": 5, "maximum": 1}}, "(?i)unsatisfiable"),
        ({"json_schema": {"$ref": "#/$defs/missing"}}, "missing"),
        ({"json_schema": {"$ref": "#"}}, "cannot be enforced"),
        ({"json_schema": nested(10_000)}, "nested"),
        ({"json_schema": LOOP}, "nested"),
        ({"json_schema": chain(3000)}, "definitions"),
        ({"json_schema": {"enum": list(range(10**6))}}, "too large"),
        ({"regex": "(a"}, "regex"),
        ({"regex": "\ud800"}, "surrogate"),
        ({"json_schema": {"const": "\ud800"}}, "surrogate"),
        ({"regex": "a?" * 60_000}, "limit"),
        ({"json_schema": {"pattern": "a?" * 60_000}}, "pattern"),
        ({"grammar": "".join(f"r{i}: r{i + 1}\n" for i in range(2400))}, "too many rules"),
        ({"regex": "(?=a)b"}, "look"),
        ({"regex": "(" * 50_000 + ")" * 50_000}, "nested"),
        ({"grammar": "start: nowhere"}, "nowhere"),
        ({"choices": []}, "choices"),
        ({"choices": "ab"}, "choices"),
        ({"choices": ["a"], "regex": "a"}, "only one"),
        ({"choices": ["a"], "stop": "."}, "Drop stop"),
        ({"choices": ["a"], **ENDLESS}, "ignore_eos"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_constraint_is_refused_in_the_caller(tiny, settings, message):
    with pytest.raises(sideloop.InvalidRequestError, match=message):
        tiny.stream("Hi", **settings)


def test_a_schema_fetches_nothing(tiny):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        url = f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"
        with pytest.raises(sideloop.InvalidRequestError, match="nothing is fetched"):
            tiny.stream("Hi", json_schema={"properties": {"a": {"$ref": url}}})
        with pytest.raises(sideloop.InvalidRequestError):
            tiny.stream("Hi", grammar=f"start: %json {json.dumps({'$ref': url})}")
        assert tiny.generate("Hi", json_schema={"$schema": url, "$id": url, "type": "null"}).text == "null"
        with pytest.raises(BlockingIOError):
            server.accept()
