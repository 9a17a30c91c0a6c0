"""/v1/responses, through the official client."""

import json

import openai
import pytest
import server_support
from server_support import HI, WEATHER, call_text

from sideloop_apps.server.responses import store
from support import inject
from tiny_tools import Pet

serving, served, thinker = server_support.serving, server_support.served, server_support.thinker

TOOLS = [{"type": "function", "name": "weather", "parameters": WEATHER, "strict": False}]
SHORT = {"model": "tiny", "max_output_tokens": 5}


def create(served, streamed, **settings):
    """Also checks that a stream's events build its last response."""
    if not streamed:
        return served.openai.responses.create(model="tiny", **settings)
    events = list(served.openai.responses.create(model="tiny", stream=True, **settings))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.type for event in events[:2]] == ["response.created", "response.in_progress"]
    added, done = ([e.item for e in events if e.type == f"response.output_item.{step}"] for step in ("added", "done"))
    assert [item.id for item in added] == [item.id for item in done]
    for item in done:
        text = "".join(e.delta for e in events if e.type.endswith(".delta") and e.item_id == item.id)
        assert text == (item.arguments if item.type == "function_call" else item.content[0].text)
    response = events[-1].response
    assert events[-1].type == f"response.{response.status}"
    assert response.output == [item for item in done if item.type != "function_call" or item.status == "completed"]
    return response


def texts(request):
    return [(message["role"], [part["text"] for part in message["content"]]) for message in request["messages"]]


@pytest.mark.parametrize("streamed", [False, True])
def test_text_is_the_handles(tiny, serving, streamed):
    expected = tiny.generate(HI, system="Be brief.", max_tokens=9)
    response = create(serving(tiny), streamed, input="Hi", instructions="Be brief.", max_output_tokens=9)
    assert (response.output_text, response.instructions) == (expected.text, "Be brief.")
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.usage.input_tokens, response.usage.output_tokens) == (len(expected.prompt_token_ids), 9)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_tool_loop_goes_on_from_items_references_or_an_id(served, streamed):
    served.script(f"<think>hm</think>Wait.{call_text('Oslo')}{call_text('Rome')}")
    first = create(served, streamed, input="Hi", tools=TOOLS, reasoning={"effort": "low", "summary": "auto"})
    reasoning, _, *calls = first.output
    assert (first.status, reasoning.content[0].text, first.output_text) == ("completed", "hm", "Wait.")
    assert [json.loads(call.arguments) for call in calls] == [{"city": "Oslo"}, {"city": "Rome"}]
    assert 0 < first.usage.output_tokens_details.reasoning_tokens < first.usage.output_tokens

    served.script("Rain.")
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "wet"} for call in calls]
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    for way in (
        {"input": [*HI, *first.output, *results]},
        {"input": [*HI, *references, *results]},
        {"input": results, "previous_response_id": first.id},
    ):
        assert create(served, streamed, tools=TOOLS, **way).output_text == "Rain."
        assert texts(served.requests[-1]) == [("user", ["Hi"]), ("assistant", ["Wait."]), *[("tool", ["wet"])] * 2]
        _, assistant, *tools = served.requests[-1]["messages"]
        assert assistant["reasoning"] == "hm"
        assert [call["id"] for call in assistant["tool_calls"]] == [tool["tool_call_id"] for tool in tools]


@pytest.mark.parametrize("streamed", [False, True])
def test_a_call_that_is_cut_short_is_not_in_the_output(served, streamed):
    served.script(call_text("Oslo " * 20))
    response = create(served, streamed, input="Hi", tools=TOOLS, max_output_tokens=60)
    assert (response.status, [item.type for item in response.output]) == ("incomplete", ["message"])
    assert "Oslo" in response.output_text


def test_the_clients_stream_helper_formats_and_choices(served):
    quick = {"model": "tiny", "input": "Hi", "reasoning": {"effort": "none"}}
    with served.openai.responses.stream(text_format=Pet, **quick) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Pet)
    tools = [*TOOLS, {"type": "function", "name": "ring", "parameters": None, "strict": None}]
    ring = {"type": "function", "name": "ring"}
    for choice in (ring, {"type": "allowed_tools", "mode": "required", "tools": [ring]}):
        response = served.openai.responses.create(tools=tools, tool_choice=choice, parallel_tool_calls=False, **quick)
        assert [(item.name, item.arguments) for item in response.output] == [("ring", "{}")]


