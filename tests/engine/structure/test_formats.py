"""Thinking and calls in each format, against the models' own templates."""

import asyncio
import itertools
import json
from datetime import date
from os.path import commonprefix
from typing import Annotated, Literal

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sideloop
from real_templates import read_template, save_with_template
from sideloop_engine.scheduling.pacer import Pacer
from sideloop_engine.structure import formats
from sideloop_engine.structure.reasoning import Thinking
from sideloop_engine.structure.reply import ReplyFormat
from sideloop_engine.structure.tool_calls import Tools
from support import gist, slow
from tiny_tools import OSLO, calls_of

TEMPLATES = {  # each with its format, and whether it thinks
    "qwen3": (formats.HERMES, True),
    "HuggingFaceTB/SmolLM3-3B": (formats.HERMES, True),
    "llama3_1": (formats.LLAMA, False),
    "qwen3_5_think": (formats.QWEN_TAGS, True),
    "qwen3_coder_v2": (formats.QWEN_TAGS, False),
    "glm4moe": (formats.GLM_TAGS, True),
    "gemma4": (formats.GEMMA, True),
    "gemma4_v10": (formats.GEMMA, True),
    "mistral_medium_3_5": (formats.MISTRAL, True),
    "gptoss": (formats.HARMONY, True),
    "ibm-granite/granite-3.1-1b-a400m-instruct": (formats.GRANITE_LIST, False),
}
OF_LLAMA_CPP = {
    "ibm-granite-granite-3.3-2B-Instruct": (formats.GRANITE_LIST, True),
    "mistralai-Ministral-3-14B-Reasoning-2512": (formats.MISTRAL, True),
    "mistralai-Mistral-Nemo-Instruct-2407": (formats.MISTRAL_LIST, False),
    "Mistral-Small-3.2-24B-Instruct-2506": (formats.MISTRAL_WITH_IDS, False),
}
QUESTION = [{"role": "user", "content": "Hi"}]
WRITE = {"path": '1 < "2" {é}\n  x\\', "code": "007", "count": -3, "flags": {"a b": [True, None, "x"]}, "dry": False}
CALLS = [("write", WRITE), ("ping", {})]


def write(path: str, code: str | None, count: int, flags: dict, dry: bool):
    """Write a file."""


def ping():
    """Check the line."""


class Booking(pydantic.BaseModel):
    """Book a room."""

    model_config = pydantic.ConfigDict(extra="forbid")
    late: bool = False
    room: Literal["1", "b <c>"]
    day: date
    nights: Annotated[int, pydantic.Field(ge=1, le=9)]
    code: Annotated[str, pydantic.Field(pattern="^[a-c]{2}$")] | None = None
    beds: Annotated[list[Literal["s", "d"]], pydantic.Field(max_length=2)] = []


def note(text: str):
    """Take a note."""


TOOLS = [write, ping]


@pytest.fixture(scope="module", params=[*TEMPLATES, *map(slow, OF_LLAMA_CPP)])
def model(request, tmp_path_factory):
    folder = save_with_template(tmp_path_factory.mktemp("template"), read_template(request.param))
    with sideloop.load(folder) as handle:
        handle.generate([5], max_tokens=1)
        handle.form, handle.should_think = (TEMPLATES | OF_LLAMA_CPP)[request.param]
        yield handle


def encode(handle, messages, **settings):
    return handle._host.model().prompts.encode(messages, **settings)


def exchange(calls, text="", **fields):
    made = [sideloop.ToolCall(f"call_a_long_id_{i}", *call).to_dict() for i, call in enumerate(calls)]
    results = [{"role": "tool", "content": f"RESULT{i}", "tool_call_id": call["id"]} for i, call in enumerate(made)]
    return [{"role": "assistant", "content": text, "tool_calls": made, **fields}, *results]


