"""The server's completions and embeddings, through the official client, and `sideloop bench`."""

import contextlib
import json
import signal
import sys

import httpx
import numpy as np
import openai
import pydantic
import pytest
from prometheus_client.parser import text_string_to_metric_families
from test_services import post

import tiny_tools
from sideloop_apps import cli
from sideloop_apps.server import bodies, create_app, embeddings
from sideloop_apps.server.messages import body as messages_body
from sideloop_apps.server.responses import body as responses_body
from support import DEADLINE, ENDLESS, Gate, eventually, force, inject, is_idle, running_app, serving
from tiny_lora import adapt
from tiny_tools import LAMP, OSLO, Pet

serve = tiny_tools.serve

HI = [{"role": "user", "content": "Hi"}]
SHORT = {"model": "tiny", "max_tokens": 9}


@pytest.fixture
def connect():
    with contextlib.ExitStack() as stack:

        def connect(handle, middleware=False, **options):
            app = create_app(handle, served_model_name="tiny", **options)
            if middleware:
                app.middleware("http")(lambda request, call_next: call_next(request))
            url = f"http://127.0.0.1:{stack.enter_context(running_app(app))}/v1"
            return stack.enter_context(openai.OpenAI(base_url=url, api_key="key", max_retries=0, timeout=DEADLINE))

        yield connect


@pytest.fixture
def client(tiny, connect):
    return connect(tiny)


def test_chat_whole_and_streamed(tiny, client):
    settings = {"n": 2, "seed": 1, "max_completion_tokens": 9, "logprobs": True, "top_logprobs": 2}
    settings |= {"model": "tiny", "messages": [{"role": "developer", "content": "Be brief."}, *HI]}
    settings["extra_body"] = {"ignore_eos": True, "top_k": 50}
    expected = tiny.generate(HI, system="Be brief.", n=2, seed=1, max_tokens=9, ignore_eos=True, top_k=50, logprobs=2)
    whole = client.chat.completions.create(**settings)
    *chunks, last = client.chat.completions.create(**settings, stream=True, stream_options={"include_usage": True})
    for choice, completion in zip(whole.choices, expected.outputs, strict=True):
        pieces = [piece for chunk in chunks for piece in chunk.choices if piece.index == choice.index]
        assert choice.message.content == "".join(piece.delta.content or "" for piece in pieces) == completion.text
        assert (pieces[0].delta.role, [p.finish_reason for p in pieces if p.finish_reason]) == ("assistant", ["length"])
        assert choice.logprobs.content == [entry for piece in pieces for entry in piece.logprobs.content]
        assert sum(entry.logprob for entry in choice.logprobs.content) == pytest.approx(completion.cumulative_logprob)
        assert {len(entry.top_logprobs) for entry in choice.logprobs.content} == {2}
    for usage in (whole.usage, last.usage):
        assert (usage.prompt_tokens, usage.completion_tokens) == (len(expected.prompt_token_ids), 18)


@pytest.mark.filterwarnings("ignore:deprecated")  # the client's view of this route
def test_completions_with_echo_and_token_prompts(tiny, client):
    prompts = [tiny.tokenizer.encode(text) for text in ("The quick", "Why")]
    expected = [tiny.generate(prompt, max_tokens=9, logprobs=1, prompt_logprobs=1) for prompt in prompts]
    assert client.completions.create(prompt="The quick", **SHORT).choices[0].text == expected[0].text
    assert (
        client.completions.create(
            model="tiny", prompt=prompts[0], extra_body={"ignore_eos": True}
        ).usage.completion_tokens
        == 16
    )
    whole = client.completions.create(prompt=prompts, echo=True, logprobs=1, **SHORT)
    pieces = [
        c.choices[0] for c in client.completions.create(prompt=prompts, echo=True, logprobs=1, stream=True, **SHORT)
    ]
    for choice, prompt, output in zip(whole.choices, prompts, expected, strict=True):
        own = [piece for piece in pieces if piece.index == choice.index]
        assert choice.text == "".join(piece.text for piece in own) == tiny.tokenizer.decode(prompt) + output.text
        steps = zip(prompt + output.token_ids, output.prompt_logprobs + output.logprobs, strict=True)
        assert choice.logprobs.token_logprobs == [step and step[token].logprob for token, step in steps]
        assert choice.logprobs.text_offset == [offset for piece in own for offset in piece.logprobs.text_offset]
    scored = client.completions.create(model="tiny", prompt="The quick", echo=True, logprobs=0, max_tokens=0)
    assert scored.choices[0].logprobs.text_offset[:2] == [0, 0]  # BOS is not in the text
    assert (scored.choices[0].text, scored.usage.completion_tokens) == ("The quick", 0)
    assert scored.choices[0].logprobs.token_logprobs == whole.choices[0].logprobs.token_logprobs[: len(prompts[0])]


