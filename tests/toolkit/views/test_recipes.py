"""The Streamlit and marimo recipes of docs/hosts.md, as they are written there, in Chromium."""

import contextlib
import json
import os
import re
import shlex
import socket
import sys
import textwrap

import pytest
from playwright.sync_api import expect

from browser import HOSTILE, assert_grows, assert_stayed_text, new_page, snap
from support import ROOT, SMOL, eventually, serving

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.version_info < (3, 11), reason="both hosts need Python 3.11")]

# Runs in the server, ahead of the host. It swaps in a small model, reports each handle's unfinished requests, and
# makes a story endless and slow, so that nothing but a cancel can end one. A file named "reply" dictates the reply.
PROBE = f"""
    import json, os, runpy, sys, threading, time, sideloop
    from sideloop._calls.starting import Starter

    handles, load, prepare = [], sideloop.load, Starter.prepare

    def small(name):
        handles.append(load({SMOL!r}, max_num_seqs=1))
        return handles[-1]

    def endless(starter, make, given, *rest, **options):
        if os.path.exists("endless"):
            given = dict(given, ignore_eos=True, max_tokens=8000, logits_processors=[slowly])
        elif os.path.exists("reply"):
            given = dict(given, choices=[open("reply").read()])
        return prepare(starter, make, given, *rest, **options)

    def slowly(tokens, logits):
        time.sleep(0.03)
        return logits

    def report():
        while True:
            with open("requests.part", "w") as file:
                json.dump([stats.running + stats.waiting for stats in map(sideloop.Handle.stats, handles)], file)
            os.replace("requests.part", "requests")
            time.sleep(0.02)

    sideloop.load, Starter.prepare = small, endless
    threading.Thread(target=report, daemon=True).start()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__")
"""


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def recipe(host, files, options, folder):
    """Save the section's Python blocks as `files`, and run its command with `options` and a port. Give the address."""
    section = (ROOT / "docs/hosts.md").read_text().split(f"\n## {host}\n")[1].split("\n## ")[0]
    for name, code in zip(files, re.findall(r"```python\n(.*?)```", section, re.DOTALL), strict=True):
        (folder / name).write_text(code)
    words = shlex.split(re.search(r"```sh\n(.*?)```", section, re.DOTALL)[1].replace("\\\n", ""))
    env = os.environ | dict(word.split("=") for word in words if "=" in word)
    env |= {f"XDG_{kind}_HOME": str(folder / kind) for kind in ("CONFIG", "STATE")}
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-c", textwrap.dedent(PROBE), *[w for w in words if "=" not in w], *options, port]
    with serving(command, rf"http://(127\.0\.0\.1|localhost):{port}", folder / "log", cwd=folder, env=env):
        eventually(lambda: is_listening(port), "the port")  # marimo prints its address early
        query = re.search(r"\?access_token=[\w-]+", (folder / "log").read_text())
        yield f"http://127.0.0.1:{port}{query[0] if query else ''}"
    assert "Traceback" not in (folder / "log").read_text()


def assert_requests(folder, count):
    """Also that there is one handle."""
    eventually(lambda: json.loads((folder / "requests").read_text()) == [count], f"one handle with {count} requests")


def send(box, text):
    box.fill(text)
    box.press("Enter")


def test_streamlit(browser, page, tmp_path):
    def box(page):
        return page.get_by_test_id("stChatInputTextArea")

    def stop(page):
        return page.get_by_test_id("stChatInputStopButton")

    with recipe("Streamlit", ["app.py"], ["--server.headless", "true", "--server.port"], tmp_path) as url:
        page.goto(url)
        messages = page.get_by_test_id("stChatMessage")
        send(box(page), "What is the capital of France? a*b*c")
        expect(messages.nth(1)).to_contain_text("Paris")
        expect(messages.first).to_contain_text("a*b*c")

        with new_page(browser) as other:
            other.goto(url)
            (tmp_path / "reply").write_text(f"{HOSTILE}\n\nThe end")
            for count in (1, 2):  # the second time, the first reply is drawn from the history
                send(box(other), "Hello")
                expect(other.get_by_text("The end")).to_have_count(count)
                expect(stop(other)).to_have_count(0)
                assert_stayed_text(other, other.get_by_test_id("stChatMessageContent").nth(1))

        (tmp_path / "endless").touch()
        send(box(page), "Tell me a long story.")
        assert_grows(messages.nth(3))
        snap(page, "streamlit")
        with new_page(browser) as other:
            other.goto(url)
            for leave in (stop(other).click, other.close):  # while its request is queued
                send(box(other), "Hello")
                assert_requests(tmp_path, 2)
                expect(other.get_by_text("France")).to_have_count(0)
                leave()
                assert_requests(tmp_path, 1)

        stop(page).click()
        assert_requests(tmp_path, 0)
        send(box(page), "Tell me another.")
        assert_grows(messages.nth(5))
        page.get_by_role("button", name="New chat").click()  # a rerun
        assert_requests(tmp_path, 0)
        expect(messages).to_have_count(0)
        send(box(page), "Hello")
        assert_requests(tmp_path, 1)
        assert all(address.startswith(url) for address in page.requested)
        page.close()
        assert_requests(tmp_path, 0)


def test_marimo(browser, page, tmp_path):
    def ask(page, text):
        page.get_by_role("textbox").fill(text)
        page.get_by_role("button", name="Send").click()
        expect(page.get_by_role("textbox")).to_be_empty()

    def stop(page):
        return page.get_by_role("button", name="Stop")

    with recipe("marimo", ["model.py", "app.py"], ["--headless", "--port"], tmp_path) as url:
        page.goto(url)
        body = page.locator("body")
        ask(page, "What is the capital of France? a*b*c")
        expect(body).to_contain_text("Paris")
        expect(body).to_contain_text("a*b*c")

        (tmp_path / "reply").write_text(f"{HOSTILE}\n\nThe end")
        for count in (1, 2):  # the second time, the first reply is drawn from the history
            ask(page, "Hello")
            expect(page.get_by_text("The end")).to_have_count(count)
        assert not [address for address in page.requested if "fetched" in address]

        (tmp_path / "endless").touch()
        ask(page, "Tell me a long story.")
        assert_requests(tmp_path, 1)
        expect(body).to_contain_text(re.compile(r"\b[2-9]\d+ tokens"))
        snap(page, "marimo")
        with new_page(browser) as other:
            other.goto(url)
            for leave in (stop(other).click, other.close):  # while its request is queued
                ask(other, "Hello")
                assert_requests(tmp_path, 2)
                expect(other.get_by_text("France")).to_have_count(0)
                leave()
                assert_requests(tmp_path, 1)

        ask(page, "Tell me another.")  # a rerun. Only one request runs at a time, so the first must have ended
        expect(body).to_contain_text("Tell me another.")
        assert_grows(body)
        assert_requests(tmp_path, 1)
        stop(page).click()
        assert_requests(tmp_path, 0)
        expect(body).to_contain_text("stopped")
        ask(page, "And one more.")
        assert_requests(tmp_path, 1)
        page.close()
        assert_requests(tmp_path, 0)
