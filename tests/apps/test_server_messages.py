"""/v1/messages, through the official client."""

from concurrent.futures import ThreadPoolExecutor

import anthropic
import pytest
import server_support
from server_support import HI, WEATHER, call_text

from support import Gate, inject
from tiny_tools import Pet

serving, served, thinker = server_support.serving, server_support.served, server_support.thinker

TOOLS = [{"name": "weather", "input_schema": WEATHER, "cache_control": {"type": "ephemeral"}}]
STREAMED = {"messages": HI, "tools": TOOLS, "stream": True}
BOTH_WAYS = pytest.mark.parametrize("streamed", [False, True])


def create(served, streamed, **settings):
    settings = {"model": "tiny", "max_tokens": 500, "messages": HI} | settings
    if not streamed:
        return served.anthropic.messages.create(**settings)
    with served.anthropic.messages.stream(**settings) as stream:
        kinds = [event.type for event in stream]
        assert (kinds[0], kinds[-2:]) == ("message_start", ["message_delta", "message_stop"])
        assert kinds.count("content_block_start") == kinds.count("content_block_stop")
        return stream.get_final_message()


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


@BOTH_WAYS
def test_text_and_counts_are_the_handles(tiny, serving, streamed):
    served, system = serving(tiny), "Be brief. " * 9
    expected = tiny.generate(HI, system=system, max_tokens=9)
    create(served, streamed, system=system, max_tokens=1)  # so that this client has the prompt in the cache
    message = create(served, streamed, system=system, max_tokens=9, metadata={"user_id": "a"})
    assert ([block.text for block in message.content], message.stop_reason) == ([expected.text], "max_tokens")
    assert (message.usage.output_tokens, message.usage.cache_read_input_tokens > 0) == (9, True)
    count = served.anthropic.messages.count_tokens(model="tiny", system=system, messages=HI)
    assert count.input_tokens == prompt_tokens(message) == len(expected.prompt_token_ids)


@BOTH_WAYS
def test_a_tool_loop_with_thinking(served, streamed):
    settings = {"tools": TOOLS, "thinking": {"type": "enabled", "budget_tokens": 100}}
    served.script(f"<think>hm</think>Wait.{call_text('Oslo')}{call_text('Rome')}")
    first = create(served, streamed, **settings)
    thinking, text, *calls = first.content
    assert (thinking.thinking, bool(thinking.signature), text.text) == ("hm", True, "Wait.")
    assert (first.stop_reason, [call.input for call in calls]) == ("tool_use", [{"city": "Oslo"}, {"city": "Rome"}])
    assert (served.requests[-1]["thinking"], served.requests[-1]["thinking_token_budget"]) == (True, 100)

    served.script("Rain.")
    answers = [
        {"type": "tool_result", "tool_use_id": calls[0].id, "content": "wet"},
        {"type": "tool_result", "tool_use_id": calls[1].id, "content": "lost", "is_error": True},
        {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "A map."}},
    ]
    settings["messages"] = [*HI, {"role": "assistant", "content": first.content}, {"role": "user", "content": answers}]
    second = create(served, streamed, **settings)
    assert (second.content[0].text, second.stop_reason) == ("Rain.", "end_turn")
    assert served.anthropic.messages.count_tokens(model="tiny", **settings).input_tokens == prompt_tokens(second)
    sent = served.requests[-1]["messages"]
    prompt = served.handle.generate(sent, tools=served.requests[-1]["tools"], max_tokens=1).prompt
    assert "assistant\n<think>hm</think>Wait.<tool_call>" in prompt
    assert "tool\nwet</s><|turn|>tool\nError: lost</s><|turn|>user\nA map." in prompt
    assert [message["tool_call_id"] for message in sent[2:4]] == [call.id for call in calls]


@BOTH_WAYS
def test_stops_prefill_and_the_end_of_the_context(served, streamed):
    served.script("one two three")
    message = create(served, streamed, stop_sequences=["two"], messages=[*HI, {"role": "assistant", "content": "So"}])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("one ", "stop_sequence", "two")
    assert served.requests[-1]["continue_final_message"]
    room = served.handle.max_model_len - prompt_tokens(create(served, streamed)) - 2
    message = create(served, streamed, messages=[{"role": "user", "content": "Hi" + "\x01" * room}])
    assert message.stop_reason == "model_context_window_exceeded"


