"""Views lose nothing to a slow page, to cells that are moved, copied or deleted, or to the end of their kernel."""

import contextlib
import re

import pytest
from playwright.sync_api import expect

from browser import new_page
from chat_page import Chat
from lab import FRONT_ENDS, Lab, running_lab, saved_html
from support import eventually, slow

SETUP = """
import asyncio, ipywidgets, sideloop, time
from sideloop._views import cells
from sideloop.notebook import ChatWidget
%load_ext sideloop
handle = sideloop.load({folder!r}, num_threads=1)
runner = handle._host.model().runner

async def unhurried(plan, execute=runner.execute):  # so that an endless reply costs little
    await asyncio.sleep(0.05)
    return await execute(plan)

runner.execute = unhurried
ENDLESS, SHORT = (dict(allowed_token_ids=[70], max_tokens=count) for count in (10**5, 3))
"""
STREAM = "handle.stream('Hi', **ENDLESS)"
CHAT = "ChatWidget(handle, **SHORT)"
PUTTING_BACK = {"undo": ("delete-cell", "undo-cell-action"), "paste": ("cut-cell", "paste-cell-above")}
# The other tests are slow ones in Notebook 7.
quick_in_both = pytest.mark.parametrize("shared_lab", FRONT_ENDS, indirect=True)


@pytest.fixture(scope="module", params=["jupyterlab", slow("notebook")])
def shared_lab(request, browser, tmp_path_factory, tiny_folder):
    setup = SETUP.format(folder=str(tiny_folder))
    with running_lab(new_page(browser), tmp_path_factory.mktemp("lab"), setup, request.param) as lab:
        yield lab


@pytest.fixture
def little_time_to_undo(lab):
    lab.run_aside("usual, cells.UNDO_SECONDS = cells.UNDO_SECONDS, 0.3")
    yield
    lab.run_aside("cells.UNDO_SECONDS = usual")


@contextlib.contextmanager
def slow_scripts(lab):
    """anywidget's two seconds for a script to start are over at once."""
    lab.page.evaluate("""() => {
        const { timeout } = AbortSignal;
        window.restore = () => { AbortSignal.timeout = timeout };
        window.wasHurried = false;
        AbortSignal.timeout = (ms) => {
            if (ms !== 2000) return timeout.call(AbortSignal, ms);
            const controller = new AbortController();
            queueMicrotask(() => controller.abort());
            window.wasHurried = true;
            return controller.signal;
        };
    }""")
    try:
        yield
    finally:
        lab.page.evaluate("restore()")
    assert lab.page.evaluate("wasHurried")


def assert_counts_up(locator):
    def count():
        found = re.search(r"([\d,]+) tokens", locator.inner_text())
        return int(found[1].replace(",", "")) if found else 0

    before = count()
    eventually(lambda: count() > before + 3, "more tokens")


def stop(cell):
    cell.button("Stop").click()
    expect(cell.output).to_contain_text("stopped", use_inner_text=True)


@quick_in_both
def test_a_stream_whose_script_starts_late_is_live_and_its_end_is_saved(lab):
    with slow_scripts(lab):
        cell = lab.run(STREAM)
        assert_counts_up(cell.view)
    stop(cell)
    assert "stopped" in saved_html(lab.save(), 0)


def test_a_reply_that_ends_before_its_script_starts_is_kept(lab):
    lab.page.evaluate("""() => {
        const { createObjectURL } = URL;
        URL.createObjectURL = (blob) => {
            URL.createObjectURL = createObjectURL;
            for (const end = performance.now() + 2200; performance.now() < end; );
            return createObjectURL(blob);
        };
    }""")
    cell = lab.run("%%ask max_tokens=3 allowed_token_ids=[70]\nHi")
    assert_counts_up(lab.run(STREAM).view)  # by now, the first script has started too
    stop(lab.cell(1))
    assert "3 tokens" in cell.text
    assert "3 tokens" in saved_html(lab.save(), 0)
    expect(cell.button("Stop")).to_have_count(0)


def test_a_page_that_is_behind_leaves_the_kernels_newer_output_alone(lab):
    cell = lab.run(f"stream = {STREAM}\nstream")
    assert_counts_up(cell.view)
    lab.run("""
        for view in sideloop._views.live._unfinished:
            if getattr(view.scene, "_streams", list)() == [stream]:
                view.send_state = lambda key=None: None
        stream.cancel()
    """)
    expect(cell.output).to_contain_text("stopped")
    assert "stopped" in saved_html(lab.save(), 0)


