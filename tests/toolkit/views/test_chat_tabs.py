"""The chat page loses nothing to other tabs, to a reload or to the network."""

import re

import gradio
import pytest
from playwright.sync_api import expect

from browser import in_firefox_too
from chat_page import either_browser, launched, opened, prompts_of  # noqa: F401
from sideloop._chat import held_replies
from sideloop.gradio import chat_interface
from support import DEADLINE, Gate, eventually, is_idle

LENGTH = 40  # tokens of each reply


@pytest.fixture(scope="module")
def url(tiny):
    theme = gradio.themes.Default(font=["sans-serif"], font_mono=["monospace"])  # so that no other site is asked
    with launched(chat_interface(tiny, allowed_token_ids=[70], max_tokens=LENGTH), theme=theme) as url:
        yield url


@pytest.fixture
def whole_reply(tiny):
    return tiny.tokenizer.decode([70] * LENGTH)


def test_twenty_tabs_load_and_send_while_many_of_them_wait_for_a_reply(browser, url, tiny, whole_reply):
    # With the browser's cache, which any route turns off, and with no animation, twenty tabs cost far less.
    with browser.new_context(viewport={"width": 800, "height": 400}, reduced_motion="reduce") as context:
        context.set_default_timeout(DEADLINE * 1000)
        tabs = []
        for _ in range(20):
            tabs.append(opened(context.new_page(), url))
            expect(tabs[-1].meter).to_be_visible()
        with Gate(tiny):
            tabs[0].send("One")
            for tab in tabs[1:8]:
                tab.button("One").dispatch_event("click")
            tabs[-1].send("Two")
        for tab in (*tabs[:8], tabs[-1]):
            expect(tab.replies).to_have_text(whole_reply)
        for tab in tabs:
            expect(tab.titles).to_have_text(["Two", "One"])


@in_firefox_too
def test_two_tabs_lose_none_of_each_others_settings_or_messages(page, url, tiny, whole_reply, monkeypatch):
    other = page.context.new_page()
    other.add_init_script("BroadcastChannel = class extends BroadcastChannel { set onmessage(_) {} }")  # it lags
    first, second, seen = opened(page, url), opened(other, url), prompts_of(tiny, monkeypatch)
    for chat in (first, second):
        chat.button("Settings").click()
    page.get_by_label("System prompt").fill("Be brief.")
    first.ask("One")
    second.set_number("Top-p", "0.5")
    expect(page.get_by_role("spinbutton", name="Top-p")).to_have_value("0.5")
    expect(page.get_by_label("System prompt")).to_have_value("Be brief.")
    expect(other.get_by_label("System prompt")).to_have_value("Be brief.")

    other.reload()
    second.button("One").click()
    expect(second.questions).to_have_text(["One"])
    with Gate(tiny):
        first.send("Two")
        second.type("Three")
        expect(second.questions).to_have_text(["One", "Two"])
        expect(second.box).to_have_value("Three")
    for chat in (first, second):
        expect(chat.questions).to_have_text(["One", "Two", "Three"])
        expect(chat.replies).to_have_text([whole_reply] * 3)
        chat.wait_until_done()
    assert re.findall("Be brief|One|Two|Three", seen[-1].prompt.text) == ["Be brief", "One", "Two", "Three"]

    first.ask("Four")
    second.choose_option("One", "Rename")
    other.keyboard.type("Counting")
    other.keyboard.press("Enter")
    expect(first.titles).to_have_text(["Counting"])
    second.button("Retry").last.click()
    expect(second.problem).to_contain_text("Another tab has just changed this chat")
    for chat in (first, second):
        expect(chat.questions).to_have_text(["One", "Two", "Three", "Four"])


def test_a_reply_outlasts_a_long_time_offline_and_a_stop_gets_through_later(page, url, tiny, whole_reply, monkeypatch):
    monkeypatch.setattr(held_replies, "RELOAD_SECONDS", 0)
    monkeypatch.setattr(held_replies, "LINGER_SECONDS", 0)
    page.add_init_script("""{
        const later = setTimeout;
        window.setTimeout = (act, ms, ...rest) => later(act, ms === 1000 ? 10 : ms, ...rest);
    }""")
    chat, failed = opened(page, url), []
    page.on("requestfailed", lambda request: failed.append(request))
    with Gate(tiny) as gate:
        chat.send("One")
        gate.wait()
        gate.step(2)
        page.context.set_offline(True)
        eventually(lambda: page.wait_for_timeout(10) or len(failed) > 60, "a minute's attempts")
        expect(chat.root).to_contain_text("Reconnecting")
        assert tiny.stats().running == 1
    eventually(lambda: is_idle(tiny))
    page.context.set_offline(False)
    expect(chat.replies).to_have_text(whole_reply)
    chat.wait_until_done()
    expect(chat.root).not_to_contain_text("stopped")

    with Gate(tiny) as gate:
        chat.send("Two")
        gate.wait()
        gate.step(2)
        expect(chat.replies).to_have_count(2)
        page.context.set_offline(True)
        chat.button("Stop").click()
        expect(chat.root).to_contain_text("The reply was stopped.")
        with page.expect_response(lambda response: '"forget"' in (response.request.post_data or "")):
            page.context.set_offline(False)
        before = tiny.stats().generated_tokens
    eventually(lambda: is_idle(tiny))
    assert tiny.stats().generated_tokens - before <= 2