def test_embeddings_response_format_health_and_metrics(tiny, client):
    for form in (openai.omit, "float"):
        reply = client.embeddings.create(model="tiny", input=["a", "the dog"], encoding_format=form)
        np.testing.assert_array_equal(
            [row.embedding for row in reply.data], tiny.embed(["a", "the dog"], normalize=True)
        )
    assert isinstance(
        client.chat.completions.parse(model="tiny", messages=HI, response_format=Pet).choices[0].message.parsed, Pet
    )
    reply = client.chat.completions.create(messages=HI, extra_body={"guided_choice": ["x"], "functions": None}, **SHORT)
    assert reply.choices[0].message.content == "x"
    assert httpx.get(str(client.base_url.join("/health"))).status_code == 200
    families = text_string_to_metric_families(httpx.get(str(client.base_url.join("/metrics"))).text)
    samples = {sample.name: sample.value for family in families for sample in family.samples}
    assert samples["sideloop_generation_tokens_total"] == tiny.stats().generated_tokens
    assert samples["sideloop_time_to_first_token_seconds_count"] == 2


def test_embeddings_take_ids_from_openais_client_only_if_they_are_the_models(tiny, client, monkeypatch):
    ids, expected = [[5, 6, 7]], tiny.embed([[5, 6, 7]], normalize=True)[0].tolist()
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        client.embeddings.create(model="tiny", input=ids)  # as LangChain sends them, and all in range
    assert (
        client.embeddings.create(model="tiny", input=ids, extra_body={"own_token_ids": True}).data[0].embedding
        == expected
    )
    assert httpx.post(f"{client.base_url}embeddings", json={"input": ids}).json()["data"][0]["embedding"] == expected
    monkeypatch.setattr(embeddings, "_OPENAI_IDS", tiny.tokenizer.encode("Hello, world", add_special_tokens=False))
    assert client.embeddings.create(model="tiny", input=ids).data[0].embedding == expected


def test_tools_there_and_back(serve, connect):
    handle = serve("hermes")
    client, weather = connect(handle), {"name": "weather", "parameters": {"type": "object"}}
    settings = {"model": "tiny", "tools": [{"type": "function", "function": tool} for tool in (weather, LAMP)]}
    forced = client.chat.completions.create(
        messages=HI,
        tool_choice={"type": "function", "function": {"name": "lamp"}},
        logit_bias={str(handle.tokenizer.convert_tokens_to_ids("<think>")): -100},
        **settings,
    )
    assert list(json.loads(forced.choices[0].message.tool_calls[0].function.arguments)) == ["on"]

    force(handle, handle.tokenizer.encode(f"<think>hm</think><tool_call>{OSLO}</tool_call>", add_special_tokens=False))
    (choice,) = client.chat.completions.create(messages=HI, **settings).choices
    assert (choice.finish_reason, choice.message.content, choice.message.reasoning) == ("tool_calls", None, "hm")
    answer = {"role": "tool", "content": "rain", "tool_call_id": choice.message.tool_calls[0].id}
    chunks = list(client.chat.completions.create(messages=[*HI, choice.message, answer], stream=True, **settings))
    first, *rest = calls = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert (first.function.name, {call.index for call in calls}) == ("weather", {0})
    assert not any(call.id or call.function.name for call in rest)
    assert json.loads("".join(call.function.arguments for call in calls)) == json.loads(OSLO)["arguments"]


