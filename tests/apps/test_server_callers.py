"""Whom each server answers, whose prefixes it keeps apart, and when it hangs up. All on loopback."""

import contextlib
import http.client
import json
import os
import secrets
import socket
import threading
import time
from dataclasses import dataclass

import gradio
import grpc
import httpx
import openai
import pytest
import uvicorn
from starlette.testclient import TestClient
from starlette.websockets import WebSocket, WebSocketDisconnect

import sideloop
from chat_page import launched
from sideloop.gradio import chat_fn, chat_interface
from sideloop.hosting import Access, Caller, Guard, RefusedError, timeouts
from sideloop_apps import cli, server
from sideloop_apps.services import fastapi_app, flask_app, grpc_server
from sideloop_apps.services.grpc_client import messages, services
from support import DEADLINE, Gate, eventually, in_threads, is_idle

KINDS = ["server", "flask", "fastapi", "page"]
ELSEWHERE = "127.0.0.2"  # a second address on loopback
PATIENCE = 1.0


def new_secret():
    """Several blocks of tokens that no test has sent."""
    return secrets.token_hex(48)


def client_at(address="127.0.0.1", **options):
    try:
        socket.create_server((address, 0)).close()
    except OSError:
        pytest.skip(f"this system has no {address}")
    return httpx.Client(transport=httpx.HTTPTransport(local_address=address, verify=False), timeout=DEADLINE, **options)


@dataclass
class Site:
    handle: sideloop.Handle
    port: int
    path: str = "/generate"
    front_end: int | None = None

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def body(self, text):
        if self.front_end is None:
            return json.dumps({"prompt": text, "max_tokens": 1}).encode()
        question = {"turns": [{"text": text, "files": []}], "settings": {"max_tokens": 1}}
        call = {"component_id": self.front_end, "fn_name": "call", "session_hash": "one"}
        return json.dumps(call | {"data": {"method": "ask", "argument": question}}).encode()

    def head(self, length):
        fields = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {length}"
        return f"POST {self.path} HTTP/1.1\r\n{fields}\r\n\r\n".encode()

    def ask(self, text="Hi", headers=None, address="127.0.0.1"):
        with client_at(address, headers={"Content-Type": "application/json"} | (headers or {})) as client:
            return client.post(self.url + self.path, content=self.body(text))

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), DEADLINE)


def page_site(handle, blocks, url):
    (front_end,) = (block._id for block in blocks.blocks.values() if isinstance(block, gradio.HTML))
    return Site(handle, httpx.URL(url).port, "/gradio_api/component_server", front_end)


def is_reused(handle, ask, *arguments, **options):
    """Whether a request finds a prefix in the cache, which /metrics and its own latency would tell too."""
    before = handle.stats()
    ask(*arguments, **options)
    eventually(lambda: handle.stats().prompt_tokens > before.prompt_tokens and is_idle(handle))
    return handle.stats().cached_tokens > before.cached_tokens


@pytest.fixture
def serve(tiny, tiny_folder, monkeypatch):
    """Starts each kind of server as its command does."""

    def on_thread(run, stop):
        thread = threading.Thread(target=run)
        thread.start()
        stack.callback(thread.join, DEADLINE)
        stack.callback(stop)

    def serve(kind, **options):
        if kind == "server":
            return Site(tiny, stack.enter_context(server.start(tiny, **options)).port, "/v1/completions")
        if kind == "page":
            page = chat_interface(tiny, **options)
            return page_site(tiny, page, stack.enter_context(launched(page)))
        if kind == "flask":
            werkzeug = flask_app.create_server(tiny, "127.0.0.1", 0, **options)
            on_thread(lambda: werkzeug.serve_forever(0.01), werkzeug.shutdown)
            return Site(tiny, werkzeug.port)
        running, run = [], uvicorn.Server.run
        monkeypatch.setattr(uvicorn.Server, "run", lambda self: (running.append(self), run(self)))
        monkeypatch.setattr(uvicorn.Config, "configure_logging", lambda self: None)
        on_thread(
            lambda: fastapi_app.serve(tiny_folder, "127.0.0.1", 0, **options),
            lambda: setattr(running[0], "should_exit", True),
        )
        eventually(lambda: running and running[0].started)
        return Site(running[0].config.app.state.handle, running[0].servers[0].sockets[0].getsockname()[1])

    with contextlib.ExitStack() as stack:
        yield serve


