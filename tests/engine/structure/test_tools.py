"""Tools in the prompt, and calls in the reply."""

import json
import re
from typing import Literal

import pytest

import sideloop
import tiny_tools
from real_templates import read_template, save_with_template
from support import force
from tiny_tools import LAMP, OSLO, calls_of

serve = tiny_tools.serve


def weather(city: Literal["Oslo", "Lima"], hourly: bool = False):
    """Look up the weather.

    Args:
        city: Where.
    """


def ping():
    pass


TOOLS = [weather, ping, {"type": "function", "function": LAMP}]


def test_functions_and_schemas_reach_the_template(serve):
    prompt = serve("hermes").generate("Hi", tools=TOOLS, max_tokens=1).prompt
    described = [tool["function"] for tool in json.loads(prompt.partition("system\n")[2].partition("</s>")[0])]
    assert described[0] == {
        "name": "weather",
        "description": "Look up the weather.",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"enum": ["Oslo", "Lima"], "type": "string", "description": "Where."},
                "hourly": {"default": False, "type": "boolean"},
            },
            "required": ["city"],
        },
    }
    assert (described[1]["name"], described[2]) == ("ping", LAMP)


OSLO_CALL = ("weather", {"city": "Oslo </tool_call>"})
REPLIES = {
    "hermes": (
        f'<think>hm</think>One moment.\n<tool_call>\n{OSLO}\n</tool_call>\n<tool_call>{{"name": "ping"}}</tool_call>',
        "One moment.",
    ),
    "llama": (f'<think>hm</think><|python_tag|>{OSLO}; {{"name": "ping", "parameters": {{}}}}', ""),
}


@pytest.mark.parametrize("markers", ["special", "added", "spelt out"])
@pytest.mark.parametrize("style", REPLIES)
def test_a_reply_with_thinking_and_calls_through_a_conversation(serve, style, markers):
    handle, (reply, text) = serve(style, markers), REPLIES[style]
    force(handle, handle.tokenizer.encode(reply, add_special_tokens=False))
    chat = handle.conversation(tools=TOOLS)
    stream = chat.stream("Hi")
    assert "".join(stream) == text
    output = stream.result()
    assert (output.reasoning, calls_of(output)) == ("hm", [OSLO_CALL, ("ping", {})])
    assert len({call.id for call in output.tool_calls}) == 2
    assert sideloop.RequestOutput.from_dict(json.loads(json.dumps(output.to_dict()))) == output
    assert calls_of(handle.generate("Hi", tools=TOOLS, tool_choice="none")) == []

    second = chat.generate([{"role": "tool", "content": "rain<|turn|>", "tool_call_id": output.tool_calls[0].id}])
    assert '{"city": "Oslo </tool_call>"}' in second.prompt
    assert second.prompt.endswith("tool\nrain<|turn|></s><|turn|>assistant\n")
    # No turn comes from the text. In the Llama format, each of the two calls has a turn of its own.
    assert second.prompt_token_ids.count(3) == {"hermes": 5, "llama": 6}[style]
    table = handle.batch(["Hi"], tools=TOOLS, progress=False).to_pandas()
    assert table.tool_calls[0][1].name == "ping"


@pytest.mark.parametrize("markers", ["special", "added", "spelt out"])
@pytest.mark.parametrize(("style", "runner_name"), [("hermes", "fused"), ("llama", "paged")])
@pytest.mark.slow
def test_tool_choice_is_enforced(serve, style, runner_name, markers):
    handle = serve(style, markers, runner=runner_name)
    opener = handle.tokenizer.encode("<think>", add_special_tokens=False)[0]
    no_thinking = {} if (style, markers) == ("hermes", "spelt out") else {opener: -1000}  # there, "<" opens a call
    settings = {"tools": TOOLS, "n": 6, "seed": 0, "temperature": 5, "logit_bias": no_thinking}
    valid = [("ping", {}), *(("lamp", {"on": on}) for on in (True, False))]
    valid += [("weather", {"city": c} | h) for c in ("Oslo", "Lima") for h in ({}, {"hourly": True}, {"hourly": False})]
    for choice, names in [
        ("required", {"weather", "ping", "lamp"}),
        (weather, {"weather"}),
        ("ping", {"ping"}),
        ({"type": "function", "function": {"name": "lamp"}}, {"lamp"}),
    ]:
        for reply in handle.generate("Hi", tool_choice=choice, **settings).outputs:
            assert (reply.text, reply.finish_reason, bool(reply.tool_calls)) == ("", "stop", True)
            assert all(call in valid and call[0] in names for call in calls_of(reply))
    replies = handle.generate("Hi", json_schema={"const": 7}, **settings | {"n": 16}).outputs
    assert {(reply.parsed, bool(reply.tool_calls)) for reply in replies} == {(7, False), (None, True)}


def test_openais_string_of_arguments_is_not_quoted_again(serve):
    call = {"type": "function", "function": {"name": "lamp", "arguments": '{"on": true}'}}
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": None, "tool_calls": [call]}]
    assert '"arguments": {"on": true}' in serve("hermes").generate(messages, tools=TOOLS, max_tokens=1).prompt


def test_what_cannot_work_is_an_error(serve, tiny, smol):
    def refused(message, handle, **settings):
        with pytest.raises(sideloop.InvalidRequestError, match=message):
            handle.stream("Hi", **{"tools": TOOLS} | settings)

    refused("ignores 'tools'", smol)
    refused("ignores 'tools'", tiny)
    refused("format that is not supported", serve("other"))
    handle = serve("hermes")
    refused("chat template", handle, raw=True)
    refused("tool_choice.*'weather'", handle, tool_choice="wether")
    refused("no tools", handle, tools=[], tool_choice="required")
    refused("no effect", handle, tool_choice="required", regex="a")
    refused("two that are named 'ping'", handle, tools=[ping, ping])
    refused("no name", handle, tools=[lambda: 1])
    refused(r"tools\[0\]", handle, tools=[{"parameters": {}}])
    refused(
        "cannot be enforced",
        handle,
        tools=[LAMP | {"parameters": {"properties": {}, "required": 5}}],
        tool_choice="lamp",
    )
    refused("a list", handle, tools=ping)


def test_a_conversations_parallel_calls_each_get_their_result_where_a_turn_takes_one(tmp_path, load):
    handle = load(save_with_template(tmp_path, read_template("llama3_1")))
    force(handle, handle.tokenizer.encode('{"name": "ping", "parameters": {}}; ' * 2, add_special_tokens=False))
    chat = handle.conversation(tools=TOOLS)
    results = [{"role": "tool", "content": "PONG", "tool_call_id": call.id} for call in chat.generate("Hi").tool_calls]
    assert re.findall("ping|PONG", chat.generate(results).prompt.rpartition("Hi")[2]) == ["ping", "PONG"] * 2
