"""Formulas on the chat page and in JupyterLab."""

import nbformat
import pytest
from playwright.sync_api import expect

from browser import new_page, snap
from chat_page import Chat, chat_page
from lab import running_lab
from support import TESTS, force
from tiny import make_tokenizer

REPLY = r"""Pens cost $5 and $10, and 2*3*4 = 24. For \(x^2\) and $\frac{a}{b}$:
\[
A = \begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix}, \quad \int_0^\infty e^{-t}\,dt = \sum_{k=1}^{n} \sqrt{k + 1}
= a + b + c + d + e + f + g
\]
So the answer is $$\boxed{42}$$"""
TOKENS = make_tokenizer().encode(REPLY, add_special_tokens=False)


def assert_typeset(root):
    expect(root.locator("math:visible")).to_have_count(4)
    expect(root.get_by_text("Pens cost $5 and $10, and 2*3*4 = 24.").filter(visible=True)).to_have_count(1)
    top, bottom = (part.bounding_box() for part in root.locator("mfrac:visible > *").all())
    assert 5 < top["height"] <= bottom["y"] - top["y"] + 1
    expect(root.locator("math:visible mtr")).to_have_count(2)
    expect(root.get_by_text(r"\(x^2\)").filter(visible=True)).to_have_count(0)


def test_the_page_typesets_them_with_nothing_fetched_and_within_a_phones_width(page, tiny_folder, load):
    force(handle := load(tiny_folder), TOKENS)
    with chat_page(handle) as url:
        page.goto(url)
        (chat := Chat(page)).ask("Sums?")
        assert_typeset(chat.replies)
        snap(page, "formulas-page")
        page.reload()
        assert_typeset(chat.replies)
        page.set_viewport_size({"width": 360, "height": 700})
        assert chat.root.locator(".pane").evaluate("pane => pane.scrollWidth <= pane.clientWidth")
        assert chat.replies.locator("mi:visible").nth(3).bounding_box()["x"] > 0  # the start of the long one
        assert all(request.startswith((url, "data:", "blob:")) for request in page.requested)


@pytest.fixture
def lab(browser, tiny_folder, tmp_path):
    setup = f"""
        import sys, sideloop
        sys.path.append({str(TESTS)!r})
        from support import force
        force(handle := sideloop.load({str(tiny_folder)!r}), {TOKENS})
    """
    with running_lab(new_page(browser), tmp_path, setup) as lab:
        lab.begin()
        yield lab


def test_a_notebook_typesets_them_live_and_saved_and_shows_their_source_if_it_is_not_trusted(lab):
    stream = lab.run("handle.stream('Sums?')")
    assert_typeset(stream.output)
    widget = lab.run("chat = sideloop.notebook.ChatWidget(handle); chat.send('Sums?'); chat")
    assert_typeset(Chat(widget.output).replies)
    lab.set_theme("Dark")
    snap(lab.page, "formulas-notebook")

    lab.reopen_with_a_new_kernel()
    for cell in (stream, widget):
        assert_typeset(cell.output)

    notebook = nbformat.read(lab.path, as_version=4)
    notebook.cells[0].source += " # as someone else saved it"
    nbformat.write(notebook, lab.path)
    lab.page.reload()
    lab.wait_until_open()
    for cell in (stream, widget):
        expect(cell.output).to_contain_text(r"\(x^2\)")
        expect(cell.output.locator("math")).to_have_count(0)
        assert cell.output.get_by_title(r"\(x^2\)").bounding_box()["width"] == 0
    snap(lab.page, "formulas-untrusted")
