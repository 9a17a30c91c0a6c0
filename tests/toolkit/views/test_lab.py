"""The notebook views in a real JupyterLab."""

import pytest
from playwright.sync_api import expect

from browser import HOSTILE, assert_grows, assert_stayed_text

ENDLESS = "ignore_eos=True, max_tokens=8000"


@pytest.mark.slow
def test_a_stream_grows_while_a_cell_runs_and_its_text_is_saved(lab):
    live = lab.run(f'handle.stream("Why is the sky blue?", {ENDLESS})')
    with lab.busy():
        assert_grows(live.output)
    live.button("Stop").click()
    expect(live.output).to_contain_text("stopped")
    lab.reload()
    expect(live.output).to_contain_text("stopped")


@pytest.mark.slow
def test_a_result_keeps_text_as_text(lab):
    cell = lab.run(f"output = handle.generate('Hi', max_tokens=1)\noutput.outputs[0].text = {HOSTILE!r}\noutput")
    assert_stayed_text(lab.page, cell.output)


@pytest.mark.slow
def test_the_chat_page_opens_in_a_cell(lab):
    cell = lab.run("sideloop.gradio.chat_interface(handle).launch(quiet=True)")
    expect(cell.output.frame_locator("iframe").get_by_text("Write a haiku").first).to_be_visible()
