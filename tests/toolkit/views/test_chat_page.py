"""The chat page in a headless browser."""

import io
import json
import re
import sys
from pathlib import Path

import gradio
import pytest
from playwright.sync_api import expect

from browser import HOSTILE, assert_grows, assert_stayed_text, in_firefox_too, new_page, snap
from chat_page import Chat, chat_page, either_browser, launched, opened, prompts_of  # noqa: F401
from sideloop._chat import held_replies
from sideloop.gradio import Loading, chat_interface
from sideloop_engine.system import progress
from support import SMOL, Gate, eventually, force, is_idle, serving
from tiny import make_tokenizer, save_model
from tiny_vision import ONE_TILE, SMOL_VLM, disc

slow = pytest.mark.slow
ENDLESS = {"ignore_eos": True, "max_tokens": 8000}
SHORT = {"allowed_token_ids": [70], "max_tokens": 5}
TYPED = "def __init__(self): a*b*c\n\t<b>x</b> &amp; `y`  \n"
TABLE = "\n".join(["|Planet|Diameter|Distance|Satellites|Atmosphere|", "|-" * 5 + "|", "|Mercury" * 5 + "|"])


@pytest.fixture
def thinker(tmp_path, load):
    """A function that gives a model which always writes this text."""

    def thinker(text):
        template = (
            "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}</s>{% endfor %}<|turn|>assistant\n"
            "{% if enable_thinking is false %}<think>\n\n</think>{% endif %}"
        )
        tokenizer = make_tokenizer(template=template)
        tokenizer.add_tokens(["<think>", "</think>"])
        handle = load(save_model(tmp_path, tokenizer=tokenizer, max_position_embeddings=2000))
        force(handle, tokenizer.encode(text, add_special_tokens=False))
        return handle

    return thinker


@in_firefox_too
def test_every_way_to_start_a_reply_can_be_stopped_and_every_change_ends_it(page, tiny, monkeypatch):
    def runs_and(act):
        expect(chat.button("Stop")).to_be_visible()
        expect(chat.replies.last).to_have_attribute("aria-busy", "true")
        eventually(lambda: tiny.stats().running == 1)
        act()
        eventually(lambda: page.wait_for_timeout(10) or is_idle(tiny))
        chat.wait_until_done()

    seen = prompts_of(tiny, monkeypatch)
    with chat_page(tiny, allowed_token_ids=[70], max_tokens=10**6) as url:
        chat = opened(page, url)
        stop = chat.button("Stop").click
        chat.send("One")
        runs_and(stop)
        expect(chat.root).to_contain_text("stopped")
        chat.button("Retry").click()
        runs_and(stop)
        chat.edit(0, "Two")
        runs_and(chat.button("Earlier version").click)
        expect(chat.questions).to_have_text(["One"])
        chat.send("Three")
        expect(chat.replies).to_have_count(2)
        chat.send("Four")
        expect(chat.replies).to_have_count(3)
        runs_and(chat.button("Clear").click)
        assert re.findall("One|Two|Three|Four", seen[-1].prompt.text) == ["One", "Three", "Four"]
        expect(chat.questions).to_have_count(0)
        expect(chat.root).not_to_contain_text("tokens/s")
        expect(chat.meter).to_have_attribute("aria-valuenow", "0")
        expect(chat.box).to_have_attribute("placeholder", "Send a message")

        with Gate(tiny) as gate:
            chat.send("word " * 300)
            gate.wait()
            expect(chat.root.get_by_role("status").first).to_have_text(re.compile(r"Reading [\d,]+ tokens"))
            stop()
            expect(chat.root).to_contain_text("Not answered")
            expect(chat.replies).to_have_count(0)
        chat.send("Five")
        assert "word" not in seen[-1].prompt.text
        runs_and(stop)


