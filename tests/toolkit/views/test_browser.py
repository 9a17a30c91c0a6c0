"""JupyterLab and the Gradio page in headless Chromium. SIDELOOP_SCREENSHOTS names a folder to save pictures in."""

import os
import re
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

import gradio_client
import nbformat
import pytest
from playwright.sync_api import expect, sync_playwright

from sideloop._views.escaping import undefuse
from sideloop.gradio import chat_interface
from support import DEADLINE, SMOL, Gate, eventually, force, is_idle, serving
from tiny import make_tokenizer, save_model
from tiny_vision import ONE_TILE, SMOL_VLM, disc

expect.set_options(timeout=DEADLINE * 1000)
HOSTILE = (
    '<script>window.ran=1</script> <img src="/fetched" onerror="window.ran=1"> ![pic](/fetched) '
    "[link](javascript:window.ran=1) <b>tag</b> and `a<b` with **bold**"
    '\n\nSee http://127.0.0.1/`x <img src="/fetched"> `\n\n[a](`) <img src="/fetched"> `\n\n    <img src="/fetched">'
)


@pytest.fixture
def page():
    names = ("chromium", "chromium-browser", "google-chrome", "chrome")
    browser_path = os.environ.get("SIDELOOP_BROWSER") or next(filter(None, map(shutil.which, names)), None)
    if browser_path is None:
        stop = pytest.fail if os.environ.get("SIDELOOP_REQUIRE_BROWSER") else pytest.skip
        stop("no Chromium was found: install it, or set SIDELOOP_BROWSER to its path")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser_path).new_page(
            viewport={"width": 1000, "height": 760}
        )
        page.set_default_timeout(DEADLINE * 1000)
        page.requested = []
        page.on("request", lambda request: page.requested.append(request.url))
        page.route(re.compile(r"https?://(?!127\.0\.0\.1)"), lambda route: route.abort())
        yield page


def snap(page, name, height=760):
    if folder := os.environ.get("SIDELOOP_SCREENSHOTS"):
        page.screenshot(path=Path(folder) / f"{name}.png", clip={"x": 0, "y": 0, "width": 1000, "height": height})


def assert_grows(locator):
    expect(locator).to_contain_text(re.compile(r"\w+ \w+"))
    length = len(locator.inner_text())
    eventually(lambda: len(locator.inner_text()) > length + 20, "growing text")


def assert_stayed_text(page, locator):
    expect(locator).to_contain_text("bold")
    for literal in ("<script>window.ran=1</script>", '<img src="/fetched"', "<b>tag</b>", "a<b"):
        assert literal in undefuse(locator.inner_text())
    assert not locator.locator('img, script, a[href^="javascript"]').count()
    assert page.evaluate("window.ran") is None
    assert not [url for url in page.requested if "fetched" in url]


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


@pytest.mark.slow
def test_jupyterlab(page, tmp_path):
    sources = [
        f"import sideloop, time\nhandle = sideloop.load({SMOL!r})",
        'handle.stream("Why is the sky blue?", ignore_eos=True, max_tokens=8000)',
        'print("Meanwhile,", handle.stats().running, "is running.")',
        "chat = sideloop.notebook.ChatWidget(handle, ignore_eos=True, max_tokens=8000)\nchat",
        'while handle.stats().running: time.sleep(0.01)\nprint("All", "idle")',
        'sideloop.notebook.compare("Name a colour.", handle, [{"top_k": 1}, {"seed": 1}], max_tokens=8, logprobs=3)',
        f"output = handle.generate('Hi', max_tokens=1)\noutput.outputs[0].text = {HOSTILE!r}\noutput",
        "sideloop.gradio.chat_interface(handle).launch(quiet=True)",
        f"sideloop.notebook.ChatWidget(sideloop.load({SMOL_VLM!r}, **{ONE_TILE}), max_tokens=16)",
    ]
    path = tmp_path / "demo.ipynb"
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)), metadata=kernel), path)
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"]
    command += ["--expose-app-in-browser", "--LabApp.news_url=None", "--LabApp.extension_manager=readonly"]
    command += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    env = os.environ | {f"JUPYTER{name}_DIR": str(tmp_path / name) for name in ("_CONFIG", "_RUNTIME")}
    with serving(
        command, r"(http://127\.0\.0\.1:[1-9]\d*)/lab(\?token=\w+)", tmp_path / "log", cwd=tmp_path, env=env
    ) as (_, url):

        def do(name, arguments=None):
            page.evaluate(
                "([name, arguments]) => { jupyterapp.commands.execute(name, arguments) }", [name, arguments or {}]
            )

        def run(index):
            page.evaluate("index => { jupyterapp.shell.currentWidget.content.activeCellIndex = index }", index)
            do("notebook:run-cell-and-select-next")
            cell = page.locator(f'.jp-Cell[data-windowed-list-index="{index}"]')
            expect(cell.locator(".jp-InputPrompt")).to_have_text(f"[{index + 1}]:")
            return cell.locator(".jp-OutputArea")

        page.goto(f"{url[1]}/doc/tree/demo.ipynb{url[2]}")
        expect(page.get_by_text("| Idle")).to_be_visible()
        run(0)
        page.evaluate("() => jupyterapp.shell.collapseLeft()")
        page.add_style_tag(content=".Toastify { display: none }")
        live = run(1)
        assert_grows(live)
        expect(run(2)).to_contain_text("Meanwhile, 1 is running.")
        snap(page, "notebook", height=440)
        live.get_by_role("button", name="Stop").click()
        expect(live).to_contain_text("stopped")
        expect(live.get_by_role("button")).to_have_count(0)
        do("docmanager:save")
        eventually(lambda: page.wait_for_timeout(50) or "stopped" in path.read_text(), "the text in the saved file")

        chat = run(3)
        chat.get_by_placeholder("Type a message").fill("Tell me about <tea>.")
        chat.get_by_placeholder("Type a message").press("Enter")
        expect(chat).to_contain_text("Tell me about <tea>.")
        assert_grows(chat)
        chat.get_by_role("button", name="Stop").click()
        expect(chat).to_contain_text("stopped")
        expect(run(4)).to_contain_text("All idle")
        expect(run(5).get_by_text("reached the length limit")).to_have_count(2)
        if os.environ.get("SIDELOOP_SCREENSHOTS"):
            do("apputils:change-theme", {"theme": "JupyterLab Dark"})
            page.wait_for_timeout(2500)
            snap(page, "notebook-dark")
        assert_stayed_text(page, run(6))
        expect(run(7).frame_locator("iframe").get_by_text("Write a haiku").first).to_be_visible()

        chat = run(8)
        disc("blue").save(tmp_path / "shape.png")
        with page.expect_file_chooser() as chooser:
            chat.get_by_role("button", name="Image").click()
        chooser.value.set_files(tmp_path / "shape.png")
        expect(chat.locator("img")).to_have_count(1)
        chat.get_by_placeholder("Type a message").fill("What colour is the circle?")
        chat.get_by_placeholder("Type a message").press("Enter")
        expect(chat).to_contain_text(re.compile("blue", re.IGNORECASE))
        chat.get_by_placeholder("Type a message").scroll_into_view_if_needed()
        snap(page, "notebook-image")