def written_turn(handle, turn, **settings):
    """A prompt, and what the template writes after it for an assistant's turn, up to the token that ends that."""
    prompt = encode(handle, QUESTION, tools=TOOLS, **settings)
    whole = encode(handle, QUESTION + turn, tools=TOOLS, **settings).text
    after, head = (text.rpartition("Hi")[2] for text in (whole, prompt.text))
    reply = after[len(commonprefix([after, head])) :]
    ends = ("<|im_end|>", "<|eot_id|>", "<|observation|>", "<|tool_response>", "</s>", "<|call|>", "<|end_of_text|>")
    return prompt.reply, reply[: min(reply.index(end) for end in ends if end in reply)]


def parse_at_every_cut(form, reply):
    """Whatever has been shown stays, whether the reply goes on or ends there."""
    views = [form.parse(reply[:end], final=False) for end in range(len(reply) + 1)]
    for end, view in enumerate(views):
        for later in (*views[end + 1 : end + 2], form.parse(reply[:end], final=True)):
            assert later.reasoning.startswith(view.reasoning) and later.text.startswith(view.text), reply[:end]
            assert len(later.calls) >= len(view.calls), reply[:end]
            for before, after in zip(view.calls, later.calls, strict=False):
                assert after.name == before.name and after.json.startswith(before.json), reply[:end]
                assert before.arguments in (None, after.arguments) and after.is_broken >= before.is_broken
    whole = form.parse(reply, final=True)
    assert all(call.is_broken or json.loads(call.json) == call.arguments for call in whole.calls)
    return views, whole


def script(handle, text):
    """Settings that have the model write this, as far as a constraint lets it."""
    tokens = [*handle.tokenizer.encode(text, add_special_tokens=False), handle.tokenizer.eos_token_id]

    def steer(written, logits):
        logits[tokens[len(written)]] += 1e4

    return {"logits_processors": [steer]}


def test_a_turn_as_the_template_writes_it_is_read_back_at_every_cut(model):
    assert (model.takes_tools, model.thinks) == (True, model.should_think)
    calls = CALLS[: 1 if model.form.between is None else 2]
    form, reply = written_turn(model, exchange(calls, reasoning="Let me <see>."), thinking=model.thinks)
    assert form.tools.format is model.form
    views, whole = parse_at_every_cut(form, reply)
    keeps_reasoning = (
        model.thinks
        and model.form not in (formats.GRANITE_LIST,)
        and "SmolLM" not in str(model.tokenizer.chat_template)
    )
    assert (whole.reasoning, whole.text) == ("Let me <see>." * keeps_reasoning, "")
    assert [(call.name, call.arguments) for call in whole.calls] == calls
    assert len({view.calls[0].json for view in views if view.calls}) > len(WRITE["path"]), "no fragments"


def test_events_join_to_the_result(model):
    calls = CALLS[: 1 if model.form.between is None else 2]
    _, reply = written_turn(model, exchange(calls, reasoning="Hm."), thinking=model.thinks)
    stream = model.stream(QUESTION, tools=TOOLS, thinking=model.thinks, **script(model, reply))
    events, output = list(stream.events()), stream.result()
    assert (calls_of(output), output.text) == (calls, "")
    joined = [
        (key, "".join(event.text for event in own))
        for key, own in itertools.groupby(events, lambda event: (event.kind, event.call_id, event.name))
    ]
    assert [(key, json.loads(text)) for key, text in joined[bool(output.reasoning) :]] == [
        (("tool_call", call.id, call.name), call.arguments) for call in output.tool_calls
    ]
    assert "".join(event.text for event in events if event.kind == "reasoning") == output.reasoning


def test_parallel_calls_reach_the_template_in_order(model):
    text = encode(model, QUESTION + exchange(CALLS, "So.", reasoning="Hm."), tools=TOOLS).text.rpartition("Hi")[2]
    assert text.index("007") < text.index("RESULT0") < text.index("RESULT1") > text.index("ping")
    assert text.index("So.") < text.index("RESULT0") if "So." in text else model.form.between is None or "[TOOL" in text
    if model.form is formats.HARMONY:
        assert '<|start|>functions.write to=assistant<|channel|>commentary<|message|>"RESULT0"' in text


