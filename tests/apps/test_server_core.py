"""What the server's protocols share, the tokenizer's routes, CORS, and serving in the background."""

import asyncio
import contextlib
import json
import logging
import signal

import httpx
import pytest
import server_support
from server_support import HI, WEATHER, call_text
from test_services import post

import sideloop
from sideloop_apps.server import create_app, start
from support import ENDLESS, Gate, eventually, is_idle, our_threads
from tiny_vision import TinyVision, data_url, disc

serving, served, thinker = server_support.serving, server_support.served, server_support.thinker

TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER}}]


def test_a_calls_arguments_are_sent_before_it_is_whole(served):
    served.script(call_text("Oslo" + "\x7e" * 40))
    with Gate(served.handle) as gate:
        chunks = served.openai.chat.completions.create(model="tiny", messages=HI, tools=TOOLS, stream=True)
        gate.wait()
        gate.step(len(served.handle.tokenizer.encode(call_text("Oslo"))))
        fragments = (call.function.arguments for c in chunks for call in c.choices[0].delta.tool_calls or ())
        early = ""
        while "Oslo" not in early:
            early += next(fragments)
        assert "}" not in early
    assert json.loads(early + "".join(fragments)) == {"city": "Oslo" + "\x7e" * 40}


@pytest.mark.parametrize(("parallel", "cities"), [(True, ["Oslo", "Rome"]), (False, ["Oslo"])])
def test_each_completion_has_its_own_calls(served, parallel, cities):
    served.script(call_text("Oslo") + call_text("Rome"))
    settings = {"model": "tiny", "messages": HI, "tools": TOOLS, "n": 2, "parallel_tool_calls": parallel}
    with served.openai.chat.completions.stream(**settings) as stream:
        choices = stream.get_final_completion().choices + served.openai.chat.completions.create(**settings).choices
    assert [choice.finish_reason for choice in choices] == ["tool_calls"] * 4
    for choice in choices:
        assert [json.loads(call.function.arguments)["city"] for call in choice.message.tool_calls] == cities


def test_effort_and_earlier_reasoning_reach_the_handle(served):
    def sent(**fields):
        reply = served.http.post("/v1/chat/completions", json={"messages": HI, "max_tokens": 1} | fields)
        assert reply.status_code == 200, reply.text
        return served.requests[-1]

    efforts = {None: None, "none": False, "minimal": "low", "medium": "medium", "xhigh": "high", "max": "high"}
    assert {effort: sent(reasoning_effort=effort)["thinking"] for effort in efforts} == efforts
    assert sent(reasoning_effort="high", chat_template_kwargs={"enable_thinking": False})["thinking"] is None
    assert sent(reasoning_effort="high", chat_template_kwargs={"enable_thinking": True})["thinking"] == "high"
    assert sent(thinking_token_budget=7)["thinking_token_budget"] == 7
    earlier = {"role": "assistant", "content": "a", "reasoning_content": "hm"}
    assert sent(messages=[*HI, earlier, *HI])["messages"][1] == {"role": "assistant", "content": "a", "reasoning": "hm"}


def test_a_plain_model_answers_clients_that_offer_tools_and_ask_for_thinking(tiny, serving, caplog):
    served, short = serving(tiny), {"model": "tiny", "max_tokens": 9}
    chat = served.openai.chat.completions.create(messages=HI, tools=TOOLS, reasoning_effort="high", **short)
    response = served.openai.responses.create(
        model="tiny",
        input="Hi",
        max_output_tokens=9,
        tools=[{"type": "function", "name": "weather"}],
        tool_choice="auto",
        reasoning={"effort": "medium"},
    )
    message = served.anthropic.messages.create(
        messages=HI, tools=[{"name": "weather", "input_schema": WEATHER}], thinking={"type": "adaptive"}, **short
    )
    texts = {chat.choices[0].message.content, response.output_text, message.content[0].text}
    assert texts == {tiny.generate(HI, max_tokens=9).text}
    logged = [record.message for record in caplog.records if record.name == "sideloop.server"]
    assert ["takes no tools" in line for line in logged] == [True, False]


def test_pictures_in_each_protocol_and_never_from_a_path(tmp_path, load, serving):
    served, url = serving(load(TinyVision(tmp_path, "llava").folder)), data_url(disc())
    expected = served.handle.generate("Hi", images=disc(), max_tokens=6)
    disc().save(path := tmp_path / "disc.png")

    def turn(image):
        return [{"role": "user", "content": [image, {"type": "text", "text": "Hi"}]}]

    response = served.openai.responses.create(
        input=turn({"type": "input_image", "image_url": url}), max_output_tokens=6
    )
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    prompt = {"model": "tiny", "messages": turn({"type": "image", "source": source})}
    assert served.anthropic.messages.create(max_tokens=6, **prompt).content[0].text == response.output_text
    assert response.output_text == expected.text
    count = served.anthropic.messages.count_tokens(**prompt).input_tokens
    assert count == response.usage.input_tokens == len(expected.prompt_token_ids)
    for route, body in [
        ("/v1/responses", {"input": turn({"type": "input_image", "image_url": str(path)})}),
        (
            "/v1/messages/count_tokens",
            {"messages": turn({"type": "image", "source": {"type": "url", "url": str(path)}})},
        ),
        ("/tokenize", {"messages": turn({"type": "image", "path": str(path)})}),
    ]:
        assert "local files are not read" in served.http.post(route, json=body).json()["error"]["message"]


