"""The notebook views in marimo."""

import sys

import pytest
from playwright.sync_api import expect

from browser import snap
from support import SMOL, eventually, is_listening, serving

NOTEBOOK = f"""
import marimo
app = marimo.App()

@app.cell
def _():
    import marimo as mo
    import sideloop
    handle = sideloop.load({SMOL!r})
    again = mo.ui.button(label="Again")
    mo.vstack([again, handle])
    return again, handle

@app.cell
def _(again, handle):
    again
    handle.stream("Why is the sky blue?", ignore_eos=True, max_tokens=8000)

@app.cell
def _(handle):
    handle.batch(["Hi"] * 3, max_tokens=2, progress=False)

@app.cell
def _(handle):
    handle.stream("Name a colour.", max_tokens=8, logprobs=3)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info < (3, 11), reason="marimo needs Python 3.11")
def test_views_are_live_and_a_cell_that_runs_again_stops_its_reply(page, tmp_path):
    (tmp_path / "app.py").write_text(NOTEBOOK)
    command = [sys.executable, "-u", "-m", "marimo", "run", "--headless", "--host=127.0.0.1", tmp_path / "app.py"]
    with serving(command, r"http://(127\.0\.0\.1|localhost):(\d+)", tmp_path / "log") as (_, url):
        eventually(lambda: is_listening(int(url[2])), "the port")  # marimo prints its address early
        page.goto(f"http://127.0.0.1:{url[2]}")
        listing, stream, batch, tokens = (page.locator(".sideloop-view").nth(index) for index in range(4))
        expect(batch).to_contain_text("3 of 3 rows · done")
        expect(stream).to_contain_text("Rayleigh scattering")
        tokens.locator(".sl-token").first.click()
        snap(page, "marimo")
        alternative = tokens.locator(".sl-alternatives code").nth(1)
        text = alternative.inner_text()
        alternative.click()
        expect(tokens.locator(".sl-token").first).to_have_text(text)
        first = listing.get_by_role("button", name="Stop").first.get_attribute("data-stop")
        page.get_by_role("button", name="Again").click()
        expect(listing.locator(f'[data-stop="{first}"]')).to_have_count(0)
        expect(listing.get_by_role("button", name="Stop")).to_have_count(1)
        stream.get_by_role("button", name="Stop").click()
        expect(stream).to_contain_text("stopped")
        expect(listing).to_contain_text("Nothing is running")
