"""Checks on a page in headless Chromium. SIDELOOP_SCREENSHOTS names a folder to save pictures in."""

import os
import re
from pathlib import Path

from playwright.sync_api import expect

from support import DEADLINE, eventually

expect.set_options(timeout=DEADLINE * 1000)
HOSTILE = (
    '<script>window.ran=1</script> <img src="/fetched" onerror="window.ran=1"> ![pic](/fetched) '
    "[link](javascript:window.ran=1) <b>tag</b> and `a<b` with **bold**"
    '\n\nSee http://127.0.0.1/`x <img src="/fetched"> `\n\n[a](`) <img src="/fetched"> `\n\n    <img src="/fetched">'
)


def new_page(browser):
    """One that reaches only loopback, and lists what it asked for in `.requested`."""
    page = browser.new_page(viewport={"width": 1000, "height": 760})
    page.set_default_timeout(DEADLINE * 1000)
    page.requested = []
    page.on("request", lambda request: page.requested.append(request.url))
    page.route(re.compile(r"https?://(?!127\.0\.0\.1)"), lambda route: route.abort())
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
