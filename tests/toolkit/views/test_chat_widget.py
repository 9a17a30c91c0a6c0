"""ChatWidget in a real JupyterLab."""

import re

import pytest
from playwright.sync_api import expect

from browser import assert_grows, snap
from tiny_vision import ONE_TILE, SMOL_VLM, disc


def send(chat, text):
    chat.output.get_by_placeholder("Type a message").fill(text)
    chat.output.get_by_placeholder("Type a message").press("Enter")


@pytest.mark.slow
def test_a_reply_streams_and_stops(lab):
    chat = lab.run("sideloop.notebook.ChatWidget(handle, ignore_eos=True, max_tokens=8000)")
    send(chat, "Tell me about <tea>.")
    expect(chat.output).to_contain_text("Tell me about <tea>.")
    assert_grows(chat.output)
    chat.button("Stop").click()
    expect(chat.output).to_contain_text("stopped")
    lab.run("while handle.stats().running: time.sleep(0.01)")


@pytest.mark.slow
def test_it_answers_about_an_uploaded_picture(lab, tmp_path):
    chat = lab.run(f"sideloop.notebook.ChatWidget(sideloop.load({SMOL_VLM!r}, **{ONE_TILE}), max_tokens=16)")
    disc("blue").save(tmp_path / "shape.png")
    with lab.page.expect_file_chooser() as chooser:
        chat.button("Image").click()
    chooser.value.set_files(tmp_path / "shape.png")
    expect(chat.output.locator("img")).to_have_count(1)
    send(chat, "What colour is the circle?")
    expect(chat.output).to_contain_text(re.compile("blue", re.IGNORECASE))
    snap(lab.page, "notebook-image")