@pytest.mark.parametrize("kind", KINDS)
def test_it_answers_only_its_own_names_and_pages(serve, kind):
    site = serve(kind, allowed_hosts=["proxy.example"], allowed_origins="https://friend.example")
    before = site.handle.stats().prompt_tokens
    for headers, advice in [
        ({"Host": "other.example:8000", "Origin": "http://other.example:8000"}, "--allowed-hosts other.example"),
        ({"Host": "other.example", "X-Forwarded-Host": "localhost", "X-ProxyContextPath": "/"}, "--allowed-hosts"),
        ({"Origin": "https://other.example", "Content-Type": "text/plain"}, "--allowed-origins https://other.example"),
        ({"Origin": "null"}, "--allowed-origins"),
    ]:
        refusal = site.ask(headers=headers)
        assert (refusal.status_code, advice in refusal.text) == (403, True), refusal.text
    with client_at() as client:
        assert client.get(site.url, headers={"Host": "other.example"}).status_code == 403
    assert site.handle.stats().prompt_tokens == before
    for headers in [{}, {"Origin": site.url}, {"Host": "proxy.example"}, {"Origin": "https://friend.example"}]:
        assert (reply := site.ask(headers=headers)).status_code == 200
        assert '"error"' not in reply.text
    if kind != "page":  # where CORS is Gradio's
        assert reply.headers["access-control-allow-origin"] == "https://friend.example"


def is_answered(headers, access=None, needs_login=False, **caller):
    try:
        (access or Access()).check(Caller("127.0.0.1", headers, **caller), needs_login=needs_login)
    except RefusedError:
        return False
    return True


@pytest.mark.parametrize(
    ("host", "on_loopback", "on_a_network"),
    [
        *((host, True, True) for host in ("LocalHost.:80", "app.localhost", "[::1]:8000", "192.0.2.7:8000")),
        *((host, True, True) for host in (socket.gethostname(), "host.docker.internal:8000")),
        *((host, False, True) for host in ("llm:8000", "desk.local", "llm.default.svc.cluster.local")),
        *((host, False, False) for host in ("localhost.other.example", "127.0.0.1.other.example", "a.prod.colab.dev")),
        *((host, False, False) for host in ("", "other.example@localhost", "other.example,localhost", "localhost:x")),
    ],
)
def test_the_names_that_need_no_option(host, on_loopback, on_a_network):
    assert is_answered({"host": host}) == on_loopback
    assert is_answered({"host": host}, server_address="0.0.0.0") == on_a_network


def test_allowed_hosts_and_what_a_login_changes(monkeypatch):
    monkeypatch.setenv("SIDELOOP_ALLOWED_HOSTS", "A.example:443, *.b.example")
    names = ["a.example", "x.b.example", "x.a.example", "xb.example"]
    for needs_login in (False, True):
        assert [is_answered({"host": name}, None, needs_login) for name in names] == [True, True, False, False]
    assert is_answered({"host": "other.example", "origin": "https://else.example"}, Access([]), needs_login=True)
    assert is_answered({"host": "other.example"}, Access("*"))
    assert not is_answered({"host": "localhost", "origin": "https://other.example"}, Access("*"))
    assert is_answered({"host": "127.0.0.1:8000", "origin": "http://a.example"})  # a proxy that changes the Host
    for slip in ("https://a.example", "a.example/chat", "", ".example", "a.*", 5):
        with pytest.raises(sideloop.SideloopError, match="not a host's name"):
            Access([slip])


def test_an_allowed_host_lets_in_its_own_page_and_not_its_other_ports():
    access = Access(["llm.example", "*.lab.example"])
    other_port = {"host": "llm.example", "origin": "https://llm.example:3000", "sec-fetch-site": "same-site"}
    assert not is_answered(other_port, access)
    assert is_answered({"host": "127.0.0.1:8000", "origin": "http://a.lab.example"}, access)


