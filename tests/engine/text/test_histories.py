"""Prompts, histories and tools as tables and API clients hand them over."""

import datetime
import re
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types.chat import ChatCompletionMessage
from tokenizers import AddedToken

import sideloop
import tiny_tools
from sideloop_engine.text import tokenizing
from support import ROOT
from tiny import make_tokenizer
from tiny_tools import LAMP, Pet, calls_of

serve = tiny_tools.serve

CALL = {"id": "a", "type": "function", "function": {"name": "lamp", "arguments": {"on": [True]}}}
HISTORY = [
    {"role": "user", "content": "Light?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "done", "tool_call_id": "a"},
    {"role": "assistant", "content": "On."},
    {"role": "user", "content": "Thanks"},
]
TABLE = pa.table({"messages": [HISTORY]})
FORMS = {
    "an Arrow scalar": lambda: TABLE["messages"][0],
    "an Arrow array": lambda: pa.array(HISTORY),
    "Arrow's dicts, with nulls": lambda: TABLE.to_pylist()[0]["messages"],
    "a cell of pandas from Parquet": lambda: TABLE.to_pandas()["messages"][0],
    "a DataFrame": lambda: pd.DataFrame(HISTORY),
    "records, with NaN": lambda: pd.DataFrame(HISTORY).to_dict("records"),
    "rows": lambda: [row for _, row in pd.DataFrame(HISTORY).convert_dtypes().iterrows()],
    "OpenAI's objects": lambda: [
        HISTORY[0],
        ChatCompletionMessage(
            role="assistant", tool_calls=[CALL | {"function": {"name": "lamp", "arguments": '{"on": [true]}'}}]
        ),
        HISTORY[2],
        ChatCompletionMessage(role="assistant", refusal="On.", tool_calls=[]),
        {"role": "user", "content": [{"type": "input_text", "text": "Thanks"}, {"type": "text", "text": None}]},
    ],
}


def prompt_of(handle, prompt, **settings):
    return handle.generate(prompt, max_tokens=1, **settings).prompt


@pytest.mark.parametrize("form", FORMS)
def test_a_history_in_each_form(serve, form, tmp_path):
    handle, history = serve("hermes"), FORMS[form]()
    expected = prompt_of(handle, HISTORY)
    assert prompt_of(handle, history, system=np.nan, images=None, tools=pd.NA) == expected
    assert prompt_of(handle, handle.conversation(messages=history).messages) == expected
    for _ in ("run", "resumed"):
        before = handle.stats().generated_tokens
        (output,) = handle.batch([history], max_tokens=1, checkpoint=tmp_path / "rows", progress=False).results()
        assert output.prompt == expected
    assert handle.stats().generated_tokens == before


def test_an_arrow_column_of_texts(tiny):
    column = pa.chunked_array([["a", None], ["b"]])
    batch = tiny.batch(column, max_tokens=1, progress=False)
    assert batch.results(return_exceptions=True)[2].prompt == prompt_of(tiny, "b")
    assert list(batch.errors) == [1]
    np.testing.assert_array_equal(tiny.embed(column.drop_null()), tiny.embed(["a", "b"]))


@pytest.mark.parametrize(
    ("result", "shown"),
    [
        (None, "null"),
        ({"in": "Tromsø", "days": np.array([1])}, '{"in": "Tromsø", "days": [1]}'),
        ([{"type": "rain"}], '[{"type": "rain"}]'),
        ([{"type": "image", "size": 3}], '[{"type": "image", "size": 3}]'),
        ({"on": datetime.date(2020, 1, 2)}, '{"on": "2020-01-02"}'),
        ([], "[]"),
        (0, "0"),
        ("", ""),
        ([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}], "a\nb"),
    ],
    ids=str,
)
def test_a_tools_result(tiny, result, shown):
    assert f"tool\n{shown}</s>" in prompt_of(tiny, [HISTORY[0], {"role": "tool", "content": result}])


def test_an_empty_message_is_kept_but_a_missing_question_is_refused(tiny):
    assert "assistant\n</s>" in prompt_of(tiny, [HISTORY[0], {"role": "assistant", "content": None}, HISTORY[0]])
    for history in ([{"role": "user", "content": np.nan}], [{"role": "assistant", "text": "Hi"}, HISTORY[0]]):
        with pytest.raises(sideloop.InvalidRequestError, match=r"messages\[0\]\['content'\]"):
            tiny.stream(history)