@in_firefox_too
def test_text_stays_text_and_a_refused_message_stays_in_the_box(page, thinker, monkeypatch):
    handle = thinker(f"<think>Let me see.</think>{HOSTILE}\n\n{TABLE}\n\n```python\nif a<b: pass\n```")
    seen = prompts_of(handle, monkeypatch)
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    with chat_page(handle) as url:
        chat = opened(page, url + "?__theme=dark")
        chat.type(" \n ")
        chat.ask(TYPED + HOSTILE)
        assert len(seen) == 1
        assert TYPED + HOSTILE in seen[0].prompt.text
        assert chat.questions.text_content() == TYPED + HOSTILE
        chat.button("Copy your message").click()
        eventually(lambda: page.evaluate("navigator.clipboard.readText()") == TYPED + HOSTILE)
        chat.button("Copy the code").last.click()
        eventually(lambda: page.evaluate("navigator.clipboard.readText()") == "if a<b: pass\n")
        expect(chat.replies.locator("strong")).to_have_text("bold")
        assert_stayed_text(page, chat.replies)
        expect(page.get_by_text("Let me see.")).to_be_hidden()
        page.get_by_text("Thinking").click()
        expect(page.get_by_text("Let me see.")).to_be_visible()
        snap(page, "page-dark")

        chat.type(long := "word " * 5000)
        expect(chat.problem).to_contain_text("too long for the model, which reads 2,000 tokens")
        expect(chat.box).to_have_value(long)
        for name, content, reason in [
            ("cat.png", b"x", "cat.png is a picture, and this model reads only text."),
            ("a.zip", b"PK\x03\x04\xff\x00", "a.zip is not a text file"),
        ]:
            chat.attach(name, content)
            expect(chat.problem).to_contain_text(reason)
        chat.attach("<i>notes.txt", "Zoë\r\n```".encode("utf-16"))
        page.get_by_role("switch", name="Think").click()
        chat.ask("Sum it up")
        assert seen[-1].prompt.text.endswith(
            "<i>notes.txt:\n````\nZoë\n```\n````\n\nSum it up</s><|turn|>assistant\n<think>\n\n</think>"
        )
        expect(chat.problem).to_have_count(0)
        assert int(chat.meter.get_attribute("aria-valuenow")) > len(seen[-1].prompt.token_ids)

        page.set_viewport_size({"width": 375, "height": 700})
        chat.button("Hide chats").click()
        cell = chat.replies.last.get_by_role("cell").first
        assert cell.bounding_box()["height"] < 45
        assert chat.root.locator(".pane").evaluate("pane => pane.scrollWidth <= pane.clientWidth")
        for button in chat.root.locator("button:visible").all():
            box = button.bounding_box()
            assert min(box["width"], box["height"]) >= 44
            assert button.get_attribute("aria-label") or button.inner_text()
        snap(page, "page-phone")


@pytest.mark.slow
def test_chats_and_settings_outlive_a_reload_and_a_restart(page, tiny, monkeypatch):
    seen = prompts_of(tiny, monkeypatch)
    with chat_page(tiny, **SHORT) as url:
        chat = opened(page, url)
        chat.button("Settings").click()
        page.get_by_label("System prompt").fill("Be brief.")
        page.get_by_role("spinbutton", name="Longest reply").fill("7")
        chat.ask("My name is Ada.")
        chat.button("New chat").click()
        chat.ask("Another")
        chat.button("Options for My name is Ada.").click(force=True)
        chat.button("Rename").click()
        page.get_by_label("Chat title").fill("<b>Ada</b>")
        page.keyboard.press("Enter")
        chat.button("<b>Ada</b>").click()
        expect(chat.questions).to_have_text(["My name is Ada."])
    with launched(chat_interface(tiny, **SHORT), server_port=int(url.split(":")[2].strip("/"))):
        page.reload()
        expect(chat.questions).to_have_text(["My name is Ada."])
        chat.ask("Who am I?")
        assert re.search("(?s)Be brief.*My name is Ada.*Who am I", seen[-1].prompt.text)
        assert "Another" not in seen[-1].prompt.text
        assert seen[-1].stopping.max_tokens == 7

        def export(kind):
            chat.button("Options for <b>Ada</b>").click()
            with page.expect_download() as download:
                chat.button(f"Export as {kind}").click()
            return Path(download.value.path()).read_text()

        saved = json.loads(export("JSON"))
        assert (saved["version"], [turn["text"] for turn in saved["turns"]]) == (1, ["My name is Ada.", "Who am I?"])
        assert f"Who am I?\n\n## {tiny.model_name}\n\n{tiny.tokenizer.decode([70] * 7)}" in export("Markdown")
        chat.button("Options for Another").click(force=True)
        chat.button("Delete").click()
        expect(chat.button("Undo")).to_be_visible()
        page.reload()
        expect(page.get_by_role("navigation").locator(".name")).to_have_text(["<b>Ada</b>"])