@BOTH_WAYS
def test_a_call_that_is_cut_short_ends_as_text(served, streamed):
    served.script(call_text("Oslo " * 20))
    message = create(served, streamed, tools=TOOLS, max_tokens=60)
    assert (message.stop_reason, "Oslo" in message.content[-1].text) == ("max_tokens", True)


def test_the_tool_runner_goes_on_without_a_thread(served):
    cities = []

    @anthropic.beta_tool
    def weather(city: str) -> str:
        cities.append(city)
        served.script("Rain.")
        return "wet"

    served.script(call_text("Oslo"))
    runner = served.anthropic.beta.messages.tool_runner(model="tiny", max_tokens=500, messages=HI, tools=[weather])
    assert (runner.until_done().content[0].text, cities) == ("Rain.", ["Oslo"])


def test_choices_formats_and_effort(served):
    tools = [{"name": "ring", "input_schema": {"type": "object", "properties": {}}}]
    for choice in ({"type": "tool", "name": "ring"}, {"type": "any", "disable_parallel_tool_use": True}):
        message = create(served, True, tools=tools, tool_choice=choice)
        assert [(block.name, block.input) for block in message.content] == [("ring", {})]
    schema = Pet.model_json_schema() | {"additionalProperties": False}
    message = create(served, False, output_config={"format": {"type": "json_schema", "schema": schema}})
    Pet.model_validate_json(message.content[0].text)
    for settings, thinking in [
        ({}, False),
        ({"thinking": {"type": "adaptive"}}, True),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}}, "high"),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "low"}}, False),
    ]:
        create(served, False, max_tokens=1, **settings)
        assert served.requests[-1]["thinking"] == thinking


@BOTH_WAYS
def test_errors_have_anthropics_shape(served, streamed):
    def refused(status, kind, message, **changes):
        with pytest.raises(anthropic.APIStatusError) as caught:
            create(served, streamed, **changes)
        error = anthropic.types.ErrorResponse.model_validate(caught.value.body).error if status != 413 else None
        assert (caught.value.status_code, caught.value.body["error"]["type"]) == (status, kind)
        assert error is None or message in error.message

    search, pdf = {"type": "web_search_20250305", "name": "web_search"}, {"type": "url", "url": "a.pdf"}
    refused(400, "invalid_request_error", "'web_search_20250305'", tools=[search])
    refused(400, "invalid_request_error", "max_tokens", max_tokens=-1)
    refused(400, "invalid_request_error", "mcp_servers", extra_body={"mcp_servers": []})
    refused(400, "invalid_request_error", "no content", messages=[{"role": "user", "content": []}])
    turn = {"role": "user", "content": [{"type": "document", "source": pdf}]}
    refused(400, "invalid_request_error", "document.source", messages=[turn])
    refused(
        401, "authentication_error", "x-api-key", extra_headers={"X-Api-Key": "other", "Authorization": anthropic.omit}
    )
    refused(404, "not_found_error", "'other'", model="other")
    refused(413, "request_too_large", None, system="x" * 2**23)
    inject(served.handle, lambda plan: 1 / 0)
    refused(200 if streamed else 500, "api_error", "ZeroDivisionError")


def test_a_streamed_call_that_turns_out_malformed_ends_in_an_error(served):
    served.script(call_text("Oslo").replace("}}", "}") + call_text("Rome"))
    assert [block.input for block in create(served, False, tools=TOOLS).content[1:]] == [{"city": "Rome"}]
    with Gate(served.handle) as gate, ThreadPoolExecutor(1) as pool:
        opening = pool.submit(served.anthropic.messages.create, model="tiny", max_tokens=500, **STREAMED)
        gate.wait()
        gate.step(len(served.handle.tokenizer.encode(call_text("Oslo").partition("Oslo")[0])))
        events = iter(opening.result())
        next(event for event in events if event.type == "content_block_start")
        gate.open()
        with pytest.raises(anthropic.APIStatusError, match="malformed"):
            list(events)


def test_parts_are_counted_before_they_are_built_and_instructions_go_first(served):
    flood = [{"role": "user", "content": [{"type": "thinking"}] * 9000}] * 4
    for path, key in (("/v1/messages", "messages"), ("/v1/responses", "input")):
        assert "30,000 parts" in served.http.post(path, json={key: flood}).text
    served.script("Hello")
    served.openai.responses.create(input=[*HI, {"role": "developer", "content": "Be brief."}, *HI])
    assert [message["role"] for message in served.requests[-1]["messages"]] == ["system", "user"]