@pytest.mark.parametrize(
    ("prompt", "variables"),
    [
        ([{"role": "assistant", "tool_calls": [{}] * 1000}] * 200, None),
        ([{"role": "user", "content": "Hi", "extra": [[]] * 10**6}], None),
        ("Hi", {"opener": [1] * 10**6}),
    ],
    ids=["calls", "an extra key", "variables"],
)
def test_a_flood_of_nested_values_is_refused(tiny, prompt, variables):
    with pytest.raises(sideloop.InvalidRequestError, match="131,072 nested values"):
        tiny.stream(prompt, chat_template_kwargs=variables)


def test_text_parts_do_not_run_together(tiny):
    parts = [{"type": "text", "text": text} for text in ("Read this", "Report", "", "\nEnd ", "here")]
    assert "user\nRead this\nReport\nEnd here</s>" in prompt_of(tiny, [{"role": "user", "content": parts}])


class McpTool(pydantic.BaseModel):
    name: str
    description: str | None = None
    inputSchema: dict
    outputSchema: dict | None = None


@pytest.mark.parametrize(
    "tools",
    [
        [{"name": "lamp", "inputSchema": LAMP["parameters"], "outputSchema": {"properties": {}}}],
        [McpTool(name="lamp", inputSchema=LAMP["parameters"])],
        [{"name": "lamp", "input_schema": LAMP["parameters"], "parameters": None}],
        pa.table({"tools": [[LAMP, {"name": "b", "parameters": {"properties": {"c": {"enum": [1]}}}}]]})
        .to_pandas()
        .tools[0],
    ],
    ids=["MCP", "an MCP object", "Anthropic", "Parquet"],
)
def test_a_tool_in_each_form_is_called_with_its_arguments(serve, tools):
    handle = serve("llama")
    no_thinking = {handle.tokenizer.convert_tokens_to_ids("<think>"): -100}
    output = handle.generate("Hi", tools=tools, tool_choice="lamp", logit_bias=no_thinking)
    assert '"parameters": {' in output.prompt
    assert "null" not in output.prompt
    assert [list(arguments) for _, arguments in calls_of(output)] == [["on"]]
    nothing = [{"name": "lamp", "parameters": None}]
    assert calls_of(handle.generate("Hi", tools=nothing, tool_choice="lamp", logit_bias=no_thinking)) == [("lamp", {})]


@pytest.mark.parametrize("tool", [{"name": "a", "schema": LAMP["parameters"]}, {"name": "a", **LAMP["parameters"]}])
def test_a_tools_schema_under_an_unknown_name_is_refused(tiny, tool):
    with pytest.raises(sideloop.InvalidRequestError, match="no 'parameters'"):
        tiny.stream("Hi", tools=[tool])


