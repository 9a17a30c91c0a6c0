"""The chat page in Colab, where a browser reaches it through a proxy that asks for the user's login."""

import contextlib
import re
import socket
import socketserver
import threading
from urllib.parse import urlsplit

import gradio
import pytest
from playwright.sync_api import expect

from chat_page import Chat, launched
from sideloop.gradio import chat_interface

RUNTIMES_NAME = b"m-s-1.us-east4-a.c.codatalab-user-runtimes.internal:8007"


@pytest.fixture
def tunnels(monkeypatch):
    """Makes this process pass for Colab, and lists the ports for which Gradio asks for a share link."""
    ports = []

    def refuse(local_port, **_):
        ports.append(local_port)
        raise ConnectionError

    monkeypatch.setenv("COLAB_RELEASE_TAG", "test")
    monkeypatch.delenv("GRADIO_SHARE", raising=False)
    monkeypatch.setattr(gradio.utils, "colab_check", lambda: True)
    monkeypatch.setattr(gradio.networking, "setup_tunnel", refuse)
    return ports


@contextlib.contextmanager
def port_proxy(port):
    """Like Colab's, it gives the server a Host that the browser cannot reach. Yields the browser's address."""

    def copy(source, target, edit):
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                target.sendall(edit(data))
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    def rename(data):
        return re.sub(rb"\r\nHost: [^\r]*", b"\r\nHost: " + RUNTIMES_NAME, data, count=1)

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", port)) as server:
                threading.Thread(target=copy, args=(server, self.request, bytes), daemon=True).start()
                copy(self.request, server, rename)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_address[1]}/"
        finally:
            proxy.shutdown()


def test_the_page_is_private_and_works_through_the_port_proxy(page, tiny, tunnels):
    blocks = chat_interface(tiny, allowed_token_ids=[70], max_tokens=5)
    with launched(blocks, inline=True) as url, port_proxy(urlsplit(url).port) as address:
        assert tunnels == []
        assert "google.colab.kernel.proxyPort" in blocks.artifact.data
        page.goto(address)
        chat = Chat(page)
        chat.ask("Hi")
        expect(chat.replies).to_contain_text(tiny.tokenizer.decode([70] * 5))


def test_a_share_link_can_still_be_asked_for(tiny, tunnels, monkeypatch):
    with launched(chat_interface(tiny), share=True):
        assert len(tunnels) == 1
    monkeypatch.setenv("GRADIO_SHARE", "True")
    with launched(chat_interface(tiny)):
        assert len(tunnels) == 2