@slow
def test_a_reply_goes_on_through_a_reload_and_a_closed_tab_frees_it(page, smol, monkeypatch):
    with chat_page(smol, **ENDLESS) as url:
        chat = opened(page, url)
        chat.send("Why is the sky blue?")
        assert_grows(chat.replies)
        page.reload()
        assert_grows(chat.replies)
        expect(chat.root).to_contain_text("tokens/s")
        chat.button("New chat").click()
        chat.wait_until_done()
        page.reload()
        expect(page.get_by_role("navigation").locator(".pulse")).to_have_count(1)
        assert smol.stats().running == 1
        monkeypatch.setattr(held_replies, "RELOAD_SECONDS", 1)
        page.close()
        eventually(lambda: is_idle(smol))


@slow
def test_a_reply_that_the_server_lost_keeps_its_text_and_the_chat_goes_on(page, smol):
    with chat_page(smol, **ENDLESS) as url:
        chat = opened(page, url)
        chat.send("Why is the sky blue?")
        assert_grows(chat.replies)
    expect(chat.root).to_contain_text("Reconnecting")
    eventually(lambda: is_idle(smol))
    chat.button("New chat").click()
    chat.type("Go on")
    expect(chat.problem).to_contain_text("cannot be reached")
    chat.button("Why is the sky blue?").first.click()
    with launched(chat_interface(smol, max_tokens=4), server_port=int(url.split(":")[2].strip("/"))):
        page.reload()
        expect(chat.root).to_contain_text("cut off, since the server has been started again")
        expect(chat.box).to_have_value("Go on")
        chat.ask("Go on")
        expect(chat.replies).to_have_count(2)
    eventually(lambda: is_idle(smol))


@slow
def test_two_tabs_lose_none_of_each_others_turns(browser, tiny):
    with browser.new_context() as context, chat_page(tiny, **SHORT) as url:
        first, second = opened(context.new_page(), url), opened(context.new_page(), url)
        first.ask("One")
        second.button("One").click()
        second.ask("Two")
        expect(first.replies).to_have_count(2)
        first.ask("Three")
        expect(second.questions).to_have_text(["One", "Two", "Three"])


@slow
@pytest.mark.parametrize("change", ["send", "delete", "stop"])
def test_a_tab_that_wakes_up_behind_a_reply_undoes_nothing(browser, tiny, change):
    with browser.new_context() as context, chat_page(tiny, allowed_token_ids=[70], max_tokens=10**6) as url:
        awake, asleep, held = context.new_page(), context.new_page(), []
        asleep.add_init_script("BroadcastChannel = class { postMessage() {} }")  # as yet, it has heard of nothing
        first, second = opened(awake, url), Chat(asleep)
        with Gate(tiny) as gate:
            first.send("One")
            gate.wait()
            gate.step(2)
            asleep.goto(url)
            second.button("One").click()
            expect(second.replies).to_have_count(1)
            asleep.route("**/component_server*/**", lambda route: held.append(route))
            eventually(lambda: asleep.wait_for_timeout(10) or held)
        if change == "send":
            first.send("Two")
        if change == "delete":
            first.choose_option("One", "Delete")
        else:
            first.button("Stop").click()
        first.wait_until_done()
        asleep.unroute("**/component_server*/**")
        second.wait_until_done()
        expect(second.root).not_to_contain_text("cut off")
        second.button("New chat").click()
        second.send("Other")  # once this is saved, so is whatever came before
        second.button("Stop").click()
        second.wait_until_done()
        asleep.reload()
        expect(second.root.locator(".name")).to_have_text(["Other"] if change == "delete" else ["Other", "One"])
        if change != "delete":
            second.button("One").click()
            expect(second.questions).to_have_text(["One", "Two"] if change == "send" else ["One"])