def test_instructions_join_a_developers_message_and_are_not_inherited(served):
    served.script("Yes.")
    first = create(served, False, instructions="A", input=[{"role": "developer", "content": "B"}, *HI])
    assert texts(served.requests[-1]) == [("system", ["A", "B"]), ("user", ["Hi"])]
    create(served, False, input="More", previous_response_id=first.id)
    assert texts(served.requests[-1]) == [
        ("system", ["B"]),
        ("user", ["Hi"]),
        ("assistant", ["Yes."]),
        ("user", ["More"]),
    ]


def test_the_store_is_bounded_and_keeps_what_is_in_use(served, monkeypatch):
    responses = served.openai.responses

    def stored(*candidates):
        return [served.http.get(f"/v1/responses/{response.id}").status_code == 200 for response in candidates]

    monkeypatch.setattr(store, "MAX_RESPONSES", 2)
    first, second, unkept = (responses.create(input="Hi", store=keep, **SHORT) for keep in (True, True, False))
    assert responses.retrieve(first.id) == first
    third = responses.create(input="Hi", previous_response_id=first.id, **SHORT)
    assert stored(first, second, third, unkept) == [True, False, True, False]
    responses.delete(first.id)
    assert responses.create(input="Hi", previous_response_id=third.id, **SHORT).previous_response_id == third.id
    with pytest.raises(openai.NotFoundError, match="Send the whole conversation") as caught:
        responses.create(input="Hi", previous_response_id=first.id, **SHORT)
    assert caught.value.code == "previous_response_not_found"

    monkeypatch.setattr(store, "MAX_RESPONSES", 100)
    monkeypatch.setattr(store, "MAX_BYTES", 10_000)
    made = [responses.create(input="Hi", metadata={"a": "x" * size}, **SHORT) for size in (5000, 5000, 10_000)]
    assert stored(*made) == [False, True, False]


def test_refusals_name_their_cause(served):
    image = {"type": "input_image", "file_id": "file-1"}
    for fields, status, message in [
        ({"tools": [*TOOLS, {"type": "web_search"}]}, 400, "tools[1] has the type 'web_search'"),
        ({"tool_choice": {"type": "file_search"}}, 400, "'file_search'"),
        ({"input": [{"type": "web_search_call", "id": "a"}]}, 400, "'web_search_call'"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, 400, "'input_file'"),
        ({"input": [{"role": "user", "content": [image]}]}, 400, "keeps no files"),
        ({"input": [{"id": "msg_1"}]}, 404, "'msg_1'"),
        ({"tools": [TOOLS[0] | {"parameters": json.loads('{"a":' * 300 + "1" + "}" * 300)}]}, 400, "nested"),
        ({"tools": [TOOLS[0] | {"parameters": {"a": float("nan")}}]}, 400, "cannot repeat"),
        ({"tool_choice": {"type": "allowed_tools", "mode": 1}}, 400, "tool_choice.mode: "),
        ({"input": []}, 400, "input is empty"),
        ({"text": {"format": {"type": "json_schema"}}}, 400, "no schema"),
        ({"include": ["message.output_text.logprobs"]}, 400, "no logprobs"),
        ({"background": True}, 400, "background"),
        ({"truncation": "auto"}, 400, "truncation"),
        ({"conversation": "conv_1"}, 400, "conversation"),
        ({"n": 2}, 400, "n: "),
        ({"model": "other"}, 404, "'other'"),
    ]:
        body = json.dumps({"input": "Hi", "stream": True} | fields)
        reply = served.http.post("/v1/responses", content=body, headers={"Content-Type": "application/json"})
        assert (reply.status_code, message in reply.json()["error"]["message"]) == (status, True), reply.text


def test_a_failure_in_mid_stream_is_an_event(served):
    inject(served.handle, lambda plan: 1 / 0)
    with pytest.raises(openai.APIError, match="ZeroDivisionError"):
        create(served, True, input="Hi")
    last = served.http.post("/v1/responses", json={"input": "Hi", "stream": True}).text.splitlines()[-2]
    failed = openai.types.responses.ResponseFailedEvent.model_validate_json(last.removeprefix("data: "))
    assert served.http.get(f"/v1/responses/{failed.response.id}").status_code == 404