def test_the_guard_checks_websockets_too():
    async def echo(scope, receive, send):
        await (socket := WebSocket(scope, receive, send)).accept()
        await socket.send_text("a reply")

    client = TestClient(Guard(echo))
    with client.websocket_connect("ws://localhost/", headers={"origin": "http://localhost"}) as own:
        assert own.receive_text() == "a reply"
    for url, origin in (("ws://localhost/", "http://other.example"), ("ws://other.example/", "http://other.example")):
        with pytest.raises(WebSocketDisconnect), client.websocket_connect(url, headers={"origin": origin}):
            pass


def test_a_link_or_a_frame_may_come_from_anywhere_and_a_post_may_not():
    headers = {"host": "localhost:7860", "sec-fetch-site": "cross-site"}
    assert (is_answered(headers, method="GET"), is_answered(headers, method="POST")) == (True, False)
    assert not is_answered({"host": "localhost:7860", "origin": "http://localhost:3000"})


def test_the_page_answers_through_jupyters_proxy_colabs_and_a_share_link(tiny, monkeypatch):
    page = chat_interface(tiny)
    with launched(page) as url:
        site = page_site(tiny, page, url)
        proxied = {"Host": "hub.example", "X-ProxyContextPath": "/proxy/7860", "X-Forwarded-For": "192.0.2.7"}
        colab = {"Host": "m-s-1.us-east4-a.c.codatalab-user-runtimes.internal", "Origin": "https://1.prod.colab.dev"}
        shared = {"Host": "1a2b.gradio.live", "Origin": "https://1a2b.gradio.live"}
        monkeypatch.setenv("JPY_PARENT_PID", str(os.getppid()))  # the header alone proves nothing
        assert [site.ask(headers=headers).status_code for headers in (proxied, colab, shared)] == [403] * 3
        monkeypatch.setenv("JPY_PARENT_PID", str(os.getpid()))  # which holds the client's end of the connection
        monkeypatch.setenv("COLAB_RELEASE_TAG", "release")
        page.share_url = "https://1a2b.gradio.live"
        assert all("id" in site.ask(headers=headers).json() for headers in (proxied, colab, shared))


def call_api(url, text, headers=None, address="127.0.0.1", max_tokens=1):
    with client_at(address, base_url=url + "gradio_api", headers=headers) as client:
        (event,) = (
            each["id"] for each in client.get(url + "config").json()["dependencies"] if each["api_name"] == "chat"
        )
        session = {"session_hash": secrets.token_hex()}
        client.post("/queue/join", json={"data": [text, None, "", 0, 1, max_tokens], "fn_index": event, **session})
        return client.get("/queue/data", params=session).text


@pytest.mark.parametrize("is_own_page", [True, False])
def test_on_the_users_gradio_server_each_call_is_checked_and_salted(tiny, is_own_page):
    with gradio.Blocks(analytics_enabled=False) as blocks:
        if is_own_page:
            chat_interface(tiny)
        else:
            gradio.ChatInterface(chat_fn(tiny, max_tokens=1), api_name="chat")
    with launched(blocks) as url:
        before, secret = tiny.stats().prompt_tokens, new_secret()
        for headers, advice in [({"Host": "other.example"}, "hosts"), ({"Origin": "http://other.example"}, "origins")]:
            assert f"--allowed-{advice}" in call_api(url, "Hi", headers)
            if is_own_page:
                assert f"--allowed-{advice}" in page_site(tiny, blocks, url).ask(headers=headers).json()["error"]
        assert tiny.stats().prompt_tokens == before
        addresses = ["127.0.0.1", "127.0.0.1", ELSEWHERE]
        assert [is_reused(tiny, call_api, url, secret, address=a) for a in addresses] == [False, True, False]