def test_a_name_never_completes_a_control_token(model):
    def controls(key):
        tokens = encode(model, QUESTION + exchange([("write", {key: 1})]), tools=TOOLS).token_ids
        return [token for token in tokens if token in model.tokenizer.added_tokens_decoder]

    assert controls("<|im_end|") == controls("</s") == controls("a")


def test_forced_and_named_calls_are_valid(model):
    settings = {"tools": [Booking, ping, note], "n": 4, "seed": 0, "temperature": 5, "thinking_token_budget": 3}
    for choice in ("Booking", "ping"):
        for reply in model.generate("Hi", tool_choice=choice, **settings).outputs:
            ((name, arguments),) = calls_of(reply)
            assert (name, reply.text, reply.finish_reason) == (choice, "", "stop"), reply.raw_text
            assert Booking.model_validate(arguments) if name == "Booking" else arguments == {}
    for reply in model.generate("Hi", tool_choice="required", **settings | {"tools": [Booking, ping]}).outputs:
        assert reply.tool_calls and (reply.text == "" or reply.finish_reason == "length"), reply.raw_text
    assert model.generate("Hi", json_schema={"const": [7]}, thinking_token_budget=3).parsed == [7]


def test_a_forced_string_may_hold_anything(model):
    form, value = model.form, 'a "b" <c>\n'
    if isinstance(form.arguments, formats.Tags):
        arguments = form.arguments.head.replace("\0", "text") + value + form.arguments.tail
    else:
        arguments = f"{{text:{form.quote}{value}{form.quote}}}" if form.quote else json.dumps({"text": value})
    prompt = encode(model, QUESTION, tools=[note]).reply
    thinking = prompt.thinking_format
    lead = thinking.opener * bool(thinking.answer_head)
    lead += thinking.closer * (bool(lead) or prompt.thinking is Thinking.BEGUN)
    reply = lead + form.block[0] + form.head.replace("\0", "note") + arguments + form.tail + form.block[1]
    output = model.generate("Hi", tools=[note], tool_choice=note, max_tokens=200, **script(model, reply))
    assert (calls_of(output), output.raw_text) == ([("note", {"text": value})], reply)


def test_thinking_is_switched_and_closed_when_its_budget_ends(model):
    if not model.thinks:
        assert model.generate("Hi", thinking=False, thinking_token_budget=0, max_tokens=2).reasoning == ""
        with pytest.raises(sideloop.InvalidRequestError, match="no thinking"):
            model.generate("Hi", thinking=True)
        return
    form = (prompt := encode(model, QUESTION, thinking=True)).reply.thinking_format
    if "Ministral" not in str(model.tokenizer.chat_template) and "HOW YOU" not in prompt.text:
        assert prompt.text != encode(model, QUESTION, thinking=False).text
    opener = [] if prompt.reply.thinking is Thinking.BEGUN else model.tokenizer.encode(form.opener)[1:]
    (letter,) = model.tokenizer.encode("x")[1:]

    def ramble(written, logits):
        logits[opener[len(written)] if len(written) < len(opener) else letter] += 1e4

    settings = {"logits_processors": [ramble], "max_tokens": 40}
    output = model.generate("Hi", thinking=True, thinking_token_budget=5, **settings)
    assert (output.reasoning, set(output.text)) == ("xxxxx", {"x"})
    output = model.generate("Hi", thinking=False, **settings)
    assert (output.reasoning, set(output.text)) == ("", {"x"})


