"""The Flask, FastAPI and gRPC services, as real servers on loopback."""

import contextlib
import http.client
import json
import os
import signal
import subprocess
import sys
import threading

import grpc
import pytest

import sideloop
from sideloop.hosting import Access, Caller
from sideloop_apps.services import fastapi_app, flask_app, grpc_server, wire
from sideloop_apps.services.grpc_client import messages, services
from support import DEADLINE, ENDLESS, SMOL, Gate, eventually, in_threads, is_idle, running_app, serving, slow
from tiny_lora import adapt

OPTIONS = {"max_num_seqs": 1, "max_num_batched_tokens": 16}


def post(port, route, body, headers=None):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=DEADLINE)
    connection.request("POST", route, json.dumps(body) if isinstance(body, dict) else body, headers or {})
    return connection


def answer(port, route, body, headers=None):
    with contextlib.closing(post(port, route, body, headers)) as connection:
        response = connection.getresponse()
        content = response.read().decode()
    if route == "/generate" or response.status != 200:
        return response.status, json.loads(content)
    return 200, [json.loads(line.removeprefix("data: ")) for line in content.splitlines() if line.startswith("data: ")]


def text_from(port, route, prompt, **settings):
    status, content = answer(port, route, {"prompt": prompt, **settings})
    assert status == 200
    return content["text"] if route == "/generate" else "".join(event.get("text", "") for event in content)


@pytest.fixture(params=["flask", "fastapi", "fastapi with middleware"])
def web(request, tiny_folder, load):
    """A running server's handle and port."""
    if request.param == "flask":
        handle = load(tiny_folder, **OPTIONS)
        server = flask_app.create_server(handle, "127.0.0.1", 0)
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield handle, server.port
        server.shutdown()
        thread.join(DEADLINE)
        assert not thread.is_alive()
    else:
        app = fastapi_app.create_app(tiny_folder, **OPTIONS)
        if "middleware" in request.param:
            app.middleware("http")(lambda request, call_next: call_next(request))
        with running_app(app) as port:
            yield app.state.handle, port


def test_concurrent_clients_get_their_own_answers(web):
    handle, port = web
    settings = {"max_tokens": 30, "temperature": 2, "seed": 1}
    texts = in_threads(lambda i: text_from(port, ["/generate", "/stream"][i % 2], f"Hi {i}", **settings), range(16))
    assert texts == [handle.generate(f"Hi {i}", **settings).text for i in range(16)]
    _, events = answer(port, "/stream", {"prompt": [{"role": "user", "content": "Hi"}], "logit_bias": {"2": 100}})
    assert events == [{"finish_reason": "stop"}]


def test_bad_input_gets_a_4xx_that_names_the_cause(web):
    handle, port = web
    cases = [
        (b"{", 400, "JSON"),
        (b'{"prompt": "\xe9"}', 400, "UTF-8"),
        (b"[" * 100_000, 400, "JSON"),
        (b"[]", 400, "prompt"),
        ({"prompt": ""}, 400, "empty"),
        ({"prompt": "\ud800"}, 400, "surrogate"),
        ({"prompt": "Hi", "temperature": float("nan")}, 400, "temperature"),
        ({"prompt": "Hi", "max_new_tokens": 5}, 400, "max_tokens"),
        ({"prompt": "Hi", "logit_bias": {"x": 1}}, 400, "logit_bias"),
        ({"prompt": "x" * wire.MAX_BODY_BYTES}, 413, "limit"),
    ]
    for route in ("/generate", "/stream"):
        for body, status, cause in cases:
            got, content = answer(port, route, body)
            assert (got, cause in content["error"]) == (status, True), content
    assert answer(port, "/generate", iter([b" " * 2**20] * 8 + [b"{}"]))[0] == 413  # chunked, with no length given
    assert answer(port, "/generate", {"prompt": "Hi", "timeout": 0.01, **ENDLESS})[0] == 504
    assert "timeout" in answer(port, "/stream", {"prompt": "Hi", "timeout": 0.01, **ENDLESS})[1][-1]["error"]
    handle.close()
    assert answer(port, "/generate", {"prompt": "Hi"})[0] == 503