@pytest.mark.parametrize("remedy", ["time", "Stop"])
def test_a_request_that_never_returns_loses_no_reply(page, url, tiny, whole_reply, remedy):
    page.add_init_script("""{
        const [later, send] = [setTimeout, fetch];
        window.limits = [];
        window.setTimeout = (act, ms, ...rest) => (ms === 10000 ? limits.push(act) : later(act, ms, ...rest));
        window.toLose = new Set(['"poll"', '"forget"']);
        window.fetch = (url, options) => {
            const isLost = [...toLose].some((word) => String(options?.body).includes(word) && toLose.delete(word));
            return isLost ? new Promise(() => {}) : send(url, options);
        };
    }""")
    run_out_of_time = "limits.splice(0).forEach((act) => act())"
    chat = opened(page, url)
    page.evaluate("limits.length = 0")
    chat.send("One")
    eventually(lambda: is_idle(tiny) and page.evaluate("toLose.size") == 1)
    if remedy == "Stop":
        chat.box.press("Escape")
    else:
        page.evaluate(run_out_of_time)
    expect(chat.replies).to_have_text(whole_reply)
    chat.wait_until_done()
    expect(chat.root).not_to_contain_text("stopped")
    if remedy == "time":
        eventually(lambda: page.evaluate("toLose.size") == 0)
        with page.expect_response(lambda response: '"forget"' in (response.request.post_data or "")):
            page.evaluate(run_out_of_time)


@in_firefox_too
def test_a_reply_outlasts_a_reload_and_says_so_if_its_tab_was_closed(page, url, tiny, whole_reply, monkeypatch):
    tab, stops, stop = page.context.new_page(), [], held_replies.Replying.stop
    chat = opened(tab, url)
    with Gate(tiny):
        chat.send("One")
        tab.reload()
        expect(chat.button("Stop")).to_be_visible()
    expect(chat.replies).to_have_text(whole_reply)
    chat.wait_until_done()

    monkeypatch.setattr(held_replies, "RELOAD_SECONDS", 0)
    monkeypatch.setattr(held_replies, "LINGER_SECONDS", 0)
    monkeypatch.setattr(held_replies.Replying, "stop", lambda it: (stops.append(not it.ended.is_set()), stop(it)))
    with Gate(tiny):
        chat.send("Two")
        tab.close()
        eventually(lambda: page.wait_for_timeout(10) or any(stops))
    chat = opened(page, url)
    chat.button("One").click()
    expect(chat.root).to_contain_text("The reply was stopped, since its tab was closed.")


@in_firefox_too
def test_a_reload_keeps_the_unsent_message_and_its_files_in_that_tab(page, url, tiny, monkeypatch):
    chat, seen = opened(page, url), prompts_of(tiny, monkeypatch)
    chips = chat.root.locator(".chip:not(.pulse)")
    for name in ("kept.txt", "removed.txt", "Zoë.txt"):
        chat.attach(name, f"Text of {name}".encode())
    chat.button("Remove removed.txt").click()
    chat.box.fill("Read these")
    expect(chips).to_have_count(2)
    for _ in range(2):
        page.reload()
        expect(chips).to_have_text(["kept.txt", "Zoë.txt"])
        expect(chat.box).to_have_value("Read these")
    chat.ask("Read these")
    assert re.findall(r"Text of (\S+)", seen[-1].prompt.text) == ["kept.txt", "Zoë.txt"]
    page.reload()
    expect(chat.questions).to_have_text(["Read these"])
    expect(chips).to_have_count(0)
    expect(chat.problem).to_have_count(0)


def test_a_file_that_does_not_reach_the_server_is_kept_and_read_at_send(page, url, tiny, monkeypatch):
    def drop_files(route):
        return route.abort() if '"attach"' in (route.request.post_data or "") else route.fallback()

    chat, seen = opened(page, url), prompts_of(tiny, monkeypatch)
    page.route("**/component_server/**", drop_files)
    for step in (lambda: chat.attach("notes.txt", b"Three pears"), page.reload, lambda: chat.type("Read it")):
        step()
        expect(chat.problem).to_contain_text("cannot be reached")
        expect(chat.root.locator(".chip:not(.pulse)")).to_have_text(["notes.txt"])
    page.unroute("**/component_server/**")
    chat.ask("Read it")
    assert "Three pears" in seen[-1].prompt.text
    expect(chat.problem).to_have_count(0)


def test_the_page_works_in_a_browser_that_stores_nothing(page, url, whole_reply):
    page.add_init_script("indexedDB.open = () => { throw new Error('Refused') }")
    chat = opened(page, url)
    expect(chat.root).to_contain_text("could not save your chats")
    chat.ask("One")
    chat.ask("Two")
    expect(chat.replies).to_have_text([whole_reply] * 2)