@pytest.mark.parametrize("kind", KINDS)
def test_addresses_share_no_prefix_and_no_header_borrows_one(serve, kind):
    site, secret = serve(kind), new_secret()

    def hits(address, forwarded_for=None):
        return is_reused(site.handle, site.ask, secret, forwarded_for and {"X-Forwarded-For": forwarded_for}, address)

    site.handle.generate(secret, raw=kind == "server", max_tokens=1)  # the owner's own calls are apart too
    assert [hits(ELSEWHERE), hits(ELSEWHERE)] == [False, True]
    assert [hits("127.0.0.1"), hits("127.0.0.1", ELSEWHERE), hits("127.0.0.3", ELSEWHERE)] == [False] * 3
    # Behind a proxy, which adds the address that it sees to whatever the client wrote.
    chains = ["192.0.2.1", "192.0.2.1:5000", "192.0.2.2", "192.0.2.1, 192.0.2.3"]
    assert [hits("127.0.0.1", chain) for chain in chains] == [False, True, False, False]


@pytest.mark.parametrize("kind", KINDS)
def test_the_operator_may_have_them_share(serve, kind):
    site, secret = serve(kind, share_prefix_cache=True), new_secret()
    assert [is_reused(site.handle, site.ask, secret, address=a) for a in ("127.0.0.1", ELSEWHERE)] == [False, True]


def test_logins_on_the_page_share_no_prefix(tiny):
    page, secret = chat_interface(tiny), new_secret()
    with launched(page, auth=[("ada", "secret"), ("bob", "secret")]) as url:

        def hits(user):
            with client_at() as client:
                client.post(url + "login", data={"username": user, "password": "secret"})
            cookie = "; ".join(f"{name}={value}" for name, value in client.cookies.items())
            return is_reused(tiny, page_site(tiny, page, url).ask, secret, {"Cookie": cookie, "Host": "any.example"})

        assert list(map(hits, ["ada", "bob", "ada"])) == [False, False, True]


@pytest.mark.parametrize("route", ["completions", "chat/completions", "responses", "messages"])
def test_keys_and_salts_share_no_prefix_in_any_protocol(tiny, route):
    secret = new_secret()
    field = {"completions": "prompt", "responses": "input"}.get(route, "messages")
    body = {field: [{"role": "user", "content": secret}] if field == "messages" else secret, "max_tokens": 1}
    with server.start(tiny, api_key=["ada", "bob"]) as running:

        def post(key, salt, address="127.0.0.1"):
            with client_at(address, headers={"x-api-key": key}) as client:
                return client.post(f"{running.url}/v1/{route}", json=body | {"cache_salt": salt})

        def hits(*arguments):
            return is_reused(tiny, lambda: post(*arguments).raise_for_status())

        assert [hits("ada", None), hits("bob", None), hits("ada", None)] == [False, False, True]
        assert [hits("ada", "x"), hits("ada", "y"), hits("bob", "x"), hits("ada", "x")] == [False, False, False, True]
        assert not hits("bob", Access().cache_salt(Caller("127.0.0.1", login="ada")))
        assert not hits("ada", None, ELSEWHERE)
        assert [post("ada", "").status_code, post("ada", 5).status_code, post("eve", "x").status_code] == [
            400,
            400,
            401,
        ]


@pytest.mark.parametrize("has_keys", [True, False])
def test_a_stored_response_belongs_to_its_key_at_any_address(tiny, has_keys):
    with (
        server.start(tiny, api_key=["ada", "bob"] if has_keys else None) as running,
        client_at(base_url=running.url, headers={"x-api-key": "ada"}) as maker,
        client_at(ELSEWHERE, base_url=running.url, headers={"x-api-key": "ada"}) as afar,
        client_at(base_url=running.url, headers={"x-api-key": "bob"}) as bob,
    ):
        short = {"max_output_tokens": 2, "allowed_token_ids": [70]}
        stored = maker.post("/v1/responses", json={"input": "Hi", **short}).json()
        reference = [{"role": "user", "content": "Hi"}, {"type": "item_reference", "id": stored["output"][0]["id"]}]

        def statuses(client):
            return [
                client.get(f"/v1/responses/{stored['id']}").status_code,
                client.post(
                    "/v1/responses", json={"input": "Hi", "previous_response_id": stored["id"], **short}
                ).status_code,
                client.post("/v1/responses", json={"input": reference, **short}).status_code,
                client.delete(f"/v1/responses/{stored['id']}").status_code,
            ]

        if has_keys:
            assert statuses(bob) == [404] * 4
        assert statuses(afar) == [200] * 4


