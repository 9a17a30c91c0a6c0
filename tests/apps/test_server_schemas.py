"""A reply that breaks its schema, by a rule that no grammar can hold, fails on every server."""

import asyncio
import json

import anthropic
import gradio
import openai
import pytest
import server_support
from server_support import HI
from starlette.testclient import TestClient

from sideloop._chat.service import ChatService
from sideloop.gradio import chat_fn
from sideloop_apps.services import fastapi_app, flask_app

serving, thinker, served = server_support.serving, server_support.thinker, server_support.served

TWO_ONES = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2}
IMPOSSIBLE = TWO_ONES | {"uniqueItems": True}


def answer_request(route, schema):
    if route == "responses":
        return {"input": "Hi", "text": {"format": {"type": "json_schema", "name": "ones", "schema": schema}}}
    if route == "messages":
        return {"messages": HI, "output_config": {"format": {"type": "json_schema", "schema": schema}}}
    prompt = {"prompt": "Hi"} if route == "completions" else {"messages": HI}
    return prompt | {"n": 2, "response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def call_request(route, schema):
    parameters = {"type": "object", "properties": {"a": schema}, "required": ["a"], "additionalProperties": False}
    if route == "messages":
        tool = {"name": "f", "input_schema": parameters}
        return {"messages": HI, "tools": [tool], "tool_choice": {"type": "tool", "name": "f"}}
    function = {"name": "f", "parameters": parameters}
    if route == "responses":
        choice = {"type": "function", "name": "f"}
        return {"input": "Hi", "tools": [choice | function], "tool_choice": choice, "reasoning": {"effort": "none"}}
    choice = {"type": "function", "function": {"name": "f"}}
    tools = [{"type": "function", "function": function}]
    return {"messages": HI, "tools": tools, "tool_choice": choice, "reasoning_effort": "none", "n": 2}


CLEAN_ENDS = ['"finish_reason":"', '"stop_reason":"', "response.completed", '"status":"completed"']
CHATS = ["chat/completions", "responses", "messages"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "make"),
    [*((route, answer_request) for route in ["completions", *CHATS]), *((route, call_request) for route in CHATS)],
)
def test_each_protocol_reports_an_error_and_no_clean_end(served, route, make, stream):
    settings = {"stream": stream, "max_tokens": 200, "temperature": 1, "seed": 1}
    if route != "completions":
        settings["chat_template_kwargs"] = {"enable_thinking": False}
    good, bad = (served.http.post(f"/v1/{route}", json=make(route, s) | settings) for s in (TWO_ONES, IMPOSSIBLE))
    assert (good.status_code, any(end in good.text for end in CLEAN_ENDS)) == (200, True), good.text
    assert (bad.status_code, "uniqueItems" in bad.text) == (200 if stream else 500, True), bad.text
    assert not [end for end in CLEAN_ENDS if end in bad.text]
    assert stream or bad.headers["x-should-retry"] == "false"


def test_the_official_clients_raise_in_mid_stream(served):
    settings = {"model": "tiny", "stream": True}
    with pytest.raises(openai.APIError, match="uniqueItems") as caught:
        list(
            served.openai.chat.completions.create(
                **answer_request("chat", IMPOSSIBLE), reasoning_effort="none", **settings
            )
        )
    assert caught.value.code == "invalid_output"
    with pytest.raises(openai.APIError, match="uniqueItems"):
        list(
            served.openai.responses.create(
                **answer_request("responses", IMPOSSIBLE), reasoning={"effort": "none"}, **settings
            )
        )
    with pytest.raises(anthropic.APIError, match="uniqueItems"):
        list(served.anthropic.messages.create(**answer_request("messages", IMPOSSIBLE), max_tokens=50, **settings))


def test_the_services_report_an_error(tiny, tiny_folder):
    body = {"prompt": "Hi", "json_schema": IMPOSSIBLE}
    with TestClient(fastapi_app.create_app(tiny_folder)) as fastapi_client:
        for client in (flask_app.create_app(tiny).test_client(), fastapi_client):
            whole, streamed = client.post("/generate", json=body), client.post("/stream", json=body)
            assert (whole.status_code, "uniqueItems" in json.loads(whole.text)["error"]) == (500, True)
            assert "uniqueItems" in json.loads(streamed.text.rpartition("data: ")[2])["error"]
            assert "finish_reason" not in streamed.text


def test_the_page_and_chat_fn_show_an_error(tiny):
    async def main():
        with pytest.raises(gradio.Error, match="uniqueItems"):
            async for _ in chat_fn(tiny, json_schema=IMPOSSIBLE)("Hi", []):
                pass
        service, reply = ChatService(tiny, "", {"json_schema": IMPOSSIBLE}), {"done": False}
        asked = await service.answer("ask", {"turns": [{"text": "Hi", "files": []}], "settings": {}})
        while not reply["done"]:
            ((_, _, reply),) = (await service.answer("poll", {"id": asked["id"], "version": None}))["patches"]
        assert "uniqueItems" in reply["error"]

    asyncio.run(main())