@slow
def test_a_second_tab_can_stop_a_reply_that_the_first_begins(browser, tiny):
    with browser.new_context() as context, chat_page(tiny, allowed_token_ids=[70], max_tokens=10**6) as url:
        first, second = opened(context.new_page(), url), opened(context.new_page(), url)
        first.send("One")
        second.button("One").click()
        expect(second.replies).to_have_count(1)
        first.send("Two")
        expect(second.replies).to_have_count(2)
        second.button("Stop").click()
        first.wait_until_done()
        expect(first.root).not_to_contain_text("cut off")


@slow
def test_a_click_on_an_alternative_continues_from_it(page, smol):
    with chat_page(smol, max_tokens=30) as url:
        chat = opened(page, url)
        chat.ask("Why is the sky blue?")
        chat.button("Token probabilities").click()
        tokens = chat.root.locator(".sl-token")
        before = tokens.all_text_contents()
        chosen = chat.choose_alternative(5, 2)
        expect(chat.root.locator(".versions")).to_have_text("2/2")
        chat.wait_until_done()
        after = tokens.all_text_contents()
        assert after[:6] == [*before[:5], chosen] != before[:6]
        assert len(after) > 6
        tokens.nth(5).click()
        snap(page, "page-tokens")
        page.keyboard.press("Escape")
        chat.button("Token probabilities").click()
        expect(chat.replies).to_contain_text("".join(after[:8]))
        chat.button("Earlier version").click()
        expect(chat.replies).to_contain_text("".join(before[:8]))


@slow
def test_tools_run_and_show_folded(page, load, monkeypatch):
    asked = []

    def weather(city: str) -> str:
        """The weather in a city now."""
        asked.append(city)
        return "<b>Snow</b>, -7 degrees"

    handle = load("ibm-granite/granite-4.0-350m")
    seen = prompts_of(handle, monkeypatch)
    with chat_page(handle, tools=[weather], max_tokens=60) as url:
        chat = opened(page, url)
        chat.ask("What is the weather in Oslo?")
        assert asked == ["Oslo"]
        expect(chat.replies.locator(".prose:visible").last).to_contain_text("7")
        expect(page.get_by_text('{"city": "Oslo"}')).to_be_hidden()
        chat.replies.locator("summary", has_text="weather").click()
        expect(chat.replies.locator(".call pre")).to_have_text(['{"city": "Oslo"}', "<b>Snow</b>, -7 degrees"])
        snap(page, "page-tools")
        chat.button("Token probabilities").click()
        chat.choose_alternative(-3, 1)
        expect(chat.root.locator(".versions")).to_have_text("2/2")
        chat.wait_until_done()
        page.reload()
        chat.ask("Thanks")
        assert asked == ["Oslo"]
        assert seen[-1].prompt.text.count("-7 degrees\n</tool_response>") == 1