def test_the_commands_flags_and_variables(tiny, monkeypatch):
    given = []
    monkeypatch.setattr("sideloop_apps.cli.servers.load_model", lambda arguments: contextlib.nullcontext(tiny))
    for module in (server, flask_app, fastapi_app, grpc_server):
        monkeypatch.setattr(module, "serve", lambda *arguments, **options: given.append(options))
    monkeypatch.setattr("sideloop_apps.chat.serve", lambda *arguments, **options: given.append(options))

    def options_of(command):
        cli.main(command.split())
        return given.pop()

    for command in ("serve", "flask", "fastapi", "chat"):
        options = options_of(f"{command} --allowed-hosts a.example,b.example --allowed-hosts c.example")
        assert (options["allowed_hosts"], options["share_prefix_cache"]) == ([f"{x}.example" for x in "abc"], False)
    assert options_of("grpc --share-prefix-cache") == {"share_prefix_cache": True}
    monkeypatch.setenv("SIDELOOP_API_KEY", "one,key")
    monkeypatch.setenv("SIDELOOP_API_KEYS", "two, three")
    assert options_of("serve")["api_key"] == ["one,key", "two", "three"]
    assert options_of("serve --api-key a --api-key b org/model")["api_key"] == ["a", "b"]
    for empty in ("", [], ["a", ""]):
        with pytest.raises(sideloop.SideloopError, match="api_key is empty"):
            server.create_app(tiny, api_key=empty)


def test_no_server_limits_a_reply_that_its_client_did_not(tiny_folder, load):
    handle, endless = load(tiny_folder, max_model_len=2200), {"ignore_eos": True}
    room = 2200 - len(handle.generate("Hi", max_tokens=1).prompt_token_ids)

    def length(ask, *arguments, **options):
        before = handle.stats().generated_tokens
        ask(*arguments, **options)
        return handle.stats().generated_tokens - before

    with server.start(handle) as running, client_at(base_url=f"{running.url}/v1") as client:
        chat = {"messages": [{"role": "user", "content": "Hi"}]}
        assert length(client.post, "chat/completions", json=chat | endless) == room
        assert length(client.post, "responses", json={"input": "Hi"} | endless) == room
        assert length(client.post, "completions", json={"prompt": "Hi"} | endless) == 16
    assert length(flask_app.create_app(handle).test_client().post, "/generate", json={"prompt": "Hi"} | endless) == room
    with grpc_address(handle) as address, grpc.insecure_channel(address) as channel:
        assert (
            length(services.GenerationStub(channel).Generate, messages.GenerateRequest(prompt="Hi", **endless)) == room
        )
    with launched(chat_interface(handle, **endless)) as url:
        assert length(call_api, url, "Hi", max_tokens=None) == room


def wait_for_hang_up(connection):
    """The socket's timeout fails the test."""
    with contextlib.suppress(ConnectionError):
        while connection.recv(2**16):
            pass


def status_from(connection):
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        response.read()
        return response.status