@pytest.mark.parametrize("code", [CHAT, f"ipywidgets.VBox([{CHAT}])"], ids=["alone", "in a layout"])
@quick_in_both
def test_a_chat_whose_script_starts_late_answers_and_keeps_its_draft_when_moved(lab, code):
    lab.run("pass")
    with slow_scripts(lab):
        chat = Chat(lab.run(code).output)
        chat.ask("Hi")
    expect(chat.root).to_contain_text("3 tokens")
    chat.box.fill("Not sent yet")
    chat.attach("notes.txt", b"Pears")
    lab.cell(1).do("move-cell-up")
    moved = Chat(lab.cell(0).output)
    expect(moved.box).to_have_value("Not sent yet")
    lab.cell(0).do("cut-cell", "paste-cell-above")
    expect(moved.box).to_have_value("Not sent yet")
    expect(moved.root.locator(".tray")).to_contain_text("notes.txt")
    moved.box.press("Enter")
    expect(moved.questions).to_have_text(["Hi", "Not sent yet"])


@pytest.mark.parametrize("way", PUTTING_BACK)
def test_cells_that_are_put_back_keep_their_stream_and_their_chat(lab, way, little_time_to_undo):
    stream, chat = lab.run(STREAM), lab.run(f"display({CHAT})")
    Chat(chat.output).ask("Hi")
    assert_counts_up(stream.view)
    with lab.busy(on_any_kernel=True):  # so that the time to undo cannot run out, however slow the machine is
        for cell in (stream, chat):
            cell.do(*PUTTING_BACK[way])
            expect(cell.view).to_be_visible()
        lab.start("pass")  # which tells the kernel that those cells were deleted
    lab.run("import gc; await asyncio.sleep(2 * cells.UNDO_SECONDS); gc.collect()")
    assert_counts_up(stream.view)
    Chat(chat.output).ask("Again")
    expect(Chat(chat.output).questions).to_have_text(["Hi", "Again"])
    stop(stream)


@quick_in_both
def test_a_cell_may_run_between_cut_and_paste_and_what_ended_meanwhile_shows_its_end(lab):
    going, ending, _ = lab.run(STREAM), lab.run(f"stream = {STREAM}\nstream"), lab.run("pass")
    assert_counts_up(ending.view)
    for cell, code in ((going, "pass"), (ending, "stream.cancel()")):
        cell.do("cut-cell")
        lab.run_aside(code)
        cell.do("paste-cell-above")
    expect(ending.output).to_contain_text("stopped", use_inner_text=True)
    assert_counts_up(going.view)
    stop(going)


def test_a_deleted_cell_stops_its_reply_in_the_end_and_says_so_if_it_comes_back(lab, little_time_to_undo):
    stream, chat = lab.run(STREAM), lab.run("display(ChatWidget(handle, **ENDLESS))")
    listing = lab.run("handle")
    Chat(chat.output).send("Hi")
    expect(listing.button("Stop")).to_have_count(2)
    stream.do("extend-marked-cells-below", "delete-cell")
    expect(lab.cell(0).view).to_contain_text("Nothing is running")
    lab.run_aside("import gc; gc.collect()")
    lab.do("notebook:undo-cell-action")
    expect(stream.output).to_contain_text("stopped", use_inner_text=True)
    expect(Chat(chat.output).root).to_contain_text("stopped")
    assert all("stopped" in saved_html(lab.save(), index) for index in range(2))
    Chat(chat.output).send("Again")
    expect(Chat(chat.output).questions).to_have_text(["Hi", "Again"])
    Chat(chat.output).box.press("Escape")
    Chat(chat.output).wait_until_done()


def test_a_deleted_chat_does_not_keep_a_replaced_model_loaded(lab, little_time_to_undo, tiny_folder):
    lab.run(f"import weakref; other = sideloop.load({str(tiny_folder)!r}, num_threads=1); old = weakref.ref(other)")
    cell = lab.run("display(ChatWidget(other, **SHORT))")
    Chat(cell.output).ask("Hi")
    cell.do("delete-cell")
    is_kept = "print(id(other) in dict(sideloop._output_history._kept))"
    eventually(lambda: "True" in lab.run_aside(is_kept))
    lab.run_aside("del other")
    assert "None" in lab.run_aside("print(old())")


@quick_in_both
def test_a_duplicated_chat_is_only_a_copy_until_it_runs_or_the_original_goes(lab):
    original, copy = lab.run(CHAT), lab.cell(1)
    Chat(original.output).ask("Hi")
    original.do("duplicate-below")
    expect(copy.output).to_contain_text("A copy of another cell's chat", use_inner_text=True)
    expect(copy.button("Clear")).to_have_count(0)
    lab.snap_every_look("notebook-copy")
    Chat(copy.run().output).ask("Other")
    Chat(copy.output).button("Clear").click()
    expect(Chat(copy.output).questions).to_have_count(0)
    expect(Chat(original.output).questions).to_have_text(["Hi"])
    original.do("duplicate-below")
    expect(copy.output).to_contain_text("A copy")
    original.do("delete-cell")
    Chat(lab.cell(0).output).ask("Again")
    expect(Chat(lab.cell(0).output).questions).to_have_text(["Hi", "Again"])


def test_a_chat_that_two_cells_show_on_purpose_is_live_in_both(lab):
    first, second = Chat(lab.run(f"chat = {CHAT}\nchat").output), Chat(lab.run("chat").output)
    second.ask("Hi")
    first.ask("Again")
    expect(second.questions).to_have_text(["Hi", "Again"])