def test_by_default_thinking_leaves_room_for_an_answer_whatever_the_speculation(tmp_path, load, monkeypatch):
    folder = save_with_template(tmp_path, read_template("qwen3_5_think"))
    monkeypatch.setattr(Pacer, "seconds", lambda _, rows, passes=1, *rest: passes)  # so speculation always pays
    plain, quick = (load(folder, max_model_len=200, speculative=each) for each in (False, True))
    output = plain.generate("Hi", ignore_eos=True)
    assert output.reasoning and output.text
    assert plain.generate("Hi", ignore_eos=True, max_tokens=150).text == ""
    repeating = {"logit_bias": {plain.tokenizer.encode("x")[1]: 50.0}, "max_tokens": 60}
    for budget in (1, 17, 30):
        ours = quick.generate("Hi", thinking_token_budget=budget, **repeating)
        assert ours.reasoning == "x" * budget
        assert gist(ours) == gist(plain.generate("Hi", thinking_token_budget=budget, **repeating))
    assert quick.stats().steps < quick.stats().generated_tokens


@pytest.mark.parametrize(
    ("name", "thinking", "shown"),
    [
        ("gptoss", "high", "Reasoning: high"),
        ("gptoss", True, "Reasoning: medium"),
        ("gptoss", False, "Reasoning: low"),
        ("mistral_medium_3_5", "low", '"reasoning_effort": "high"'),
        ("mistral_medium_3_5", False, '"reasoning_effort": "none"'),
        ("qwen3_8", "high", "xhigh"),
        ("qwen3_5_nothink", "medium", "assistant\n<think>\n"),
    ],
)
def test_levels_take_the_templates_own_words(name, thinking, shown, tmp_path, load):
    handle = load(save_with_template(tmp_path, read_template(name)))
    assert shown in handle.generate("Hi", thinking=thinking, max_tokens=1).prompt
    for bad in ("max", 1, ["low"]):
        with pytest.raises(sideloop.InvalidRequestError, match="thinking"):
            handle.generate("Hi", thinking=bad)


ANALYSIS, NEXT = formats.CHANNELS[:2]


def harmony(tools=True):
    return ReplyFormat(
        Thinking.POSSIBLE, formats.CHANNELS, Tools(formats.HARMONY, {"ping": {}}, "auto") if tools else None
    )


@pytest.mark.parametrize(
    ("form", "reply", "expected"),
    [
        (harmony(False), "<|channel|>analysis<|message|>A<|end|><|start|>assistant<|channel|>final<|message|>B", "AB"),
        (harmony(), "<|channel|>final<|message|>B to you", ("", "B to you")),
        (harmony(False), f"{ANALYSIS}A{NEXT}{ANALYSIS}B{NEXT}<|channel|>final", ("A\n\nB", "")),
        (harmony(False), f"<|channel|>commentary<|message|>A{NEXT}<|channel|>final<|message|>B", ("", "A\nB")),
        (ReplyFormat(Thinking.POSSIBLE, formats.GRANITE_THINKING), "<think></think><response>B <", ("", "B <")),
        (
            harmony(),
            "<|channel|>analysis<|message|>A<|end|><|start|>assistant<|channel|>commentary<|message|>B<|end|>"
            "<|start|>assistant<|channel|>commentary to=functions.ping <|constrain|>json<|message|>{}",
            ("A", "B", "ping"),
        ),
        (ReplyFormat(Thinking.POSSIBLE, formats.GRANITE_THINKING), "<think>A</think><response>B</response>", "AB"),
        (ReplyFormat(Thinking.POSSIBLE, formats.GRANITE_THINKING), "<response>B", ("", "<response>B")),
        (ReplyFormat(Thinking.POSSIBLE, formats.MISTRAL_THINKING), "[THINK]A[/THINK]B", "AB"),
        (ReplyFormat(Thinking.POSSIBLE, formats.GEMMA_THINKING), "<|channel>thought\nA\n<channel|>B", "AB"),
    ],
)
def test_replies_that_models_write_and_templates_do_not(form, reply, expected):
    _, whole = parse_at_every_cut(form, reply)
    assert (whole.reasoning, whole.text, *(call.name for call in whole.calls)) == tuple(expected)


