"""The Gradio page in headless Chromium."""

import re
import sys
from contextlib import contextmanager

import gradio_client
import pytest
from playwright.sync_api import expect

from browser import HOSTILE, assert_grows, assert_stayed_text, snap
from sideloop._views.escaping import undefuse
from sideloop.gradio import chat_interface
from support import DEADLINE, SMOL, Gate, eventually, force, is_idle, serving
from tiny import make_tokenizer, save_model
from tiny_vision import ONE_TILE, SMOL_VLM, disc


@contextmanager
def chat_page(handle, **settings):
    interface = chat_interface(handle, **settings)
    yield interface.launch(prevent_thread_lock=True, quiet=True)[1]
    interface.close(verbose=False)


def send(page, text):
    box = page.locator("textarea").first
    box.fill(text)
    box.press("Enter")


def test_gradio_streams_and_stop_or_a_closed_tab_frees_the_request(page, smol):
    with chat_page(smol, ignore_eos=True, max_tokens=8000) as url:
        page.goto(url)
        send(page, "Why is the sky blue?")
        assert_grows(page.get_by_test_id("bot").last)
        expect(page.locator("#figures")).to_contain_text("tokens/s")
        page.locator("button.stop-button").click()
        eventually(lambda: is_idle(smol))
        page.get_by_label("Retry").last.click()
        eventually(lambda: smol.stats().running)
        page.close()
        eventually(lambda: is_idle(smol))


@pytest.mark.slow
def test_gradio_frees_the_request_of_a_tab_that_closes_before_it_listens(page, smol):
    page.add_init_script("""
        const send = fetch, never = new Promise(() => {});
        window.fetch = (to, ...rest) => `${to.url ?? to}`.includes("/queue/data") ? never : send(to, ...rest);
    """)
    with chat_page(smol, ignore_eos=True, max_tokens=8000) as url:
        with page.expect_response("**/heartbeat/*"):
            page.goto(url)
        send(page, "Why is the sky blue?")
        eventually(lambda: smol.stats().running)
        assert not [address for address in page.requested if "/queue/data" in address]
        before = smol.stats().generated_tokens
        page.close()
        eventually(lambda: is_idle(smol))
        assert smol.stats().generated_tokens - before < 4000


@pytest.mark.slow
def test_gradio_keeps_replying_to_a_tab_that_only_lost_its_heartbeat(page, smol):
    page.add_init_script("""
        const send = fetch, heart = window.heart = new AbortController();
        window.fetch = (to, options) =>
            send(to, `${to.url ?? to}`.includes("/heartbeat/") ? {...options, signal: heart.signal} : options);
    """)
    with chat_page(smol, ignore_eos=True, max_tokens=400) as url:
        with page.expect_response("**/heartbeat/*"):
            page.goto(url)
        before = smol.stats().generated_tokens
        send(page, "Why is the sky blue?")
        expect(page.locator("#figures")).to_contain_text("tokens/s")
        with page.expect_event("requestfailed", lambda request: "/heartbeat/" in request.url):
            page.evaluate("heart.abort()")
        eventually(lambda: is_idle(smol))
        assert smol.stats().generated_tokens - before == 400


def test_gradio_keeps_text_as_text_and_folds_thinking(page, tmp_path, load):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    handle = load(save_model(tmp_path, tokenizer=tokenizer, max_position_embeddings=2000))
    force(handle, tokenizer.encode(f"<think>Let me see.</think>{HOSTILE}", add_special_tokens=False))
    with chat_page(handle) as url, Gate(handle) as gate:
        gate.open()
        page.goto(url + "?__theme=dark")
        send(page, HOSTILE)
        expect(page.get_by_test_id("bot").locator("strong")).to_have_text("bold")
        for author in ("user", "bot"):
            assert_stayed_text(page, page.get_by_test_id(author))
        expect(page.get_by_text("Let me see.")).to_be_hidden()
        page.get_by_text("Thinking").click()
        expect(page.get_by_text("Let me see.")).to_be_visible()
        snap(page, "gradio-dark")

        page.get_by_label("Edit").first.click()
        editor = page.locator(".bubble-wrap textarea")
        assert "<b>tag</b>" in undefuse(editor.input_value())
        editor.fill("1 <i> 2")
        page.get_by_label("Submit").first.click()
        eventually(lambda: any("1 <i> 2</s>" in tokenizer.decode(list(plan[0].token_ids)) for plan in gate.plans[:]))
        expect(page.get_by_test_id("bot").locator("strong")).to_have_text("bold")
        send(page, "word " * 5000)
        expect(page.get_by_text("The prompt is too long")).to_be_visible()
        send(page, "Shorter")
        eventually(lambda: any("Shorter" in tokenizer.decode(list(plan[0].token_ids)) for plan in gate.plans[:]))


