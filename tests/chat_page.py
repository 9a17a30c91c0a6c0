"""The chat's front end, as a user works it. `root` is a page, or a notebook cell's output."""

from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from browser import running_browser
from sideloop.gradio import chat_interface


@pytest.fixture(scope="module", name="browser")
def either_browser(request):
    """Chromium, and for a test that is marked `in_firefox_too`, Firefox as well."""
    with running_browser(getattr(request, "param", "chromium")) as browser:
        yield browser


@contextmanager
def launched(blocks, **options):
    try:
        yield blocks.launch(prevent_thread_lock=True, quiet=True, **options)[1]
    finally:
        blocks.close(verbose=False)


def chat_page(handle, **settings):
    return launched(chat_interface(handle, **settings))


def opened(page, url):
    page.goto(url)
    return Chat(page)


def prompts_of(handle, monkeypatch):
    """The requests that reach the engine from now on."""
    engine, seen = handle._host.loop_thread().engine, []
    submit = engine.submit
    monkeypatch.setattr(engine, "submit", lambda mailbox: (seen.append(mailbox.request), submit(mailbox))[1])
    return seen


class Chat:
    def __init__(self, root):
        self.root = root.locator(".root").first
        self.box = self.root.get_by_role("textbox", name="Message", exact=True)
        self.questions = self.root.locator(".bubble:visible")
        self.replies = self.root.get_by_role("article", name="Reply")
        self.problem = self.root.locator(".composer").get_by_role("alert")
        self.meter = self.root.get_by_role("meter")
        self.titles = self.root.get_by_role("navigation").locator(".name")

    def button(self, name):
        return self.root.get_by_role("button", name=name, exact=True)

    def send(self, text):
        """Return once the reply has begun."""
        self.type(text)
        expect(self.box).to_have_value("")

    def type(self, text):
        self.box.fill(text)
        self.box.press("Enter")

    def ask(self, text):
        self.send(text)
        self.wait_until_done()

    def wait_until_done(self):
        expect(self.button("Stop")).to_have_count(0)

    def edit(self, index, text):
        self.button("Edit").nth(index).click()
        self.root.get_by_label("Edit your message").last.fill(text)
        self.button("Send again").click()

    def attach(self, name, content):
        self._pick(".composer", name, content)

    def import_chat(self, name, content):
        self._pick("nav", name, content)

    def _pick(self, within, name, content):
        picker = self.root.locator(f"{within} input[type=file]")
        picker.set_input_files({"name": name, "mimeType": "", "buffer": content})

    def set_number(self, setting, text):
        """Key by key, since Playwright's `fill` only appends to a number in a stock Firefox."""
        field = self.root.get_by_role("spinbutton", name=setting)
        field.press("ControlOrMeta+a")
        field.press_sequentially(text)

    def choose_option(self, title, option):
        """From the menu of a chat in the list."""
        self.button(f"Options for {title}").first.click()
        self.button(option).click()

    def choose_alternative(self, token, alternative):
        """In the last reply. Return its text."""
        self.root.locator(".sl-token:visible").nth(token).click()
        row = self.root.locator(".sl-alternatives:popover-open button").nth(alternative)
        text = row.locator("code").inner_text().replace("␣", " ")
        row.click()
        return text