@pytest.mark.parametrize("kind", KINDS)
def test_stalled_clients_are_dropped_and_slow_or_waiting_ones_are_not(serve, kind, monkeypatch, caplog):
    site = serve(kind)
    monkeypatch.setattr(timeouts, "PATIENCE_SECONDS", PATIENCE)
    body = site.body("Hi")

    def stall(sent):
        with site.connect() as connection:
            connection.sendall(sent)
            wait_for_hang_up(connection)

    def drip(start):
        with site.connect() as connection, pytest.raises(ConnectionError):
            connection.sendall(start)
            for _ in range(10 * DEADLINE):
                connection.sendall(b"a")
                time.sleep(0.1)

    def upload_slowly():
        with site.connect() as connection:
            connection.sendall(site.head(15 * 100 + len(body)))
            for _ in range(15):
                connection.sendall(b" " * 100)
                time.sleep(PATIENCE / 10)
            connection.sendall(body)
            uploaded.set()
            assert status_from(connection) == 200

    def wait_for_the_engine():
        with site.connect() as connection:
            with Gate(site.handle):
                connection.sendall(site.head(len(body)) + body)
                assert uploaded.wait(DEADLINE)  # which takes longer than the server's patience
            assert status_from(connection) == 200
            with contextlib.suppress(ConnectionError):
                connection.sendall(b"POST /")  # on a connection that is kept alive
            wait_for_hang_up(connection)

    uploaded, head = threading.Event(), site.head(10_000)
    clients = [lambda sent=sent: stall(sent) for sent in (b"", head[:8], head[:-10], head, head + b"{")]
    clients += [lambda: drip(head[:-2] + b"X-Drip: "), lambda: drip(head), upload_slowly, wait_for_the_engine]
    in_threads(lambda client: client(), clients)
    assert not [record for record in caplog.records if record.exc_info]


@pytest.mark.parametrize("kind", KINDS)
def test_a_body_that_is_declared_too_large_is_refused_at_once(serve, kind):
    site = serve(kind)
    with site.connect() as connection:
        connection.sendall(site.head(900 * 10**6))
        assert status_from(connection) == 413
    if kind == "page":  # whose limit is too much to send
        return
    body = b" " * 2**25  # more than the sockets hold, so each client is still sending when the answer comes
    with client_at() as client:
        for content in (body, iter([body])):
            assert client.post(site.url + site.path, content=content).status_code == 413
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", site.port, timeout=DEADLINE)) as connection:
        connection.request("POST", site.path, body, {"Connection": "close"})
        assert connection.getresponse().status == 413
    if kind == "server":
        with (
            openai.OpenAI(base_url=f"{site.url}/v1", api_key="unused") as client,
            pytest.raises(openai.APIStatusError, match=r"413.*over the limit"),
        ):
            client.responses.create(model="", input=body.decode())


@contextlib.contextmanager
def grpc_address(handle, **options):
    running, address = grpc_server.start_server(handle, "127.0.0.1", 0, **options)
    try:
        yield address
    finally:
        running.stop(None).wait()


@pytest.mark.parametrize("is_shared", [False, True])
def test_grpc_callers_share_no_prefix(tiny, is_shared):
    secret = new_secret()
    with grpc_address(tiny, share_prefix_cache=is_shared) as address:

        def hits(forwarded_for, salt=None):
            request = messages.GenerateRequest(prompt=secret, max_tokens=1, cache_salt=salt)
            with grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)]) as channel:  # a new port
                generate = services.GenerationStub(channel).Generate
                return is_reused(tiny, generate, request, metadata=[("x-forwarded-for", forwarded_for)])

        assert [hits("192.0.2.1"), hits("192.0.2.1"), hits("192.0.2.2")] == [False, True, is_shared]
        assert [hits("192.0.2.1", "x"), hits("192.0.2.1", "x")] == [False, True]


def test_grpc_drops_stalled_clients_and_not_waiting_ones(tiny, monkeypatch):
    monkeypatch.setattr(grpc_server, "_IDLE_SECONDS", PATIENCE)
    monkeypatch.setattr(grpc_server, "_REQUEST_SECONDS", PATIENCE)
    greeting = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])  # and empty settings
    done = threading.Event()

    def stall(sent):
        with socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2])), DEADLINE) as connection:
            connection.sendall(sent)
            wait_for_hang_up(connection)

    def no_request():
        done.wait(DEADLINE)
        yield b""

    with grpc_address(tiny) as address, grpc.insecure_channel(address) as channel:
        with Gate(tiny):
            waiting = services.GenerationStub(channel).Generate.future(
                messages.GenerateRequest(prompt="Hi", max_tokens=1)
            )
            stalled = channel.stream_unary("/sideloop.Generation/Generate").future(no_request())
            in_threads(stall, [b"", greeting[:9], greeting])
            assert stalled.code() == grpc.StatusCode.CANCELLED
            done.set()
        assert waiting.result().finish_reason == "length"