@pytest.mark.slow
def test_gradio_answers_about_an_uploaded_picture(page, tmp_path, load):
    def ask(question, answer, count):
        send(page, question)
        expect(page.get_by_test_id("bot")).to_have_count(count)
        expect(page.get_by_test_id("bot").last).to_contain_text(re.compile(answer, re.IGNORECASE))
        expect(page.locator("button.stop-button")).to_have_count(0)

    def upload(name):
        page.get_by_test_id("file-upload").set_input_files(tmp_path / name)
        expect(page.locator(".thumbnails img")).to_have_count(1)

    handle = load(SMOL_VLM, **ONE_TILE)
    disc("green").save(tmp_path / "shape.jpg")
    (tmp_path / "broken.png").write_bytes(b"not a picture")
    with chat_page(handle, max_tokens=16) as url:
        page.goto(url)
        upload("shape.jpg")
        ask("What colour is the circle?", "green", 1)
        before = handle.stats().generated_tokens
        page.get_by_label("Retry").last.click()
        eventually(lambda: handle.stats().generated_tokens > before and is_idle(handle))
        expect(page.get_by_test_id("bot").last).to_contain_text(re.compile("green", re.IGNORECASE))
        expect(page.locator("button.stop-button")).to_have_count(0)
        cached = handle.stats().cached_tokens
        ask("What colour is the background?", "white", 2)
        assert handle.stats().cached_tokens - cached >= 64
        expect(page.locator(".bubble-wrap img")).to_have_count(1)
        snap(page, "gradio-image")
        upload("broken.png")
        send(page, "And this?")
        expect(page.get_by_text("broken.png) is damaged")).to_be_visible()
        before = handle.stats().generated_tokens
        send(page, "Never mind. What colour was the circle?")
        eventually(lambda: handle.stats().generated_tokens > before, "a reply despite the refused upload")


@pytest.mark.slow
def test_eight_gradio_clients_run_at_once_with_their_own_histories(tiny_folder, load):
    handle = load(tiny_folder)
    with chat_page(handle, allowed_token_ids=[70], max_tokens=400) as url:
        clients = [gradio_client.Client(url, verbose=False, analytics_enabled=False) for _ in range(8)]
        with Gate(handle) as gate:
            jobs = [client.submit(f"Client {i}", api_name="/chat") for i, client in enumerate(clients)]
            eventually(lambda: handle.stats().running + handle.stats().waiting == 8)
            gate.wait()
            gate.step(20)
            eventually(lambda: all(job.outputs() and job.outputs()[-1][0] for job in jobs))
            assert not any(job.done() for job in jobs)
        assert all(len(job.result(DEADLINE)[0]) == 400 for job in jobs)
        before = handle.stats().prompt_tokens
        reply = clients[3].predict("Again", api_name="/chat")[0]
        turns = [("user", "Client 3"), ("assistant", reply), ("user", "Again")]
        seen = handle.stats().prompt_tokens - before
        expected = handle.generate([{"role": role, "content": text} for role, text in turns], max_tokens=1)
        assert seen == len(expected.prompt_token_ids)
        for client in clients:
            client.close()


@pytest.mark.slow
def test_the_chat_command_with_a_login(page, tmp_path):
    command = [sys.executable, "-u", "-m", "sideloop_apps", "chat", SMOL, "--auth", "ada:secret"]
    with serving(command, r"http://127\.0\.0\.1:\d+", tmp_path / "log") as (_, url):
        assert page.request.get(url[0] + "/config").status == 401
        page.goto(url[0])
        page.locator("input[type=text]").fill("ada")
        page.locator("input[type=password]").fill("secret")
        page.get_by_role("button", name="Login").click()
        page.get_by_text("Why is the sky blue?").first.click()
        expect(page.get_by_test_id("bot")).to_contain_text("scattering")
        expect(page.locator("button.stop-button")).to_have_count(0)
        snap(page, "gradio")