def test_adapters_are_models_and_a_client_names_no_path(tiny_folder, tmp_path, load, connect):
    client = connect(handle := load(tiny_folder))
    adapt(tiny_folder, tmp_path)
    handle.load_lora("org/a", tmp_path)
    assert [model.id for model in client.models.list()] == ["tiny", client.models.retrieve("org/a").id]
    reply = client.chat.completions.create(model="org/a", messages=HI, max_tokens=9)
    assert (
        reply.choices[0].message.content
        == handle.generate(HI, max_tokens=9, lora="org/a").text
        != handle.generate(HI, max_tokens=9).text
    )
    for path in (tmp_path, tiny_folder):
        with pytest.raises(openai.NotFoundError):
            client.chat.completions.create(model=str(path), messages=HI)
        with pytest.raises(openai.BadRequestError, match="lora"):
            client.chat.completions.create(messages=HI, extra_body={"lora": str(path)}, **SHORT)


def test_any_line_reader_splits_the_events_rightly(tiny_folder, load, connect):
    handle, text = load(tiny_folder), "a\u2028b\x85\r\n\ndata: [DONE]\x0b\x1c日🙂"
    force(handle, handle.tokenizer.encode(text, add_special_tokens=False))
    body = httpx.post(f"{connect(handle).base_url}chat/completions", json={"messages": HI, "stream": True}).text
    *events, last = [line.removeprefix("data: ") for line in body.splitlines() if line]
    assert ("".join(json.loads(e)["choices"][0]["delta"].get("content", "") for e in events), last) == (text, "[DONE]")


@pytest.mark.parametrize("stream", [False, True])
def test_errors_have_openais_shape_and_come_before_any_event(tiny_folder, load, connect, stream):
    def refused(kind, message, **changes):
        with pytest.raises(kind, match=message) as caught:
            client.chat.completions.create(**SHORT | {"messages": HI, "stream": stream} | changes)
        assert set(caught.value.body) == {"message", "type", "param", "code"}

    client = connect(handle := load(tiny_folder, max_queued_requests=1, max_model_len=99), api_key="key")
    refused(openai.BadRequestError, "temperature", temperature=-1)
    refused(openai.BadRequestError, "temperature", temperature="hot")
    refused(openai.BadRequestError, "too long", messages=[{"role": "user", "content": "word " * 200}])
    refused(openai.BadRequestError, "reads only text", messages=[{"role": "user", "content": [{"type": "image_url"}]}])
    lamp = {"type": "function", "function": LAMP}
    refused(openai.BadRequestError, "ignores 'tools'", tools=[lamp], tool_choice="required")
    refused(openai.BadRequestError, "tools.1. has the type 'web_search'", tools=[lamp, {"type": "web_search"}])
    refused(openai.AuthenticationError, "API key", extra_headers={"Authorization": "Bearer other"})
    refused(openai.APIStatusError, "413", messages=[{"role": "user", "content": "x" * 2**23}])
    with pytest.raises(openai.APIError if stream else openai.BadRequestError, match="rule out every token"):
        clash = {"guided_regex": "ab", "allowed_token_ids": handle.tokenizer.encode("a")[1:]}
        list(client.chat.completions.create(messages=HI, stream=stream, extra_body=clash, **SHORT))
    with Gate(handle), handle.stream("Hi"):
        refused(openai.RateLimitError, "unfinished")
    for content in (
        b"{",
        b"[]",
        b"\xff",
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "a", "\\ud800": 1}',
        b'{"prompt": "a", "temperature": NaN}',
        b"[" * 10**5,
    ):
        headers = {"Authorization": "Bearer key", "Content-Type": "application/json"}
        response = httpx.post(f"{client.base_url}completions", content=content, headers=headers)
        assert (response.status_code, response.json()["error"]["type"]) == (400, "invalid_request_error")

    inject(handle, lambda plan: 1 / 0)
    with pytest.raises(openai.APIError, match="ZeroDivisionError"):
        list(client.chat.completions.create(messages=HI, stream=stream, **SHORT))
    handle.close()
    refused(openai.InternalServerError, "503")
    assert httpx.get(str(client.base_url.join("/health"))).status_code == 503


