"""The chat page's buttons, keys and focus."""

import pytest
from playwright.sync_api import expect

from browser import in_firefox_too
from chat_page import chat_page, either_browser, opened, prompts_of  # noqa: F401
from support import Gate, force
from tiny import make_tokenizer


@pytest.fixture(scope="module")
def url(tiny):
    with chat_page(tiny, max_tokens=8, ignore_eos=True) as url:
        yield url


def double_click_slowly(page, button, between):
    """The page has changed under the pointer by the second click."""
    button.hover()
    page.mouse.down()
    page.mouse.up()
    between()
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)


def test_a_double_click_asks_once_and_stops_nothing(page, url, tiny, monkeypatch):
    chat, seen = opened(page, url), prompts_of(tiny, monkeypatch)
    chat.box.fill("One")
    with Gate(tiny):
        double_click_slowly(page, chat.button("Send"), lambda: expect(chat.box).to_have_value(""))
    chat.wait_until_done()
    expect(chat.root.locator(".figures")).to_contain_text("reached the length limit")
    chat.button("Retry").dblclick()
    expect(chat.root.locator(".versions")).to_have_text("2/2")
    chat.wait_until_done()
    assert len(seen) == 2


@in_firefox_too
def test_esc_stops_a_reply_however_it_began_and_the_focus_is_never_lost(page, url, tiny):
    def is_stopped_by_esc(begin, version):
        with Gate(tiny) as gate:
            begin()
            gate.wait()
            gate.step(3)
            expect(chat.root.locator(".versions")).to_have_text(version)
            expect(chat.box).to_be_focused()
            page.keyboard.press("Escape")
            chat.wait_until_done()
        expect(chat.root.locator(".figures")).to_contain_text("stopped")

    chat = opened(page, url)
    chat.ask("One")
    is_stopped_by_esc(chat.button("Retry").click, "2/2")
    is_stopped_by_esc(lambda: chat.edit(0, "Two"), "3/3")
    chat.button("Token probabilities").click()
    is_stopped_by_esc(lambda: chat.choose_alternative(0, 1), "4/4")

    with Gate(tiny) as gate:
        chat.send("Three")
        chat.root.locator(".sl-token").first.click()
        page.keyboard.press("Escape")
        expect(chat.root.locator(".sl-token-text").first).to_be_focused()
        chat.button("Edit").first.click()
        page.keyboard.press("Escape")
        expect(chat.button("Edit").first).to_be_focused()
        chat.button("Settings").click()
        page.keyboard.press("Escape")
        expect(page.get_by_label("System prompt")).to_be_hidden()
        expect(chat.button("Settings")).to_be_focused()
        for key in ("Escape", "Enter"):
            chat.choose_option("One", "Rename")
            page.keyboard.type("Named")
            page.keyboard.press(key)
            expect(chat.button("Named" if key == "Enter" else "One")).to_be_focused()
        gate.wait()
        gate.step(2)
        expect(chat.replies.last).to_have_attribute("aria-busy", "true")
        page.keyboard.press("Escape")
        chat.wait_until_done()
    expect(chat.button("Named")).to_be_focused()
    chat.choose_option("Named", "Delete")
    expect(chat.box).to_be_focused()


@in_firefox_too
def test_clear_the_version_arrows_and_a_wrong_setting_lose_nothing_unsaid(page, url, tiny, monkeypatch):
    chat, seen = opened(page, url), prompts_of(tiny, monkeypatch)
    editor = page.get_by_label("Edit your message")
    chat.ask("One")
    chat.edit(0, "Two")
    expect(chat.questions).to_have_text(["Two"])
    chat.button("Edit").click()
    editor.fill("Two and a half")
    chat.button("Earlier version").click()
    expect(chat.questions).to_have_text(["One"])
    expect(editor).to_be_hidden()
    expect(chat.button("Later version")).to_be_focused()
    chat.button("Later version").click()
    expect(editor).to_be_visible()
    expect(editor).to_have_value("Two and a half")
    chat.button("Cancel").click()

    chat.ask("Later")
    chat.button("Edit").last.click()
    editor.last.fill("Later still")
    for away, back in (("Earlier version", "Later version"), ("New chat", "One")):
        chat.button(away).click()
        expect(chat.root.locator(".editor:visible")).to_have_count(0)
        chat.button(back).click()
        expect(chat.root.locator(".editor:visible textarea")).to_have_value("Later still")

    chat.button("Clear").click()
    expect(chat.replies).to_have_count(0)
    page.reload()
    chat.button("One").click()
    expect(chat.questions).to_have_text(["Two", "Later"])

    chat.button("Settings").click()
    temperature, alerts = page.get_by_role("spinbutton", name="Temperature"), page.locator(".settings .error:visible")
    chat.set_number("Temperature", "0.5")
    chat.box.click()
    chat.set_number("Temperature", "2.5")
    chat.set_number("Longest reply", "0")
    chat.ask("Three")
    assert seen[-1].sampling.temperature == 0.5
    expect(temperature).to_have_value("0.5")
    expect(alerts.first).to_have_text("Temperature takes a number from 0 to 2, so it stays at 0.5.")
    expect(alerts.last).to_have_text("Longest reply takes a whole number from 1 to 131,072, so it stays at 8.")
    chat.set_number("Temperature", "2")
    expect(alerts).to_have_count(1)


@in_firefox_too
def test_right_to_left_lists_and_quotes_start_on_the_right(page, tiny_folder, load):
    reply = "1. שלום\n   - עולם\n\n> مرحبا\n\n1. Hello"
    force(handle := load(tiny_folder), make_tokenizer().encode(reply, add_special_tokens=False))
    with chat_page(handle) as url:
        (chat := opened(page, url)).ask("Lists?")
        indents = chat.replies.locator("ol, ul, blockquote").evaluate_all(
            "all => all.map((one) => parseFloat(getComputedStyle(one).paddingRight) > 0 ? 'right' : 'left')"
        )
        assert indents == ["right", "right", "right", "left"]