def test_the_tokenizers_routes(tiny, serving):
    http, tokenizer = serving(tiny).http, tiny.tokenizer
    info = http.get("/tokenizer_info").json()
    assert (info["eos_token"], info["chat_template"]) == (tokenizer.eos_token, tokenizer.chat_template)
    tokens = tokenizer.encode("The dog 日")
    assert http.post("/tokenize", json={"prompt": "The dog 日", "return_token_strs": True}).json() == {
        "count": len(tokens),
        "max_model_len": tiny.max_model_len,
        "tokens": tokens,
        "token_strs": tokenizer.convert_ids_to_tokens(tokens),
    }
    end = http.post("/tokenize", json={"prompt": info["eos_token"], "add_special_tokens": False}).json()
    assert end["tokens"] == [tokenizer.eos_token_id]
    assert http.post("/detokenize", json={"tokens": tokens[1:]}).json() == {"prompt": "The dog 日"}
    chat = http.post("/tokenize", json={"model": "tiny", "messages": HI}).json()
    assert chat["tokens"] == tiny.generate(HI, max_tokens=1).prompt_token_ids
    for route, body, message in [
        ("/tokenize", {}, "exactly one of"),
        ("/tokenize", {"prompt": "a", "model": "other"}, "not served"),
        ("/tokenize", {"prompt": "\ud800"}, "prompt: "),
        ("/tokenize", {"prompt": "a" * (2**22 + 1)}, "prompt: "),
        ("/tokenize", {"messages": HI, "add_special_tokens": True}, "Drop add_special_tokens"),
        ("/tokenize", {"prompt": "a", "tools": TOOLS}, "pass messages"),
        ("/detokenize", {"tokens": [5, -1]}, "the id -1"),
        ("/detokenize", {"tokens": [2**70]}, "ids run from 0"),
    ]:
        reply = http.post(route, content=json.dumps(body), headers={"Content-Type": "application/json"})
        assert (reply.is_client_error, message in reply.json()["error"]["message"]) == (True, True), reply.text


def test_every_route_has_the_key_check_and_the_size_limit(tiny, serving):
    http = serving(tiny).http
    paths = http.get("/openapi.json").json()["paths"]
    assert len(paths) >= 14
    for path in paths.keys() - {"/health", "/metrics"}:
        for method in paths[path]:
            assert http.request(method, path, headers={"x-api-key": "other"}).status_code == 401
        if "post" in paths[path]:
            assert http.post(path, content=b" " * (2**23 + 1)).status_code == 413


def test_only_allowed_origins_pass_a_preflight(tiny):
    def allowed(server, origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        reply = httpx.options(
            f"{server.url}/v1/messages", headers=headers | {"Access-Control-Request-Headers": "x-api-key"}
        )
        return reply.is_success and reply.headers["access-control-allow-origin"] == origin

    page = "http://localhost:3000"
    with start(tiny) as closed, start(tiny, api_key="key", allowed_origins=page) as opened:
        assert [allowed(closed, page), allowed(opened, page), allowed(opened, f"{page}1")] == [False, True, False]
        refusal = httpx.get(f"{opened.url}/v1/models", headers={"Origin": page})
        assert (refusal.status_code, refusal.headers["access-control-allow-origin"]) == (401, page)
    with pytest.raises(sideloop.SideloopError, match="without a path"):
        create_app(tiny, allowed_origins=[f"{page}/"])


def test_start_leaves_the_process_and_the_handle_as_they_were(tiny, caplog):
    def state():
        return signal.getsignal(signal.SIGINT), logging.getLogger("uvicorn").handlers[:], our_threads()

    async def cell():  # a notebook's has a running loop
        with contextlib.ExitStack() as clients, start(tiny) as server:
            with pytest.raises(sideloop.SideloopError, match=f"port {server.port}"):
                start(tiny, port=server.port)
            for stream in (False, True):
                body = {"input": "Hi", "stream": stream, **ENDLESS}
                clients.callback(post(server.port, "/v1/responses", body, {"Content-Type": "application/json"}).close)
            eventually(lambda: tiny.stats().running == 2)
            server.close()
            eventually(lambda: is_idle(tiny))
        return server

    before = state()
    server = asyncio.run(cell())
    start(tiny, port=server.port).close()  # before it has begun to serve
    assert (state(), "closed" in repr(server)) == (before, True)
    with pytest.raises(httpx.ConnectError):
        httpx.get(f"{server.url}/health")
    assert tiny.generate("Hi", max_tokens=1).finished
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