@pytest.mark.parametrize("middleware", [False, True])
def test_a_disconnect_frees_the_request(tiny_folder, load, connect, middleware, caplog):
    handle = load(tiny_folder)
    port = connect(handle, middleware).base_url.port
    bodies = [("chat/completions", {"messages": HI, **ENDLESS}), ("completions", {"prompt": ["a", "b"], **ENDLESS})]
    bodies += [("responses", {"input": "Hi", **ENDLESS}), ("messages", {"messages": HI, **ENDLESS})]
    for route, body in [
        *bodies,
        *((r, b | {"stream": True}) for r, b in bodies),
        ("embeddings", {"input": [[5] * 10**5] * 2}),
    ]:
        with contextlib.closing(post(port, f"/v1/{route}", body, {"Content-Type": "application/json"})):
            eventually(lambda: handle.stats().running)
        eventually(lambda: is_idle(handle))
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


@pytest.mark.slow
def test_the_command_and_the_bench(tiny_folder, tmp_path, capsys):
    adapt(tiny_folder, tmp_path / "adapter")
    flags = "--port 0 --dtype float32 --max-model-len 400 --max-num-seqs 8 --max-num-batched-tokens 64 --block-size 8"
    flags += " --gpu-memory-utilization 0.01 --tensor-parallel-size 1 --pipeline-parallel-size 1"
    flags += ' --served-model-name m --api-key k --allowed-origins http://a.test ["http://b.test"]'
    command = [
        sys.executable,
        "-m",
        "sideloop_apps",
        "serve",
        tiny_folder,
        *flags.split(),
        "--lora-modules",
        f"a={tmp_path}/adapter",
    ]
    job = ["bench", "--num-prompts=6", "--input-len=5", "--output-len=7", "--json"]
    with serving(command, r"running on (http://127\.0\.0\.1:\d+)", tmp_path / "log") as (process, match):
        for origin in ("http://a.test", "http://b.test"):
            assert httpx.get(f"{match[1]}/health", headers={"Origin": origin}).headers["access-control-allow-origin"]
        remote = ["--url", match[1], "--api-key=k"]
        for target in (
            [*remote, "--request-rate=50"],
            ["a", *remote, "--chat"],
            [str(tiny_folder), "--max-concurrency=2"],
        ):
            assert cli.main([*job, *target]) == 0
            result = json.loads(capsys.readouterr().out)
            assert result["output_tokens_per_second"] * result["seconds"] == pytest.approx(6 * 7)
            assert (
                0
                < result["milliseconds"]["time_to_first_token"]["median"]
                <= result["milliseconds"]["time_to_first_token"]["p99"]
            )
        assert cli.main([*job[:-1], *remote]) == 0
        assert "time per output token" in capsys.readouterr().out
        assert cli.main([*job, "--url", match[1]]) == 1
        assert "status 401" in capsys.readouterr().err
        process.send_signal(signal.SIGINT)
        process.wait(DEADLINE)
    assert "Traceback" not in (tmp_path / "log").read_text()


def ask(client, route, **body):
    response = httpx.post(f"{client.base_url}{route}", json=body, timeout=DEADLINE)
    return response.status_code, response.json()


@pytest.mark.parametrize(
    "fields",
    [
        {"top_p": 0, "temperature": 2},
        {"temperature": 0, "n": 2},
        {"stop": ""},
        {"stop": ["", "zzz"]},
        {"reasoning_effort": "default"},
        {"reasoning_effort": "low", "verbosity": "low", "prediction": {"type": "content", "content": "a"}},
        {"tools": [{"type": "function", "function": LAMP}], "tool_choice": "none"},
        {
            "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": []}},
            "tools": [{"function": LAMP}],
        },
        {"keep_alive": "5m", "cache_prompt": True, "prompt_cache_retention": "24h", "user": "a", "store": False},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_what_openai_takes_and_hints_leave_the_reply_as_it_is(tiny, client, fields):
    status, reply = ask(client, "chat/completions", messages=HI, **SHORT, **fields)
    assert status == 200, reply
    assert {choice["message"]["content"] for choice in reply["choices"]} == {tiny.generate(HI, max_tokens=9).text}