def test_only_a_direct_client_on_loopback_may_name_a_folder(web, tiny_folder, tmp_path):
    handle, port = web
    adapt(tiny_folder, tmp_path)
    handle.load_lora("loaded", tmp_path)
    expected = handle.generate("Hi", max_tokens=9, lora="loaded").text
    assert text_from(port, "/generate", "Hi", max_tokens=9, lora=str(tmp_path)) == expected
    for headers in ({"X-Forwarded-For": "127.0.0.1"}, {"Forwarded": "for=a"}, {"Host": "192.0.2.1"}):

        def ask(lora, headers=headers):
            return answer(port, "/generate", {"prompt": "Hi", "max_tokens": 9, "lora": lora}, headers)

        first, *others = map(ask, [str(tmp_path), str(tiny_folder), "/nowhere", "unknown", ["loaded"], 0])
        assert (first[0], others) == (400, [first] * 5)
        assert ask("loaded")[1]["text"] == expected != ask(False)[1]["text"]


@pytest.mark.parametrize(
    ("peer", "host", "is_local"),
    [
        ("127.0.0.1", "localhost:80", True),
        ("::1", "[::1]", True),
        ("::ffff:127.0.0.1", "127.0.0.1", True),
        ("127.0.0.1", "localhost.example.com", False),
        ("192.0.2.1", "localhost", False),
        ("", "localhost", False),  # a Unix socket, which a proxy is behind
    ],
)
def test_who_is_local(peer, host, is_local):
    assert wire.is_local(Caller(peer, {"host": host})) == is_local
    assert not wire.is_local(Caller(peer, {"host": host, "origin": "https://example.com"}))


def test_only_a_local_client_gets_hidden_states(tiny):
    body = b'{"prompt": "Hi", "max_tokens": 1, "hidden_states": [0]}'
    assert list(tiny.generate(**wire.read_request(tiny, body, Caller("127.0.0.1"), Access())).hidden_states) == [0]
    with pytest.raises(sideloop.InvalidRequestError, match="hidden_states is only for"):
        wire.read_request(tiny, body, Caller("192.0.2.1"), Access())


@pytest.mark.parametrize("error", [ValueError, TypeError])
def test_only_our_own_request_errors_are_the_clients_fault(web, monkeypatch, error):
    def broken(*arguments, **settings):
        raise error("a secret")

    handle, port = web
    assert answer(port, "/generate", {"prompt": "Hi", "self": 1})[0] == 400
    monkeypatch.setattr(handle._host.model().prompts, "encode", broken)
    assert answer(port, "/generate", {"prompt": "Hi"}) == (500, {"error": wire.UNFORESEEN})


def assert_leaving_frees_the_request(handle, connect):
    """`connect(prompt)` starts an endless request, and returns the function that hangs up."""
    for stage in ("queued", "prefill", "reply"):
        with Gate(handle) as gate:
            neighbour = handle.stream([4], priority=-1 if stage == "queued" else 1, **ENDLESS)
            gate.wait()
            hang_up = connect("Hi " * (500 if stage == "prefill" else 1))
            eventually(lambda: handle.stats().running + handle.stats().waiting == 2)
            (mailbox,) = handle._host.loop_thread().engine._unfinished - {neighbour._mailbox}
            gate.step(8)
            assert bool(mailbox.output().token_ids) == (stage == "reply")
            hang_up()
            eventually(mailbox.ending.is_set, f"a cancel at the {stage} stage, with the engine held still")
            neighbour.cancel()
        eventually(lambda: is_idle(handle))


@pytest.mark.parametrize("route", ["/generate", "/stream"])
def test_an_http_client_that_leaves_frees_its_request_and_its_thread(web, route, caplog):
    handle, port = web
    threads = set(threading.enumerate())
    assert_leaving_frees_the_request(handle, lambda prompt: post(port, route, {"prompt": prompt, **ENDLESS}).close)
    eventually(
        lambda: all(t in threads or t.name.startswith(("sideloop", "AnyIO worker")) for t in threading.enumerate())
    )
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


@contextlib.contextmanager
def grpc_stub(handle, max_calls):
    server, address = grpc_server.start_server(handle, "127.0.0.1", 0, max_calls)
    with grpc.insecure_channel(address) as channel:
        yield services.GenerationStub(channel)
    server.stop(None).wait()


