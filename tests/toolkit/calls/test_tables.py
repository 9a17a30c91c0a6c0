"""A template over a table, and the columns that come back."""

import datetime
import enum
import json
from typing import Annotated, Literal

import datasets
import narwhals as nw
import numpy as np
import pandas
import polars
import pyarrow
import pydantic
import pytest
import tokenizers

import sideloop
from sideloop._tables.job import TableJob
from support import Gate, eventually, force
from tiny import make_tokenizer, save_model
from tiny_vision import TinyVision, disc, saved

ROWS = {"the title": ["One", "{b.ody} </s>", None, "Four"], "b.ody": ["a", "b", "c", "d"], "text": [1, 2, 3, 4]}
TEMPLATE = "{the title}: {b.ody} {{{text}}}"
PROMPTS = ["One: a {1}", "{b.ody} </s>: b {2}", None, "Four: d {4}"]
SHORT = {"max_tokens": 4, "temperature": 0, "progress": False}


def as_records(columns):
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


KINDS = {
    "pandas": lambda columns: pandas.DataFrame(columns).rename(index=lambda row: 7 - row // 2),
    "polars": polars.DataFrame,
    "arrow": pyarrow.table,
    "dataset": lambda columns: datasets.Dataset.from_dict({k: v[::-1] for k, v in columns.items()}).select(
        range(len(next(iter(columns.values()))) - 1, -1, -1)
    ),
    "dicts": as_records,
}
every_kind = pytest.mark.parametrize("kind", KINDS)


def records_of(table):
    if isinstance(table, pandas.DataFrame):
        return table.astype(object).where(table.notna(), None).to_dict("records")
    return list(table) if isinstance(table, list | datasets.Dataset) else nw.from_native(table).rows(named=True)


class Mood(enum.Enum):
    CALM = "calm"
    CROSS = "cross"


class Place(pydantic.BaseModel):
    city: str
    within: "Place | None" = None


class Ticket(pydantic.BaseModel):
    mood: Mood
    urgency: Annotated[int | None, pydantic.Field(alias="Urgency")]
    cost: float
    is_bug: bool
    tags: list[Literal["a", "b"]]
    due: datetime.date
    seen: datetime.datetime
    place: Place | None
    either: int | str
    error: Annotated[str, pydantic.AfterValidator(str.upper)]


WRITTEN = {"mood": "cross", "Urgency": 3, "cost": 2, "is_bug": True, "tags": ["b"], "due": "2024-02-29"}
WRITTEN |= {"seen": "2024-01-01T02:00:00+02:00", "place": {"city": "Oslo", "within": {"city": "É"}}}
WRITTEN |= {"either": "7", "error": "none"}


def output_of(value, json_type):
    completion = sideloop.CompletionOutput(0, json.dumps(value), [], None, None, "stop", json_type=json_type)
    return sideloop.RequestOutput("", None, [], None, [completion], True)


@every_kind
def test_a_table_comes_back_as_its_own_kind_with_each_rows_own_reply(tiny, kind):
    table = KINDS[kind](ROWS)
    batch = tiny.batch(table, template=TEMPLATE, **SHORT)
    frame = batch.to_frame()
    assert type(frame) is type(table)
    assert batch.columns == ["text_2", "finish_reason", "error"]
    assert records_of(table) == as_records(ROWS)
    for record, given, prompt in zip(records_of(frame), as_records(ROWS), PROMPTS, strict=True):
        added = [None, None, "InvalidRequestError: The column 'the title' is empty in this row."]
        if prompt:
            expected = tiny.generate([{"role": "user", "content": prompt}], max_tokens=4, temperature=0)
            added = [expected.text, expected.finish_reason, None]
        assert list(record.items()) == [*given.items(), *zip(batch.columns, added, strict=True)]
    assert list(batch.errors) == [2]
    if kind == "pandas":
        assert list(frame.index) == list(batch.to_pandas().index) == [7, 7, 6, 6]


@every_kind
def test_a_schemas_fields_are_typed_columns_that_save_as_they_are(kind, tmp_path):
    job = TableJob(KINDS[kind]({"n": [1, 2]}), "{n}", {"json_schema": Ticket}, classifies=False, chats=True)
    frame = job.frame([output_of(WRITTEN, Ticket), failure := ValueError("No")], [None, failure], None)
    expected = {"n": 1, "mood": "cross", "urgency": 3, "cost": 2.0, "is_bug": True, "tags": ["b"]}
    expected |= {"due": datetime.date(2024, 2, 29), "seen": datetime.datetime(2024, 1, 1, tzinfo=datetime.timezone.utc)}
    expected |= {"place.city": "Oslo", "place.within": '{"city": "É", "within": null}', "either": '"7"'}
    expected |= {"error_2": "NONE", "error": None}
    rows = [expected, dict.fromkeys(expected) | {"n": 2, "error": "ValueError: No"}]
    assert records_of(frame) == rows
    assert type(records_of(frame)[0]["urgency"]) is int
    if kind in ("pandas", "polars", "arrow"):
        nw.from_native(frame).write_parquet(tmp_path / "out.parquet")
        assert polars.read_parquet(tmp_path / "out.parquet", columns=list(expected)).rows(named=True) == rows
    if kind in ("polars", "arrow", "dataset"):  # whatever the rows
        for other in (job.frame([failure] * 2, [failure] * 2, None), job.frame([], [], [])):
            assert getattr(other, "features", None) == getattr(frame, "features", None)
            assert getattr(other, "schema", None) == getattr(frame, "schema", None)


@pytest.mark.parametrize(
    ("schema", "value", "cells"),
    [
        ({"type": "integer"}, 3, {"value": 3}),
        ({"type": "object"}, {"a": 1}, {"value": '{"a": 1}'}),
        ({"properties": {"a": {"type": ["number", "null"]}, "b": {"enum": [1, 2.5]}}}, {"b": 1}, {"a": None, "b": 1.0}),
        ({"properties": {"a": {"$ref": "#"}, "b": True}}, {"a": {}, "b": [1]}, {"a": "{}", "b": "[1]"}),
        ({"type": "array", "items": {"type": "object"}}, [{}], {"value": "[{}]"}),
    ],
)
def test_plain_schemas_have_columns_too(schema, value, cells):
    job = TableJob([{"n": 1}], "{n}", {"json_schema": schema}, classifies=False, chats=True)
    assert job.frame([output_of(value, dict)], [None], None) == [{"n": 1, **cells, "error": None}]


def test_a_reply_that_is_cut_short_or_fits_no_column_fails_alone(tiny):
    def errors(schema, **settings):
        batch = tiny.batch(polars.DataFrame({"n": [1]}), template="{n}", json_schema=schema, progress=False, **settings)
        assert batch.to_frame()["value"].to_list() == [None]
        return batch.to_frame()["error"][0], str(batch.errors[0])

    assert all("cannot hold" in error for error in errors({"const": 10**19}))
    assert all("max_tokens" in error for error in errors({"const": "a long string"}, max_tokens=2))


def test_labels_give_a_label_and_its_probability_and_overwrite_nothing(tiny):
    table = pandas.DataFrame({0: ["Hi", "Bye"], "Label": ["x", "y"], "error": [0.5, 1.5]})
    messages = [{"role": "system", "content": "Off by {error:.2f}"}, {"role": "user", "content": "{0}"}]
    frame = tiny.batch(table, template=messages, labels=["yes", "no"], progress=False).to_frame()
    expected = tiny.classify("Bye", ["yes", "no"], system="Off by 1.50")
    assert list(frame.columns) == [0, "Label", "error", "label_2", "probability", "error_2"]
    assert list(frame.iloc[1])[:5] == ["Bye", "y", 1.5, expected.label, expected.probs[expected.label]]


@pytest.mark.parametrize("has_template", [True, False])
def test_a_cell_is_only_text_in_a_raw_prompt_too(tmp_path, load, has_template):
    tokenizer = make_tokenizer() if has_template else make_tokenizer(template=None)
    handle = load(save_model(tmp_path, tokenizer=tokenizer))
    rows = [{"a": "x</s>y", "b": "z"}, {"a": "x</", "b": "s>"}]
    batch = handle.batch(rows, template="{a}{b}</s>", raw=has_template, prompt_logprobs=0, **SHORT)
    for output, text in zip(batch.results(), ["x</s>yz</s>", "x</s></s>"], strict=True):
        assert output.prompt_token_ids.count(tokenizer.eos_token_id) == 1
        assert tokenizer.decode(output.prompt_token_ids).endswith(text)


def test_a_cells_spaces_do_not_undo_the_templates_own_control_token(tmp_path, load):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens([tokenizers.AddedToken("</s>", lstrip=True, rstrip=True, special=True)], special_tokens=True)
    handle = load(save_model(tmp_path, tokenizer=tokenizer))
    batch = handle.batch(
        [{"a": " x "}, {"a": " x </s> x "}], template="{a}</s>{a}", raw=True, prompt_logprobs=0, **SHORT
    )
    assert [output.prompt_token_ids.count(tokenizer.eos_token_id) for output in batch.results()] == [1, 1]


@every_kind
def test_numbers_read_as_the_table_shows_them(kind):
    columns = {"x": np.float32([0.1, 0.1, "nan"]), "n": [1000, None, 1]}
    job = TableJob(KINDS[kind](columns), "{x} {n:,} {n:05d} {n:.1f}", {}, classifies=False, chats=False)
    first, second, third = job
    assert first == "0.1 1,000 01000 1000.0"
    assert "'n' is empty" in str(second)
    assert "'x' is empty" in str(third)


@pytest.mark.parametrize("null", [pandas.NaT, pandas.NA, np.datetime64("NaT"), np.float16("nan")])
def test_each_kind_of_null_fails_its_row(null):
    (prompt,) = TableJob([{"a": null}], "{a}", {}, classifies=False, chats=False)
    assert "'a' is empty" in str(prompt)


@pytest.mark.parametrize(
    "part", ['{"url": "{photo}"}', '{"base64": "{photo}"}', '{"image_url": {"url": "x/{photo}", "detail": "low"}}']
)
def test_every_form_of_image_part_takes_a_cell(part):
    template = [{"role": "user", "content": [json.loads(part)]}]
    (prompt,) = TableJob([{"photo": "a.png"}], template, {}, classifies=False, chats=True)
    assert prompt[0]["content"] == [json.loads(part.replace("{photo}", "a.png"))]


def test_some_rows_of_arrows_string_views():
    table = pyarrow.table({"a": pyarrow.array(list("abcd"), pyarrow.string_view())})
    job = TableJob(table, "{a}", {}, classifies=False, chats=False)
    assert job.frame([output_of(1, None)] * 3, [None] * 3, [0, 2, 3])["a"].to_pylist() == ["a", "c", "d"]


def test_half_of_an_emoji_spoils_no_other_row():
    schema = {"properties": {"text": {"type": "string"}, "any": True}}
    job = TableJob(polars.DataFrame({"n": [1]}), "{n}", {"json_schema": schema}, classifies=False, chats=True)
    assert job.frame([output_of({"any": "é\ud83d"}, dict)], [None], None)["any"][0] == '"é\\ud83d"'
    with pytest.raises(ValueError, match="cannot hold"):
        job.cells(output_of({"text": "\ud83d"}, dict))


def test_a_saved_reply_that_filled_no_column_is_done_again(tiny_folder, load, tmp_path):
    def values(reply):
        force(handle := load(tiny_folder), handle.tokenizer.encode(reply, add_special_tokens=False))
        settings = {"json_schema": {"type": "integer"}, "checkpoint": tmp_path / "run.jsonl", "progress": False}
        return [row["value"] for row in handle.batch([{"n": 1}], template="{n}", **settings).to_frame()]

    assert [values(reply) for reply in ("9" * 20, "7", "8")] == [[None], [7], [7]]


def test_cells_of_any_type_read_the_same_from_any_table():
    columns = {"count": [3, None], "tags": [["é", "b"], []], "day": [datetime.date(2024, 1, 2)] * 2}
    for make in KINDS.values():
        first, second = TableJob(make(columns), "{count} {tags} {day}", {}, classifies=False, chats=False)
        assert first == '3 ["é", "b"] 2024-01-02'
        assert "'count' is empty" in str(second)


@pytest.mark.parametrize(
    ("table", "template", "message"),
    [
        (pyarrow.table(ROWS), "{The Titel}", "nearest is 'the title'"),
        (pyarrow.table(ROWS), '{text} as {"a": 1}', "write {{ or }}"),
        (pyarrow.table(ROWS), "{text", "without its pair"),
        (pyarrow.table(ROWS), "Hello", "names no column"),
        (pyarrow.table(ROWS), ["{text}"], "a list of messages"),
        (polars.LazyFrame(ROWS), "{text}", "collect"),
        (pandas.Series(["a"]), "{text}", "not a Series"),
        (pandas.DataFrame([[1, 2]], columns=["a", "a"]), "{a}", "same name"),
        (["a"], "{text}", "a dict"),
        (pandas.DataFrame(ROWS), None, "needs a template"),
    ],
)
def test_what_is_wrong_with_every_row_is_refused_at_once(tiny, table, template, message):
    with pytest.raises(sideloop.InvalidRequestError, match=message):
        tiny.batch(table, template=template)


@every_kind
def test_a_running_batch_gives_what_is_done_and_a_cancelled_one_every_row(tiny, kind):
    with Gate(tiny) as gate:
        batch = tiny.batch(KINDS[kind](ROWS), template=TEMPLATE, **SHORT)
        gate.wait()
        eventually(lambda: batch.errors)
        assert [record["text"] for record in records_of(batch.to_frame(wait=False))] == [3]
        batch.cancel()
        errors = [record["error"] for record in records_of(batch.to_frame())]
    assert ["stopped" in error for error in errors] == [True, True, False, True]


def test_editing_the_table_meanwhile_changes_nothing_and_a_checkpoint_resumes(tiny, tmp_path):
    table, settings = pandas.DataFrame({"n": range(300)}), SHORT | {"checkpoint": tmp_path / "run.jsonl"}
    batch = tiny.batch(table, template="Row {n}", **settings)
    table.loc[:, "n"] = 0
    frame, steps = batch.to_frame(), tiny.stats().steps
    again = tiny.batch(pandas.DataFrame({"n": range(300)[::-1]}), template="Row {n}", **settings).to_frame()
    assert records_of(again)[::-1] == records_of(frame)
    assert tiny.stats().steps == steps
    assert tiny.batch([], template="{n}").to_frame() == []


def test_rows_compute_a_shared_prefix_once_and_keep_no_tokens(tiny):
    instructions, before = "Label this ticket with care. " * 20, tiny.stats()
    results = tiny.batch([{"n": n} for n in range(50)], template=instructions + "{n}", **SHORT).results()
    length = len(tiny.generate(instructions + "1", max_tokens=1).prompt_token_ids)
    after = tiny.stats()
    computed = (after.prompt_tokens - before.prompt_tokens) - (after.cached_tokens - before.cached_tokens)
    assert length > 300
    assert computed < length + 50 * 40
    assert not any(output.prompt or output.prompt_token_ids or output.token_ids for output in results)


@pytest.mark.slow
def test_a_column_of_pictures(tmp_path, load):
    handle = load(TinyVision(tmp_path, "llava").folder)
    parts = [{"type": "image", "image": "{photo}"}, {"type": "text", "text": "Is it {what}?"}]
    rows = [{"photo": saved(disc()), "what": "red"}, {"photo": b"?", "what": "blue"}]
    first, second = handle.batch(rows, template=[{"role": "user", "content": parts}], **SHORT).to_frame()
    assert first["text"] == handle.generate("Is it red?", images=disc(), max_tokens=4, temperature=0).text
    assert "damaged" in second["error"]