def test_a_tools_result_may_be_null_or_a_dict(tiny, client):
    messages = [*HI, {"role": "assistant"}, {"role": "tool", "content": None}, {"role": "tool", "content": {"a": 1}}]
    reply = ask(client, "chat/completions", messages=messages, **SHORT)[1]
    assert reply["usage"]["prompt_tokens"] == len(tiny.generate(messages, max_tokens=1).prompt_token_ids)


def test_a_near_miss_and_bad_json_are_explained(client):
    error = ask(client, "chat/completions", messages=HI, temprature=1)[1]["error"]
    assert (error["param"], error["message"].endswith("Did you mean 'temperature'?")) == ("temprature", True)
    headers = {"Content-Type": "application/json"}
    assert "line 2 column 5" in httpx.post(f"{client.base_url}completions", content=b'{\n"a" 1}', headers=headers).text
    marked = b'\xef\xbb\xbf{"prompt": "a"}'
    assert httpx.post(f"{client.base_url}completions", content=marked, headers=headers).status_code == 200


def test_no_list_of_any_route_is_read_past_its_limit_or_its_first_wrong_item():
    def lists(schema):
        if isinstance(schema, dict):
            yield from [schema] * (schema.get("type") == "list")
        for part in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list | tuple) else ():
            yield from lists(part)

    models = (bodies.Chat, bodies.Completion, bodies.Embedding, bodies.Tokenize, bodies.Detokenize)
    models += (responses_body.Create, messages_body.Create)
    found = [part for model in models for part in lists(model.__pydantic_core_schema__)]
    assert len(found) > 20
    assert all(part.get("fail_fast") for part in found)
    for flood in ({"logit_bias": dict.fromkeys(map(str, range(1000)), "x")}, dict.fromkeys(map(str, range(1000)), 1)):
        with pytest.raises(pydantic.ValidationError) as caught:
            bodies.Chat.model_validate({"messages": HI, **flood})
        assert caught.value.error_count() == 1


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        ("chat/completions", lambda: {"messages": [1] * 500_000}, "messages: It has 500,000 entries"),
        ("chat/completions", lambda: {"messages": [{"role": "user", "content": [1] * 10**5}]}, "content: It has"),
        ("chat/completions", lambda: {"messages": HI, "tools": [1] * 10**5}, "tools: It has"),
        ("completions", lambda: {"prompt": ["a"] * 3000}, "prompt: It has 3,000 entries"),
        ("completions", lambda: {"prompt": "a", "stop": [1] * 10**5}, "stop: It has"),
        ("embeddings", lambda: {"input": [[1]] * 3000}, "input: It has 3,000 entries"),
        ("embeddings", lambda: {"input": [[1], [1, "a"]]}, "input.1.1: "),
        ("responses", lambda: {"input": [1] * 10**5}, "input: It has"),
        (
            "messages",
            lambda: {"messages": [{"role": "user", "content": [1] * 10**5}], **SHORT},
            "30,000 parts",
        ),
        ("embeddings", lambda: {"input": [[5], [5, 9906]]}, "check_embedding_ctx_length=False"),
        ("embeddings", lambda: {"input": "a", "dimensions": 3}, "must be 48"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_list(client, route, body, message):
    status, reply = ask(client, route, **body())
    assert (status, message in reply["error"]["message"]) == (400, True), reply


def test_a_value_error_of_any_other_kind_is_the_servers_fault(tiny_folder, load, connect, monkeypatch):
    client = connect(handle := load(tiny_folder))
    inject(handle, lambda plan: int("x"))
    assert ask(client, "completions", prompt="a")[0] == 500
    monkeypatch.setattr(handle._host.model().prompts, "encode", lambda *arguments, **settings: int("x"))
    status, reply = ask(client, "completions", prompt="a")
    assert (status, reply["error"]["type"]) == (500, "server_error")