@slow
def test_it_answers_about_a_picture(page, load):
    handle, picture = load(SMOL_VLM, **ONE_TILE), io.BytesIO()
    disc("green").save(picture, "JPEG")
    with chat_page(handle, max_tokens=16) as url:
        chat = opened(page, url)
        chat.attach("broken.png", b"not a picture")
        expect(chat.problem).to_have_text(re.compile(r"^broken\.png is damaged"))
        chat.attach("shape.jpg", picture.getvalue())
        with Gate(handle):
            chat.send("What colour is the circle?")
            expect(chat.root).to_contain_text("Looking at the picture")
        expect(chat.replies).to_contain_text(re.compile("green", re.IGNORECASE))
        chat.wait_until_done()
        page.reload()
        cached = handle.stats().cached_tokens
        chat.ask("What colour is the background?")
        expect(chat.replies.last).to_contain_text(re.compile("white", re.IGNORECASE))
        chat.edit(0, "What shape is this?")
        expect(chat.replies).to_have_count(1)
        expect(chat.replies).to_contain_text(re.compile("circle", re.IGNORECASE))
        assert handle.stats().cached_tokens - cached >= 64
        expect(chat.root.get_by_role("img", name="shape.jpg")).to_be_visible()
        snap(page, "page-image")


@slow
def test_it_is_a_panel_inside_other_blocks(page, tiny):
    with gradio.Blocks(analytics_enabled=False) as blocks:
        gradio.Button("Mine")
        chat_interface(tiny, **SHORT)
    with launched(blocks) as url:
        chat = opened(page, url)
        chat.ask("Hi")
        expect(chat.replies).to_have_text(tiny.tokenizer.decode([70] * 5))
        page.get_by_role("button", name="Mine").click()
        snap(page, "page-panel")


@slow
def test_the_page_is_up_during_the_load_and_keeps_what_is_typed(page, tiny_folder):
    loading = Loading(tiny_folder)
    with chat_page(loading, **SHORT) as url:
        chat = opened(page, url)
        expect(chat.root).to_contain_text("Loading the model")
        assert chat.root.bounding_box() == {"x": 0, "y": 0, **page.viewport_size}
        with progress.watched(loading._watch):
            bar = progress.cancellable_bar(lambda: None)(desc="model.safetensors", total=8e8, unit="B")
        with bar:
            bar.update(2e8)
        expect(chat.root).to_contain_text("Downloading model.safetensors: 200 MB of 800 MB")
        chat.type("Hi")
        snap(page, "page-loading")
        with loading.run():
            expect(chat.replies).to_have_count(1)
            chat.wait_until_done()
    loading = Loading(tiny_folder / "missing")
    with chat_page(loading) as url:
        chat = opened(page, url)
        with pytest.raises(Exception, match="missing") as raised:
            loading.run()
        expect(chat.root).to_contain_text(str(raised.value))


@slow
def test_the_chat_command_keeps_each_logins_chats_apart(browser, tmp_path):
    def log_in(user):
        page.locator("input[type=text]").fill(user)
        page.locator("input[type=password]").fill("secret")
        page.get_by_role("button", name="Login").click()
        expect(page.get_by_role("navigation")).to_contain_text(user)

    logins = ["--auth", "ada:secret", "--auth", "bob:secret"]
    command, page = [sys.executable, "-m", "sideloop_apps", "chat", SMOL, *logins], new_page(browser)
    with serving(command, r"http://127\.0\.0\.1:\d+", tmp_path / "log") as (_, url):
        assert page.request.get(url[0] + "/config").status == 401
        assert page.request.post(url[0] + "/gradio_api/component_server", data={}).status == 401
        chat = opened(page, url[0])
        log_in("ada")
        chat.button("Why is the sky blue?").click()
        expect(chat.replies).to_contain_text("scattering")
        chat.box.fill("Unsent")
        page.get_by_role("link", name="Log out").click()
        log_in("bob")
        page.go_back()
        expect(page.get_by_role("navigation")).to_contain_text("bob")
        expect(chat.box).to_have_value("")
        expect(page.get_by_text("Your chats are kept here")).to_be_visible()
        expect(chat.questions).to_have_count(0)
        page.get_by_role("link", name="Log out").click()
        log_in("ada")
        expect(page.get_by_role("navigation")).to_contain_text("Why is the sky blue?")
    assert all(address.startswith((url[0], "data:", "blob:")) for address in page.requested)
