"""The chat page's API, and `chat_fn` in Gradio's own interface."""

import gradio
import gradio_client
import httpx
import pytest
from playwright.sync_api import expect

from browser import HOSTILE, assert_grows, assert_stayed_text
from chat_page import chat_page, launched
from sideloop.gradio import Loading, chat_fn, chat_interface, to_messages
from support import DEADLINE, Gate, eventually, force, is_idle
from tiny import make_tokenizer, save_model
from tiny_vision import TinyVision, disc


def stock_page(handle, **settings):
    return launched(gradio.ChatInterface(chat_fn(handle, **settings), concurrency_limit=None, analytics_enabled=False))


def send(page, text):
    box = page.locator("textarea").first
    box.fill(text)
    box.press("Enter")


@pytest.mark.parametrize("change", ["renames", "bypasses"])
def test_the_api_goes_if_gradio_drops_the_method_that_keeps_out_urls(tiny, monkeypatch, change):
    async def unguarded(data, *arguments, **options):
        return data

    assert [event.api_name for event in chat_interface(tiny).fns.values()] == ["chat"]
    if change == "renames":
        monkeypatch.delattr(gradio.blocks.Block, "async_move_resource_to_block_cache")
    else:
        monkeypatch.setattr(gradio.processing_utils, "async_move_files_to_cache", unguarded)
    with pytest.warns(UserWarning, match="that API is off"):
        page = chat_interface(tiny)
    (front_end,) = (block._id for block in page.blocks.values() if isinstance(block, gradio.HTML))
    with launched(page) as url:
        assert not httpx.get(f"{url}config").json()["dependencies"]
        hello = {"component_id": front_end, "fn_name": "call", "session_hash": "one", "data": {"method": "hello"}}
        assert "about" in httpx.post(f"{url}gradio_api/component_server", json=hello).json()


def test_the_pages_server_passes_on_no_remote_file(tiny):
    with chat_page(tiny) as url:
        for route in ("file=", "file/"):
            assert "fetches no URL" in httpx.get(f"{url}gradio_api/{route}{url}favicon.ico").text


@pytest.mark.slow
def test_gradio_streams_and_stop_or_a_closed_tab_frees_the_request(page, smol):
    with stock_page(smol, ignore_eos=True, max_tokens=8000) as url:
        page.goto(url)
        send(page, "Why is the sky blue?")
        assert_grows(page.get_by_test_id("bot").last)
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
    with stock_page(smol, ignore_eos=True, max_tokens=8000) as url:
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
    with stock_page(smol, ignore_eos=True, max_tokens=400) as url:
        with page.expect_response("**/heartbeat/*"):
            page.goto(url)
        before = smol.stats().generated_tokens
        send(page, "Why is the sky blue?")
        assert_grows(page.get_by_test_id("bot").last)
        with page.expect_event("requestfailed", lambda request: "/heartbeat/" in request.url):
            page.evaluate("heart.abort()")
        eventually(lambda: is_idle(smol))
        assert smol.stats().generated_tokens - before == 400


@pytest.mark.slow
def test_gradio_keeps_text_as_text_and_folds_thinking(page, tmp_path, load):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    handle = load(save_model(tmp_path, tokenizer=tokenizer, max_position_embeddings=2000))
    force(handle, tokenizer.encode(f"<think>Let me see.</think>{HOSTILE}", add_special_tokens=False))
    with stock_page(handle) as url:
        page.goto(url + "?__theme=dark")
        send(page, "Hi")
        expect(page.get_by_test_id("bot").locator("strong")).to_have_text("bold")
        assert_stayed_text(page, page.get_by_test_id("bot"))
        expect(page.get_by_text("Let me see.")).to_be_hidden()
        page.get_by_text("Thinking").click()
        expect(page.get_by_text("Let me see.")).to_be_visible()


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
@pytest.mark.parametrize("is_loaded", [True, False])
def test_the_api_takes_pictures_whenever_the_model_loads(tmp_path, is_loaded):
    loading = Loading(TinyVision(tmp_path / "model", "llava").folder)
    disc().save(path := tmp_path / "disc.png")
    source = loading.run() if is_loaded else loading
    with chat_page(source, max_tokens=6) as url:
        client = gradio_client.Client(url, verbose=False, analytics_enabled=False)
        assert list(client.view_api(return_format="dict")["named_endpoints"]) == ["/chat"]
        job = client.submit({"text": "Hi", "files": [gradio_client.handle_file(path)]}, api_name="/chat")
        with source if is_loaded else loading.run() as handle:
            first = handle.generate("Hi", images=path, max_tokens=6)
            assert to_messages([{"role": "assistant", "content": job.result(DEADLINE)[0]}])[0]["content"] == first.text
            before = handle.stats().prompt_tokens
            _, figures = client.predict({"text": "More", "files": []}, "", 0, 1, 2, api_name="/chat")
            assert figures.startswith("2 tokens")
            assert handle.stats().prompt_tokens - before > len(first.prompt_token_ids)
        client.close()