@quick_in_both
def test_a_question_waits_for_a_slider_that_was_moved_while_a_cell_runs(lab):
    cell = lab.run("""
        chat, slider = ChatWidget(handle, allowed_token_ids=[70], max_tokens=2), ipywidgets.IntSlider(2, max=5)
        slider.observe(lambda change: chat.conversation.settings.update(allowed_token_ids=[70 + change.new]), "value")
        display(slider, chat)
    """)
    chat = Chat(cell.output)
    with lab.busy():
        chat.ask("With no slider moved, this need not wait")
    with lab.busy(on_any_kernel=True):
        for key, value in (("Home", "0"), ("End", "5")):  # the page holds the second back until the first is answered
            cell.output.get_by_role("slider").first.press(key)
            expect(cell.output.locator(".widget-readout")).to_have_text(value)
        chat.type("Hi")
        expect(chat.root.locator("[data-waiting]")).to_be_visible()
        lab.snap_every_look("notebook-slider")
    expect(chat.questions).to_have_count(2)
    chat.wait_until_done()
    lab.run("assert chat.conversation.messages[-1]['content'] == handle.tokenizer.decode([75, 75])")


@quick_in_both
def test_keys_that_are_pressed_in_a_view_are_not_the_notebooks_shortcuts(lab):
    stream, chat = lab.run(STREAM), Chat(lab.run(CHAT).output)
    chat.button("Settings").click()
    chat.root.get_by_label("System prompt").press_sequentially("be brief")
    expect(chat.root.get_by_label("System prompt")).to_have_value("be brief")
    stream.button("Stop").press("Enter")
    expect(stream.output).to_contain_text("stopped", use_inner_text=True)
    assert [cell.cell_type for cell in lab.save().cells] == ["code", "code"]


def test_views_go_on_after_a_reload_with_the_draft(lab):
    stream, chat = lab.run(STREAM), Chat(lab.run(CHAT).output)
    chat.ask("Hi")
    chat.box.fill("Not sent yet")
    lab.reload()
    expect(chat.box).to_have_value("Not sent yet")
    with lab.busy():
        assert_counts_up(stream.view)
        stop(stream)
        chat.box.press("Enter")
        expect(chat.questions).to_have_text(["Hi", "Not sent yet"])


def test_a_chat_says_so_while_it_has_no_connection_and_outlasts_lost_requests(lab):
    cell = lab.run(CHAT)
    chat = Chat(cell.output)
    chat.ask("Hi")
    lab.page.evaluate("""() => {
        const { send } = WebSocket.prototype;
        window.numLost = 0;
        WebSocket.prototype.send = function (data) {
            const text = typeof data === "string" ? data : new TextDecoder().decode(data);
            if (!/"method":"(ask|clear)"/.test(text)) return send.call(this, data);
            if (++numLost === 2) WebSocket.prototype.send = send;
        };
    }""")
    chat.type("Lost")
    chat.button("Clear").click()
    eventually(lambda: lab.page.evaluate("numLost") == 2)
    with lab.disconnected():
        expect(cell.view).to_contain_text("no connection to the kernel")
        lab.snap_every_look("notebook-offline")
    expect(cell.view).not_to_contain_text("no connection")
    expect(chat.problem).to_contain_text("The connection dropped")
    expect(chat.box).to_have_value("Lost")
    chat.ask("Again")
    expect(chat.questions).to_have_text(["Hi", "Again"])
    chat.button("Clear").click()
    expect(chat.questions).to_have_count(0)


@pytest.mark.parametrize("ending", [Lab.kill_kernel, slow(Lab.restart_kernel), Lab.shut_kernel_down])
def test_with_the_kernel_gone_nothing_looks_live_and_nothing_is_lost(lab, ending):
    stream, alone = lab.run(STREAM), lab.run("ChatWidget(handle, **ENDLESS)")
    nested = lab.run(f"ipywidgets.VBox([{CHAT}])")
    Chat(nested.output).ask("Inside")
    Chat(alone.output).send("Hi")
    Chat(alone.output).box.fill("Not sent <b>yet")
    assert_counts_up(stream.view)
    ending(lab)
    for cell, text in ((alone, "Not sent <b>yet"), (nested, "Inside")):
        expect(cell.output).to_contain_text("kernel has ended", use_inner_text=True)
        expect(cell.output).to_contain_text(text, use_inner_text=True)
    expect(stream.output).to_contain_text("Stopped before its end", use_inner_text=True)
    expect(lab.page.locator(".jp-OutputArea").locator("button, textarea")).to_have_count(0)
    lab.snap_every_look(f"notebook-{ending.__name__}")
    notebook = lab.save()
    assert "Stopped before its end" in saved_html(notebook, 0)
    assert re.search("Stopped before its end|The model has been closed", saved_html(notebook, 1))