PIECES = [*'{}[]",: \n;<\\', "Hi", "<tool", "1", "None", OSLO, '{"name": "nobody", "arguments": {}}', '{"a": 1}']
PIECES += ['{"name": "weather"}', '{"name": "weather", "arguments": {', f"<tool_call>\n{OSLO}\n</tool_call>"]
FORMATS = [each for each in vars(formats).values() if isinstance(each, formats.ToolFormat)]


@pytest.mark.parametrize("form", FORMATS, ids=lambda form: form.head.replace("\0", ""))
@given(data=st.data())
@pytest.mark.slow
def test_any_text_reads_the_same_however_it_is_cut_and_nothing_is_lost(form, data):
    own = [text.replace("\0", name) for text in form.written if text for name in ("weather", "city")]
    own += [form.block[0] + form.head.replace("\0", "weather") + start for start in ("", "{", "{}" + form.tail)]
    reply = "".join(data.draw(st.lists(st.sampled_from(PIECES) | st.sampled_from(own), max_size=7)))
    tools = Tools(form, {"weather": {"properties": {"city": {"type": "string"}}}}, "auto")
    _, whole = parse_at_every_cut(ReplyFormat(tools=tools), reply)
    assert whole.text == reply or any(call.arguments is not None for call in whole.calls)


@pytest.mark.parametrize("kind", ["named", "object", "tags"])
def test_a_tokenizers_own_description_serves_an_unknown_format(kind, tmp_path, load):
    name, arguments = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
    pairs = "{% for k, v in c.function.arguments.items() %}<p {{ k }}>{{ v }}</p>{% endfor %}"
    call, field = {
        "named": (f"{name}:{arguments}", {"open_pattern": r"<\|do\|>(?P<name>\w+):", "content": "json"}),
        "object": (f'{{"name": "{name}", "arguments": {arguments} }}', {"open": "<|do|>", "content": "json"}),
        "tags": (
            f"{name}:{pairs}",
            {"open_pattern": r"<\|do\|>(?P<name>\w+):", "content": "xml-inline"}
            | {"content_args": {"tag_pattern": r"<p (?P<key>\w+)>(?P<value>.*?)</p>"}},
        ),
    }[kind]
    template = (
        "{{ tools | tojson }}{% for m in messages %}<|who|>{{ m.role }} "
        "{% if m.thinking %}<|hm|>{{ m.thinking }}<|aha|>"
        f"{{% endif %}}{{{{ m.content }}}}{{% for c in m.tool_calls or [] %}}<|do|>{call}<|done|>{{% endfor %}}</s>"
        "{% endfor %}<|who|>assistant "
    )
    fields = {
        "thinking": {"open": "<|hm|>", "close_pattern": r"<\|aha\|>\s*"},
        "tool_calls": field | {"close": "<|done|>"},
    }
    folder = save_with_template(tmp_path, template, response_template={"start_anchor": "<|who|>", "fields": fields})
    for handle in (load(folder), load(folder)):
        form, reply = written_turn(handle, exchange(CALLS, "So.", reasoning="Hm."))
        _, whole = parse_at_every_cut(form, reply)
        assert (*whole[:2], [(call.name, call.arguments) for call in whole.calls]) == ("Hm.", "So.", CALLS)
        output = handle.generate("Hi", tools=[Booking], tool_choice="Booking", thinking=False, seed=0)
        assert Booking.model_validate(output.tool_calls[0].arguments)