def test_grpc_serves_many_callers_and_names_bad_input(tiny):
    def ask(i):
        request = messages.GenerateRequest(prompt=f"Hi {i}", max_tokens=20, temperature=2, seed=0, stop=["zz"])
        *pieces, last = stub.Stream(request)
        reply = stub.Generate(request)
        assert ("".join(piece.text for piece in pieces), last.finish_reason) == (reply.text, reply.finish_reason)
        return reply.text

    with grpc_stub(tiny, max_calls=64) as stub:
        expected = [tiny.generate(f"Hi {i}", max_tokens=20, temperature=2, seed=0, stop="zz").text for i in range(16)]
        assert in_threads(ask, range(16)) == expected
        for fields, cause in (
            ({}, "empty"),
            ({"prompt": "Hi", "max_tokens": 0}, "max_tokens"),
            ({"prompt": " " * 2**22}, "too long"),
        ):
            for call in (stub.Generate, lambda request: list(stub.Stream(request))):
                with pytest.raises(grpc.RpcError) as caught:
                    call(messages.GenerateRequest(**fields))
                assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
                assert cause in caught.value.details()
        with pytest.raises(grpc.RpcError, match="larger than max"):
            stub.Generate(messages.GenerateRequest(prompt="x" * wire.MAX_BODY_BYTES))


@pytest.mark.parametrize("method", ["Generate", "Stream"])
def test_a_grpc_client_that_leaves_frees_its_request_and_its_thread(tiny_folder, load, method):
    handle = load(tiny_folder, **OPTIONS)
    with grpc_stub(handle, max_calls=2) as stub:  # three stages would run out of threads if one were kept
        call = stub.Generate.future if method == "Generate" else stub.Stream
        assert_leaving_frees_the_request(
            handle, lambda prompt: call(messages.GenerateRequest(prompt=prompt, **ENDLESS)).cancel
        )


@pytest.mark.skipif(os.name != "posix", reason="sends SIGINT")
@pytest.mark.parametrize("service", ["flask", "fastapi", "grpc"])
@pytest.mark.slow
def test_each_command_serves_a_real_model_and_stops_on_ctrl_c(smol, service, tmp_path):
    question, log = "What is the capital of France?", tmp_path / "log"
    command = [sys.executable, "-m", "sideloop_apps", service, SMOL, "--port", 0]
    with serving(command, r"127\.0\.0\.1:(\d+)", log) as (process, address):
        if service == "grpc":
            client = [sys.executable, "-m", "sideloop_apps.services.grpc_client", question, address[0]]
            text = subprocess.check_output(client, text=True, timeout=DEADLINE).removesuffix("\n")
        else:
            text = text_from(int(address[1]), "/stream", question)
        assert text == smol.generate(question).text
        with contextlib.ExitStack() as in_flight:
            if service != "grpc":
                connection = post(int(address[1]), "/stream", {"prompt": question, **ENDLESS})
                in_flight.enter_context(connection.getresponse()).readline()
            process.send_signal(signal.SIGINT)
            assert process.wait(DEADLINE) in (0, 130)
    assert "Traceback" not in log.read_text()


@pytest.mark.skipif(os.name != "posix", reason="gunicorn needs fork")
@pytest.mark.parametrize("flags", ["--preload --threads 4 --workers 2", slow("-k gevent"), slow("--preload -k gevent")])
def test_gunicorn(tiny, tiny_folder, tmp_path, flags):
    (tmp_path / "service.py").write_text(
        "import sideloop\nfrom sideloop_apps.services.flask_app import create_app\n"
        f"app = create_app(sideloop.load({str(tiny_folder)!r}))\n"
    )
    command = [sys.executable, "-m", "gunicorn", "--bind", "127.0.0.1:0", *flags.split(), "service:app"]
    with serving(command, r"127\.0\.0\.1:(\d+)", tmp_path / "log", cwd=tmp_path) as (_, address):
        port = int(address[1])
        with contextlib.closing(post(port, "/generate", {"prompt": "Hi", **ENDLESS})):  # others finish meanwhile
            texts = in_threads(lambda i: text_from(port, "/stream", f"Hi {i}", max_tokens=9), range(8))
    assert texts == [tiny.generate(f"Hi {i}", max_tokens=9).text for i in range(8)]
