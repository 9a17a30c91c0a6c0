import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from browser import new_page
from lab import running_lab
from support import SMOL, slow


@pytest.fixture(scope="module")
def browser():
    """Playwright keeps a loop running on this thread, so a module that uses this cannot call `asyncio.run`."""
    names = ("chromium", "chromium-browser", "google-chrome", "chrome")
    path = os.environ.get("SIDELOOP_BROWSER") or next(filter(None, map(shutil.which, names)), None)
    if path is None:
        stop = pytest.fail if os.environ.get("SIDELOOP_REQUIRE_BROWSER") else pytest.skip
        stop("no Chromium was found: install it, or set SIDELOOP_BROWSER to its path")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def page(browser):
    page = new_page(browser)
    yield page
    page.context.close()


@pytest.fixture(scope="module", params=["jupyterlab", slow("notebook")])
def shared_lab(request, browser, tmp_path_factory):
    setup = f"import sideloop, time\nhandle = sideloop.load({SMOL!r})"
    with running_lab(new_page(browser), tmp_path_factory.mktemp("lab"), setup, request.param) as lab:
        yield lab


@pytest.fixture
def lab(shared_lab):
    """An empty notebook. A module's tests share its kernel, which has `sideloop`, `time` and `handle`."""
    shared_lab.begin()
    return shared_lab
