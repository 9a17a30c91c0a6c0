"""Attaching documents and waiting for a long prompt, on the chat page and in JupyterLab."""

import re

import pytest
from playwright.sync_api import expect

from browser import new_page, snap
from chat_page import Chat, chat_page
from document_files import REPORT_DOCX, REPORT_PDF, SAMPLES, WEB_PAGE, joined, scan
from lab import running_lab
from support import TESTS, Gate

VISION = TESTS / "samples" / "idefics3"
SHORT = {"allowed_token_ids": [70], "max_tokens": 3}
TIME_LEFT = re.compile(r"[1-9]\d?% · about \d+ (s|min) left")


def seen_prompts(handle, monkeypatch):
    engine, seen = handle._host.loop_thread().engine, []
    submit = engine.submit
    monkeypatch.setattr(engine, "submit", lambda mailbox: (seen.append(mailbox.request.prompt), submit(mailbox))[1])
    return seen


def test_the_page_reads_documents_and_says_what_it_cannot(page, tiny_folder, load, monkeypatch):
    page.set_content("<h1>Invoice</h1><table><tr><td>Plums<td>10<sup>3</sup> kg</table><p dir=rtl>שלום עולם")
    printed = page.pdf()
    seen = seen_prompts(handle := load(tiny_folder, max_model_len=4000), monkeypatch)
    with chat_page(handle, **SHORT) as url:
        page.goto(url)
        (chat := Chat(page)).box.fill("Sum up")
        expect(chat.meter).to_be_visible()
        for name, content, reason in [
            ("scan.pdf", scan("A"), "scan.pdf has no text"),
            ("locked.pdf", (SAMPLES / "locked.pdf").read_bytes(), "locked.pdf is locked"),
            ("long.txt", b" dog" * 5000, re.compile(r"long.txt does not fit: it takes 5,0\d\d tokens.*reads 4,000")),
        ]:
            chat.attach(name, content)
            expect(chat.problem).to_contain_text(reason)
        snap(page, "documents-refused")
        chat.attach("report.docx", REPORT_DOCX)
        chat.attach("invoice.pdf", joined(printed, scan("A")))
        chat.attach("prices.html", WEB_PAGE + b'<img src="/fetched">')
        expect(chat.root.locator(".chip").nth(1)).to_contain_text("cannot see scanned page 2")
        expect(chat.button("Attach its source")).to_be_visible()
        snap(page, "documents-attached")
        chat.ask("Sum up")
        for part in ("| Pears | July | 7 |", "Invoice\nPlums 10^3", "שלום עולם", "# Prices\n\nPears cost 3.\n```"):
            assert part in seen[-1].text
        assert not [address for address in page.requested if "fetched" in address]

        chat.attach("prices.html", WEB_PAGE)
        chat.button("Attach its source").click()
        chat.ask("Review it")
        assert f"prices.html.txt:\n```\n{WEB_PAGE.decode()}\n```\n\nReview it" in seen[-1].text
        page.reload()
        expect(chat.root.locator(".files").first).to_contain_text("cannot see scanned page 2")
        snap(page, "documents-sent")

        for name in ("a.txt", "b.txt"):  # each fits alone
            chat.attach(name, b" dog" * 2500)
        chat.type("Compare")
        expect(chat.problem).to_contain_text(re.compile(r"reads 4,000 tokens at most. It takes 5,0\d\d tokens"))


def test_the_page_gives_a_vision_model_scanned_pages_also_after_a_reload(page, load, monkeypatch):
    seen = seen_prompts(handle := load(VISION, max_model_len=2048), monkeypatch)
    with chat_page(handle, **SHORT) as url:
        page.goto(url)
        (chat := Chat(page)).attach("scan.pdf", scan("A", "B"))
        chat.ask("Read it")
        page.reload()
        chat.root.locator("summary", has_text="scan.pdf").click()
        expect(chat.root.get_by_alt_text("scan.pdf, page 2")).to_be_visible()
        snap(page, "documents-scanned")
        chat.ask("Again")
        first, second = ([image.digest for image in prompt.images] for prompt in seen)
        assert len(set(first)) == 2
        assert second == first


def test_the_page_shows_how_far_a_long_prompt_is(page, tiny_folder, load, monkeypatch):
    monkeypatch.setattr("sideloop_engine.serving.prompt_clock._LEAST_SECONDS", 1e-9)
    handle = load(tiny_folder, max_num_batched_tokens=64)
    with chat_page(handle, **SHORT) as url:
        page.goto(url)
        chat, bar = Chat(page), page.get_by_role("progressbar", name="Prompt read")
        with Gate(handle) as gate:
            chat.attach("long.txt", b" dog" * 600)
            chat.send("Sum up")
            gate.wait()
            expect(chat.root.locator(".status")).to_have_text(re.compile(r"Reading 6\d\d tokens"))
            gate.step(4)
            share = gate.plans[-1][0].first_position / int(chat.meter.get_attribute("aria-valuenow"))
            expect(bar).to_have_js_property("value", round(share, 3))
            expect(chat.root.locator(".prompt-progress")).to_have_text(TIME_LEFT)
            snap(page, "prompt-progress")
        chat.wait_until_done()
        expect(bar).to_have_count(0)


@pytest.fixture(scope="module")
def lab(browser, tmp_path_factory):
    setup = f"""
        import sys, sideloop
        sys.path.append({str(TESTS)!r})
        from sideloop_engine.serving import prompt_clock
        from support import Gate
        prompt_clock._LEAST_SECONDS = 1e-9
        handle = sideloop.load({str(VISION)!r}, max_model_len=4096, max_num_batched_tokens=64)
    """
    with running_lab(new_page(browser), tmp_path_factory.mktemp("lab"), setup) as lab:
        lab.begin()
        yield lab


def test_the_widget_reads_documents_and_scans(lab):
    chat = Chat(lab.run(f"chat = sideloop.notebook.ChatWidget(handle, **{SHORT}); chat").output)
    expect(chat.meter).to_be_visible()
    chat.attach("long.txt", b" dog" * 5000)
    expect(chat.problem).to_contain_text(re.compile(r"takes [\d,]+ tokens, and the model reads 4,096"))
    chat.attach("report.docx", REPORT_DOCX)
    chat.attach("mixed.pdf", joined(REPORT_PDF, scan("A")))
    expect(chat.root.locator(".chip").last).to_contain_text("page 3")
    snap(lab.page, "documents-widget")
    chat.ask("Sum up")
    chat.edit(0, "Shorter")
    expect(chat.questions).to_have_text("Shorter")
    chat.wait_until_done()
    lab.run("""
        picture, text = chat.conversation.messages[0]["content"]
        assert picture["image"].size == (1200, 1600)
        assert all(part in text["text"] for part in ("| Pears | July | 7 |", "[Page 3, which is scanned]", "Shorter"))
    """)


@pytest.mark.parametrize(
    "code",
    [
        "chat = sideloop.notebook.ChatWidget(handle, max_tokens=3); stream = chat.send(' cat' * 300); chat",
        "stream = handle.stream(' dog' * 300, max_tokens=3); stream",
    ],
    ids=["widget", "stream"],
)
def test_a_notebook_shows_how_far_a_long_prompt_is(lab, code):
    shown = lab.run(f"gate = Gate(handle); {code}").output.get_by_text(TIME_LEFT).filter(visible=True)
    lab.run("gate.wait(); gate.step(3)")
    expect(shown).to_have_count(1)
    snap(lab.page, "prompt-progress-notebook")
    lab.run("gate.__exit__(); _ = stream.result()")
    expect(shown).to_have_count(0)
