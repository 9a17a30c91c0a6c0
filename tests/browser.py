"""Checks on a page in a headless browser. SIDELOOP_SCREENSHOTS names a folder to save pictures in."""

import os
import re
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from support import DEADLINE, eventually

expect.set_options(timeout=DEADLINE * 1000)
HOSTILE = (
    '<script>window.ran=1</script> <img src="/fetched" onerror="window.ran=1"> ![pic](/fetched) '
    "[link](javascript:window.ran=1) <b>tag</b> and `a<b` with **bold**"
    '\n\nSee http://127.0.0.1/`x <img src="/fetched"> `\n\n[a](`) <img src="/fetched"> `\n\n    <img src="/fetched">'
)
_PROGRAMS = {
    "chromium": ("SIDELOOP_BROWSER", ("chromium", "chromium-browser", "google-chrome", "chrome")),
    "firefox": ("SIDELOOP_FIREFOX", ("firefox-esr", "firefox")),
}
in_firefox_too = pytest.mark.parametrize("browser", list(_PROGRAMS), indirect=True, scope="module")


@contextmanager
def running_browser(name="chromium"):
    """The system's own. Playwright keeps a loop running on this thread meanwhile, which rules out `asyncio.run`."""
    variable, programs = _PROGRAMS[name]
    path = os.environ.get(variable) or next(filter(None, map(shutil.which, programs)), None)
    if path is None:
        stop = pytest.fail if os.environ.get("SIDELOOP_REQUIRE_BROWSER") else pytest.skip
        stop(f"no {name} was found: install it, or set {variable} to its path")
    channel = "moz-firefox" if name == "firefox" else None  # a stock Firefox, over WebDriver BiDi
    with sync_playwright() as playwright, playwright[name].launch(executable_path=path, channel=channel) as browser:
        yield browser


def new_page(browser):
    """One that reaches only loopback, and lists what it asked for in `.requested`. Its context can open more tabs."""
    context = browser.new_context(viewport={"width": 1000, "height": 760})
    context.set_default_timeout(DEADLINE * 1000)
    context.route(re.compile(r"https?://(?!127\.0\.0\.1)"), lambda route: route.abort())
    page = context.new_page()
    page.requested = []
    page.on("request", lambda request: page.requested.append(request.url))
    return page


def snap(page, name, height=760):
    if folder := os.environ.get("SIDELOOP_SCREENSHOTS"):
        page.screenshot(path=Path(folder) / f"{name}.png", clip={"x": 0, "y": 0, "width": 1000, "height": height})
    return bool(folder)


def assert_grows(locator):
    expect(locator).to_contain_text(re.compile(r"\w+ \w+"))
    length = len(locator.inner_text())
    eventually(lambda: len(locator.inner_text()) > length + 20, "growing text")


def assert_stayed_text(page, locator):
    expect(locator).to_contain_text("bold")
    for literal in ("<script>window.ran=1</script>", '<img src="/fetched"', "<b>tag</b>", "a<b"):
        assert literal in locator.inner_text()
    assert not locator.locator('img, script, a[href^="javascript"]').count()
    assert page.evaluate("window.ran") is None
    assert not [url for url in page.requested if "fetched" in url]