@pytest.mark.parametrize(
    ("schema", "written", "expected"),
    [
        ({"type": "string", "minLength": 1}, '"as it is"', '"as it is"'),
        ({"type": ["string", "null"], "anyOf": [{"format": "date"}, {"maxLength": 9}]}, "'C:\\new'", "'C:\\new'"),
        ({"type": ["string", "null"]}, "None", None),
        ({"allOf": [{"type": "string"}]}, "123", "123"),
        ({"type": "integer"}, "5.0", 5),
        ({"type": "number"}, "many", "many"),
    ],
)
def test_a_tags_value_follows_its_schema(schema, written, expected):
    form = ReplyFormat(tools=Tools(formats.QWEN_TAGS, {"f": {"properties": {"a": schema}}}, "auto"))
    reply = f"<tool_call><function=f><parameter=a>\n{written}\n</parameter></function></tool_call>"
    assert repr(parse_at_every_cut(form, reply)[1].calls[0].arguments) == repr({"a": expected})


def test_schemas_and_names_that_a_format_cannot_hold(tmp_path, load):
    gemma, qwen = (load(save_with_template(tmp_path / n, read_template(n))) for n in ("gemma4", "qwen3_coder_v2"))
    properties = {
        "a": {"type": "object", "properties": {}, "additionalProperties": False},
        "b": {"$ref": "#/properties/a"},
    }
    tool = {"name": "f", "parameters": {"properties": properties, "required": ["a", "b"]}}
    assert calls_of(gemma.generate("Hi", tools=[tool], tool_choice="f", thinking=False)) == [("f", {"a": {}, "b": {}})]
    noted = {"name": "f", "parameters": {"properties": {}, "$id": "f", "examples": [{}]}}
    assert calls_of(qwen.generate("Hi", tools=[noted], tool_choice="f")) == [("f", {})]
    with pytest.raises(sideloop.InvalidRequestError, match="cannot be forced"):
        qwen.generate("Hi", tools=[tool], tool_choice="f")
    with pytest.raises(sideloop.InvalidRequestError, match="cannot spell"):
        gemma.generate("Hi", tools=[noted | {"name": "get weather"}])
    with pytest.raises(sideloop.InvalidRequestError, match="needs a chat template"):
        gemma.generate("Hi", raw=True, thinking_token_budget=3)


def test_a_budget_goes_on_with_a_closer_that_the_model_has_begun(tmp_path, load):
    handle = load(save_with_template(tmp_path, read_template("gptoss")))
    reply = f"{ANALYSIS}A{NEXT}<|channel|>final<|message|>B"
    assert "type bare" in handle.generate("Hi", tools=[{"name": "bare"}], max_tokens=1).prompt
    for budget in (1, 2, 3):
        assert handle.generate("Hi", thinking_token_budget=budget, **script(handle, reply)).raw_text == reply


def test_a_call_that_is_cut_short_becomes_text_and_events_work_on_a_loop(tmp_path, load):
    handle = load(save_with_template(tmp_path, read_template("qwen3")))
    reply = '<think>Hm.</think>So.<tool_call>\n{"name": "note", "arguments": {"text": "unfini'

    async def read():
        return [event async for event in handle.stream("Hi", tools=[note], **script(handle, reply)).events()]

    events = asyncio.run(read())
    assert "".join(event.text for event in events if event.kind == "text") == reply.partition("</think>")[2]
    assert events[0].kind == "reasoning" and events[-1].kind == "text"


@pytest.mark.slow
def test_smollm3_answers_after_its_thinking_is_closed(load):
    handle = load("HuggingFaceTB/SmolLM3-3B", quantization="int8", max_model_len=440)
    question = {"prompt": "What is 17 times 23?", "seed": 0}
    direct, brief = handle.generate(**question, thinking=False), handle.generate(**question, thinking_token_budget=20)
    assert (direct.reasoning, "391" in direct.text) == ("", True)
    assert 0 < len(handle.tokenizer.encode(brief.reasoning)) <= 20 and brief.text
    usual = handle.generate("How many primes are there below 500? Check each one.", seed=0)
    assert usual.reasoning and usual.text and usual.finish_reason == "length"
