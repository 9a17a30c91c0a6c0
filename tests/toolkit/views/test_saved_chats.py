"""Searching, exporting and importing chats. The samples are one chat, as version 0.1 stored and exported it."""

import json

import pytest
from playwright.sync_api import expect

from browser import HOSTILE, assert_stayed_text, in_firefox_too
from chat_page import chat_page, either_browser, opened, prompts_of  # noqa: F401
from support import TESTS, Gate

DATABASE = json.loads((TESTS / "samples/chats/database.json").read_bytes())
EXPORTED = (TESTS / "samples/chats/exported.json").read_bytes()
TITLE = "What is this?"
WRITE_DATABASE = """async ({ name, version, tables }) => {
    const opening = indexedDB.open(name, version);
    opening.onupgradeneeded = () => {
        for (const [name, records] of Object.entries(tables)) {
            const table = opening.result.createObjectStore(name);
            for (const [key, value] of records) table.put(value, key);
        }
    };
    await new Promise((resolve) => (opening.onsuccess = resolve));
    opening.result.close();
}"""


@pytest.fixture(scope="module")
def url(tiny):
    with chat_page(tiny, allowed_token_ids=[70], max_tokens=2) as url:
        yield url


def assert_opens_whole(chat):
    expect(chat.questions).to_have_text([TITLE, "Weather in Oslo?", "Some maths?", "Anything else?"])
    expect(chat.root.get_by_role("img", name="disc.png")).to_have_js_property("naturalWidth", 32)
    expect(chat.root.locator(".file pre")).to_have_text("Zoë has 3 pears.")
    expect(chat.replies.nth(1).locator(".thinking .prose").first).to_have_text("Ask.")
    expect(chat.root.locator(".call pre")).to_have_text(['{"city": "Oslo"}', "<b>Snow</b>, -7 degrees"])
    expect(chat.replies.nth(1).locator("strong")).to_have_text("snows")
    expect(chat.replies.nth(2)).to_contain_text("2*3*4 = 24")
    expect(chat.replies.nth(2).locator("math:visible")).to_have_count(1)
    expect(chat.root.locator(".figures").last).to_contain_text("3 tokens")
    chat.button("Token probabilities").last.click()
    pieces = json.loads(EXPORTED)["turns"][-1]["reply"]["rounds"][0]["pieces"]
    expect(chat.root.locator(".sl-token")).to_have_count(len(pieces))
    chat.button("Earlier version").click()
    expect(chat.questions).to_have_text([TITLE, "Weather in Oslo?", "Two and two?", "Thanks"])
    expect(chat.replies.nth(2)).to_contain_text("Four.")
    chat.button("Later version").click()
    expect(chat.questions.last).to_have_text("Anything else?")


@in_firefox_too
def test_a_chat_that_an_earlier_release_saved_opens_whole_and_goes_on(page, url, tiny, monkeypatch):
    page.goto(f"{url}robots.txt")
    page.evaluate(WRITE_DATABASE, DATABASE)
    chat, seen = opened(page, url), prompts_of(tiny, monkeypatch)
    chat.button(TITLE).click()
    assert_opens_whole(chat)
    chat.ask("More")
    for said in ("Be brief.", "Zoë has 3 pears.", "-7 degrees", "Some maths?"):
        assert said in seen[-1].prompt.text
    assert seen[-1].sampling.temperature == 0.25


@in_firefox_too
def test_an_export_is_imported_whole_and_found_by_any_of_its_words(page, url):
    chat = opened(page, url)
    chat.import_chat("old.json", b"\xef\xbb\xbf" + EXPORTED)
    assert_opens_whole(chat)
    # Playwright reports no download of a blob in a stock Firefox, so the file is read where it is made.
    page.evaluate("""() => {
        const link = URL.createObjectURL;
        window.saved = new Promise((resolve) => (URL.createObjectURL = (blob) => (resolve(blob.text()), link(blob))));
    }""")
    chat.choose_option(TITLE, "Export as JSON")
    again = json.loads(page.evaluate("window.saved"))
    assert again["turns"] == json.loads(EXPORTED)["turns"]

    again["title"], again["turns"] = "Short", again["turns"][1:2]
    chat.import_chat("new.json", json.dumps(again).encode())
    expect(chat.titles).to_have_text(["Short", TITLE])
    page.reload()
    search = page.get_by_role("searchbox", name="Search chats")
    for query, found in [
        ("PEARS zoe", [f"{TITLE}Zoë has 3 pears."]),
        ("short", ["Short"]),
        ("four", [f"{TITLE}Four."]),  # in a version that is not shown
        ("snows", ["ShortIt **snows**.", f"{TITLE}It **snows**."]),
        ("snows .*", []),
    ]:
        search.fill(query)
        expect(chat.titles).to_have_text(found)
    expect(chat.root).to_contain_text("No chat has those words.")
    search.fill("later words")
    chat.edit(0, "These are words that came later")
    expect(chat.titles).to_have_text(["Short…words that came later"])
    search.press("Escape")
    expect(chat.titles).to_have_text(["Short", TITLE])


def test_an_export_in_mid_reply_says_that_the_reply_was_unfinished(page, url, tiny):
    chat, exports = opened(page, url), {}
    with Gate(tiny):
        chat.send("One")
        for form in ("Markdown", "JSON"):
            with page.expect_download() as download:
                chat.choose_option("One", f"Export as {form}")
            exports[form] = download.value.path().read_bytes()
    chat.wait_until_done()
    expect(chat.root).not_to_contain_text("unfinished")
    assert b"This reply was unfinished" in exports["Markdown"]
    chat.import_chat("one.json", exports["JSON"])
    expect(chat.root.locator(".note")).to_contain_text("This reply was unfinished")


def test_nothing_in_an_imported_file_is_run_or_fetched(page, url):
    trap = '<img src="/fetched" onerror="window.ran=1">'
    written = {"reasoning": trap, "text": HOSTILE, "calls": [], "html": [trap], "reasoning_html": [trap]}
    pages = [{"name": trap, "thumbnail": "/fetched"}]
    files = [{"name": trap, "thumbnail": "/fetched", "text": trap, "note": trap, "pages": pages}]
    turn = {"text": trap, "files": files, "running": "x", "html_version": 1, "reply": {"rounds": [written]}}
    turn = {**turn, "versions": {"before": [[turn]], "after": []}}
    chat = opened(page, url)
    chat.import_chat("trap.json", json.dumps({"version": 1, "title": trap, "turns": [turn]}).encode())
    assert_stayed_text(page, chat.replies)
    chat.button("Earlier version").click()
    expect(chat.root.locator(".versions")).to_have_text("1/2")
    assert_stayed_text(page, chat.root)
    chat.import_chat("notes.json", b"# Notes")
    expect(chat.root.locator(".toast")).to_contain_text("notes.json is not a chat that was exported as JSON")
    expect(chat.titles).to_have_text([trap])