def test_the_docs_recipe_pairs_rows_by_position(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recipe = re.search(r"```python\n(.*?)```", (ROOT / "docs/batches.md").read_text(), re.S)[1]
    frame = pd.DataFrame({"title": ["a", "b", "c"], "body": ["d", None, "f"]}, index=[7, 7, 0])
    exec(recipe, names := {"handle": tiny, "frame": frame, "pydantic": pydantic, "Literal": Literal})
    labelled = names["batch"].to_frame()
    assert labelled[["title", "body"]].equals(frame)
    assert list(labelled.error.notna()) == [False, True, False]
    for position, prompt in ((0, "a\n\nd"), (2, "c\n\nf")):
        alone = tiny.generate(prompt, json_schema=names["Ticket"]).parsed
        assert labelled.iloc[position][["team", "urgent"]].to_dict() == alone.model_dump()


def test_json_that_was_cut_short_is_among_a_batchs_errors(tiny):
    lengths = [sideloop.SamplingParams(), sideloop.SamplingParams(max_tokens=2)]
    batch = tiny.batch(["Hi"] * 2, lengths, json_schema=Pet, progress=False)
    assert [output.finish_reason for output in batch.results()] == ["stop", "length"]
    assert {position: type(error) for position, error in batch.errors.items()} == {1: sideloop.IncompleteOutputError}
    assert list(batch.to_pandas().error.notna()) == [False, True]


def test_a_prompt_far_longer_than_its_context_could_be_is_refused_untokenized(tiny, monkeypatch):
    monkeypatch.setattr(tokenizing.TurnCache, "encode", None)
    for raw in (False, True):
        with pytest.raises(sideloop.InvalidRequestError, match=r"16,000,000 characters.*2,097,152"):
            tiny.stream(" " * 16_000_000, raw=raw)


@pytest.mark.parametrize("style", ["byte_level", "sentencepiece"])
@pytest.mark.parametrize("flags", [{}, {"lstrip": True}, {"rstrip": True}, {"single_word": True}, {"normalized": True}])
def test_tokenizing_turn_by_turn_gives_the_same_tokens(style, flags):
    backend = make_tokenizer(style).backend_tokenizer
    backend.add_tokens([AddedToken(text, **{"normalized": False} | flags) for text in ("<a>", "<b>", "x<b")])
    cuts = tokenizing.clean_cuts(["<a>", "<b>", "</s>"], backend.get_added_tokens_decoder().values())
    assert "</s>" in cuts
    cache = tokenizing.TurnCache()

    def encode(text):
        return tokenizing.tokenize(backend, text)

    @given(st.lists(st.sampled_from(["<a>", "<b>", "</s>", " ", "\n", "x", "the", "日本", "<"])).map("".join))
    def check(text):
        assert cache.encode(encode, cuts, text) == encode(text)

    check()


def test_a_late_turn_tokenizes_only_what_is_new(tiny, monkeypatch):
    chat, seen = tiny.conversation(system="S", max_tokens=2, allowed_token_ids=[70]), []
    for turn in range(20):
        chat.generate(f"Turn {turn}")
    chat_template = tiny._host.model().prompts._template
    monkeypatch.setattr(
        chat_template, "_encode", lambda text, real=chat_template._encode: seen.append(text) or real(text)
    )
    output = chat.generate("The last turn")
    assert "".join(seen) == "<|turn|>user\nThe last turn"
    assert output.prompt_token_ids == tiny.tokenizer.encode(output.prompt, add_special_tokens=False)


def each(body):
    return "{% for m in messages %}" + body + "{% endfor %}{{ opener }}"


TURN = "<|turn|>{{ m.role }}\n{{ m.content | trim }}</s>"
TEMPLATES = {
    "plain": (each(TURN), True),
    "a default system message": (each("{% if loop.first and m.role != 'system' %}Be kind.{% endif %}" + TURN), True),
    "a mark on the last message": (each("{% if loop.last %}Now: {% endif %}" + TURN), True),
    "a variable in every turn": (each("{{ opener }}" + TURN), True),
    "a list of what was asked for": (each("{% if '!' in m.content %}urgent {% endif %}") + each(TURN), None),
    "turns that depend on the last": (
        each(TURN + "{% if '!' in messages[-1].content and m.content[0] == 'T' %}.{% endif %}"),
        False,
    ),
    "numbered turns": (each("{{ loop.index }}" + TURN), False),
    "only the latest turns": (each("{% if loop.revindex < 51 or loop.first %}" + TURN + "{% endif %}"), False),
    "a switch in any message": (
        "{% set s = namespace(on=false) %}"
        + each("{% if '!' in m.content %}{% set s.on = true %}{% endif %}" + TURN)
        + "{{ s.on }}",
        False,
    ),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_long_chat_is_rendered_in_part_only_where_that_gives_the_same(tiny_folder, load, monkeypatch, name):
    text, is_partial = TEMPLATES[name]
    handle, sizes = load(tiny_folder, tokenizer=(tokenizer := make_tokenizer(template=text))), []
    chat_template = handle._host.model().prompts._template
    apply = chat_template._apply
    monkeypatch.setattr(chat_template, "_apply", lambda some, *rest: sizes.append(len(some)) or apply(some, *rest))
    for opening in ([], [{"role": "system", "content": "S"}]):
        chat = handle.conversation(messages=opening, max_tokens=2, allowed_token_ids=[70])
        for turn in range(36):
            if turn == 20:
                chat.messages[6]["content"] = "Edited </s> "
            variables = {"opener": "So" * (turn // 25)}
            sizes.clear()
            output = chat.generate(f"Turn {turn}" + "!" * (turn in (9, 30)), chat_template_kwargs=variables)
            assert output.prompt == tokenizer.apply_chat_template(chat.messages[:-1], tokenize=False, **variables)
        assert is_partial in (None, max(sizes) < 12)
