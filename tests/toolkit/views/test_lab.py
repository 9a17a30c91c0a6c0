"""The notebook views in a real JupyterLab and Notebook 7, mostly while another cell keeps the kernel busy."""

import json
import re

import bs4
import nbconvert
import pytest
from playwright.sync_api import expect

from browser import HOSTILE, assert_grows, assert_stayed_text, snap
from lab import CLICKS_GET_THROUGH, saved_html
from support import SMOL, eventually, slow

ENDLESS = "ignore_eos=True, max_tokens=8000"
SKY = f'handle.stream("Why is the sky blue?", {ENDLESS})'
SLEEP, SPIN = "time.sleep(0.05)", "pass"


@pytest.fixture(autouse=True)
def nothing_is_left_running(lab):
    yield
    lab.begin()
    lab.run("""
        deadline = time.monotonic() + 20
        while (stats := handle.stats()).running + stats.waiting:
            assert time.monotonic() < deadline, stats
            time.sleep(0.01)
    """)


def snap_both_themes(lab, name, height=760):
    if snap(lab.page, name, height):
        lab.set_theme("Dark")
        snap(lab.page, f"{name}-dark", height)
        lab.set_theme("Light")


@pytest.mark.parametrize("step", [SLEEP, slow(SPIN)])
def test_stop_gets_past_a_running_cell(lab, step):
    live = lab.run(SKY)
    with lab.busy(step):
        assert_grows(live.view)
        live.button("Stop").click()
        expect(live.output).to_contain_text("stopped")
        expect(live.button("Stop")).to_have_count(0)
        lab.wait_for_kernel("busy" if CLICKS_GET_THROUGH else "idle")


@pytest.mark.slow
@pytest.mark.skipif(not CLICKS_GET_THROUGH, reason="needs ipykernel 7")
def test_stop_ends_a_cell_that_shows_a_stream(lab):
    cell = lab.start(f"{SKY}.show()\nprint('Went', 'on')")
    assert_grows(cell.view)
    cell.button("Stop").click()
    expect(cell.output).to_contain_text("Went on")


@pytest.mark.slow
def test_stop_says_that_it_waits_on_a_kernel_that_holds_clicks_back(lab):
    live = lab.run(SKY)
    lab.run("sideloop._views.early_messages._listeners.clear()  # as under ipykernel 6")
    with lab.busy(on_any_kernel=True):
        live.button("Stop").click()
        expect(live.button("Stop: waiting for the running cell")).to_be_visible()
        assert_grows(live.view)
        snap(lab.page, "notebook-waiting")
    expect(live.output).to_contain_text("stopped")


@pytest.mark.slow
def test_a_stream_goes_on_after_a_reload_and_its_end_is_saved(lab):
    live = lab.run(f"stream = {SKY}\nstream")
    with lab.busy():
        assert_grows(live.view)
        lab.reload()
        assert_grows(live.view)
        assert "Stop" not in saved_html(lab.save(), 0)
        live.button("Stop").click()
        expect(live.output).to_contain_text("stopped")
    count = lab.run("print(f'{len(stream.result().token_ids):,} tokens')").printed
    assert re.search(f">{count} .*stopped", saved_html(lab.save(), 0))


@pytest.mark.slow
def test_a_stream_that_ended_with_no_page_open_shows_its_end(lab):
    live = lab.run(f"stream = {SKY}\nstream")
    with lab.busy():
        assert_grows(live.view)
    lab.start("while not os.path.exists('away'): time.sleep(0.01)\nstream.cancel(); time.sleep(1); os.remove('away')")
    assert "stopped" not in saved_html(lab.save(), 0)
    url, flag = lab.page.url, lab.folder / "away"
    lab.page.goto("about:blank")
    flag.touch()
    eventually(lambda: not flag.exists())
    lab.page.goto(url)
    lab.wait_until_open()
    expect(live.output).to_contain_text("stopped")
    assert "stopped" in saved_html(lab.save(), 0)


@pytest.mark.parametrize(
    "code",
    [
        SKY,
        slow(f"stream = {SKY}\nstream"),
        slow(f"sideloop.notebook.compare('Hi', handle, [{{'seed': 1}}], {ENDLESS})"),
        slow(f"(chat := globals().get('chat') or handle.conversation()).stream('Hi', {ENDLESS})"),
    ],
    ids=["bare", "named", "comparison", "conversation"],
)
def test_running_a_cell_again_stops_its_old_reply(lab, code):
    live, listing = lab.run(code), lab.run("handle")
    live.run()
    live.run(f"# Edited\n{code}")
    with lab.busy():
        assert_grows(live.view)
        expect(listing.button("Stop")).to_have_count(1)
        live.button("Stop").click()
        expect(listing.view).to_contain_text("Nothing is running")


@pytest.mark.slow
def test_running_a_cell_again_spares_a_stream_that_is_held(lab):
    live = lab.run(f"held = globals().get('held', [])\nheld.append({SKY})\nheld[-1]")
    live.run()
    check = "size = len(held[0].text)\nwhile len(held[0].text) == size: assert held[0].read() is not None\nprint(held)"
    assert lab.run(check).printed.count("running") == 2
    lab.run("for stream in held: stream.cancel()")


@pytest.mark.slow
def test_a_handle_lists_what_runs_and_stops_each(lab):
    listing = lab.run("handle")
    expect(listing.view).to_contain_text("Nothing is running")
    lab.run(f"""
        stream, future = {SKY}, handle.submit("Name a fruit.", {ENDLESS})
        batch = handle.batch(["Count to ten."] * 2, progress=False, {ENDLESS})
    """)
    with lab.busy():
        expect(listing.button("Stop")).to_have_count(3)
        expect(listing.view).to_contain_text(re.compile(r"Stream\s*\d+ tokens"))
        snap_both_themes(lab, "notebook-handle")
        for left, kind in zip((2, 1, 0), ("Future", "Batch", "Stream"), strict=True):
            listing.button(f"Stop {kind}").click()
            expect(listing.button(f"Stop {kind}")).to_have_count(0)
            expect(listing.button("Stop")).to_have_count(left)
    ended = lab.run("print(stream.result().finish_reason, future.cancelled(), batch.results())")
    assert ended.printed == "abort True [None, None]"


@pytest.mark.slow
def test_no_view_keeps_a_handle_alive(lab, tiny_folder):
    cell = lab.run(f"""
        import gc, threading, weakref
        def engines(): return sum(thread.name == "sideloop-engine" for thread in threading.enumerate())
        before, other = engines(), sideloop.load({str(tiny_folder)!r})
        display(other, other.generate("Hi", max_tokens=3, logprobs=2))
        other.batch(["Hi"], max_tokens=1).results();
    """)
    expect(cell.output).to_contain_text("Nothing is running")
    lab.run("gone = weakref.ref(other); del other; gc.collect(); assert gone() is None")
    lab.run("while engines() > before: time.sleep(0.01)")
    expect(cell.output).to_contain_text("closed")
    cell.view.locator(".sl-token").first.click()
    cell.view.locator(".sl-alternatives button").last.click()
    expect(cell.view).to_contain_text("The handle that wrote this reply is gone")


@pytest.mark.slow
def test_a_batch_shows_its_progress_results_and_failures_and_stops(lab):
    live = lab.run("""
        prompts = [f"What is {n} + <b>{n}</b>?" for n in range(5000)]
        prompts[2] = None
        batch = handle.batch(prompts, max_tokens=8)
        batch
    """)
    with lab.busy():
        expect(live.view).to_contain_text(re.compile(r"\d+ of 5,000 rows · 1 failed · .* about \d+ .* left"))
        expect(live.view).to_contain_text("What is 0 + <b>0</b>?")
        expect(live.view).to_contain_text("InvalidRequestError")
        snap_both_themes(lab, "notebook-batch")
        live.button("Stop").click()
        expect(live.output).to_contain_text("stopped")
        expect(live.view).to_have_count(0)
    count = lab.run("print(sum(row is not None for row in batch.results(return_exceptions=True)))").printed
    assert f">{count} of 5,000 rows · 1 failed · stopped" in saved_html(lab.save(), 0)


@pytest.mark.slow
def test_a_saved_notebook_shows_final_states_under_a_new_kernel(lab):
    cells = {
        "Paris": lab.run("handle.stream('What is the capital of France?', max_tokens=12)"),
        "top_k=1": lab.run("sideloop.notebook.compare('Hi', handle, [{'top_k': 1}, {'seed': 1}], max_tokens=3)"),
        "150 of 150 rows · done": lab.run("rows = handle.batch(['Hi'] * 150, max_tokens=1).results()"),
        "20 of 20 rows · done": lab.run("handle.batch(['Hi'] * 20, max_tokens=1)"),
        "Tokens by probability": lab.run("handle.generate('Hi', max_tokens=3, logprobs=2)"),
        SMOL: lab.run("handle"),
        "tokens/s": lab.run(SKY),  # still running when it is saved
    }
    with lab.busy():
        for text, cell in cells.items():
            expect(cell.output).to_contain_text(text)
    lab.reopen_with_a_new_kernel()
    notebook = lab.save()
    page, _ = nbconvert.HTMLExporter().from_notebook_node(notebook)
    outputs = bs4.BeautifulSoup(page, "html.parser").select(".jp-CodeCell")
    for index, (text, cell) in enumerate(cells.items()):
        assert text in saved_html(notebook, index)
        assert text in "".join(output.get_text() for output in outputs[index].select(".jp-OutputArea-output"))
        lab.page.evaluate("index => jupyterapp.shell.currentWidget.content.scrollToItem(index)", index)
        expect(cell.output).to_contain_text(text, use_inner_text=True)
        assert not re.search("widget|Stop", cell.text)


@pytest.mark.slow
def test_a_click_on_an_alternative_token_continues_from_it(lab):
    cell = lab.run("output = handle.generate('Name a colour.', max_tokens=24, logprobs=5)\noutput")
    wanted = lab.run("""
        import json
        step = output.logprobs[2]
        start = [*output.token_ids[:2], sorted(step, key=lambda token: step[token].rank)[1]]
        print(json.dumps(handle.generate('Name a colour.', max_tokens=24, reply_start=start).text))
    """)
    wanted, tokens = json.loads(wanted.printed), cell.view.locator(".sl-token")
    expect(tokens.first).to_be_visible()
    assert wanted not in cell.text
    titles = [tokens.nth(index).get_attribute("title") for index in range(2)]
    with lab.busy():
        tokens.nth(2).click()
        snap(lab.page, "notebook-tokens")
        cell.view.locator(".sl-alternatives button").nth(1).click()
        expect(cell.view.locator(".sl-token-text")).to_contain_text(wanted.split("\n")[0])
        assert [tokens.nth(index).get_attribute("title") for index in range(2)] == titles
        snap_both_themes(lab, "notebook-tokens-chosen")
        tokens.nth(2).click()  # and back again
        cell.view.locator(".sl-alternatives button").first.click()
        expect(cell.view.locator(".sl-token-text")).not_to_contain_text(wanted.split("\n")[0])
        expect(tokens.first).to_be_visible()
    assert saved_html(lab.save(), 0).count("<span title=") == tokens.count()


@pytest.mark.slow
def test_tokens_are_whole_characters(lab):
    cell = lab.run("handle.stream('你好 🌊 ' * 7 + '你好 🌊', raw=True, max_tokens=12, logprobs=3)")
    expect(cell.view.locator(".sl-token-text")).to_contain_text("你好 🌊")
    shown = re.findall(r'<span title="[^"]*"[^>]*>([^<]*)', saved_html(lab.save(), 0))
    assert "你好 🌊" in "".join(shown)


@pytest.mark.slow
def test_a_result_keeps_text_as_text(lab):
    for logprobs in (None, 2):
        cell = lab.run(f"""
            output = handle.generate('Hi', max_tokens=1, logprobs={logprobs})
            output.outputs[0].text = {HOSTILE!r}
            output
        """)
        assert_stayed_text(lab.page, cell.view if logprobs else cell.output)


@pytest.mark.slow
def test_a_stream_in_an_output_widget_keeps_its_end(lab):
    cell = lab.run(f"import ipywidgets\nout = ipywidgets.Output()\ndisplay(out)\nwith out: display({SKY})")
    with lab.busy():
        assert_grows(cell.view)
        cell.button("Stop").click()
        expect(cell.view).to_contain_text("stopped")
        expect(cell.view).to_be_visible()


@pytest.mark.slow
@pytest.mark.skipif(not CLICKS_GET_THROUGH, reason="needs ipykernel 7")
def test_a_click_leaves_the_running_cells_hooks_and_output_alone(lab):
    live = lab.run(SKY)
    lab.run("hooks = []; get_ipython().events.register('post_execute', note := lambda: hooks.append(1))")
    with lab.busy("time.sleep(0.05); seen = len(hooks); print('.', end='', flush=True)") as busy:
        live.button("Stop").click()
        expect(live.output).to_contain_text("stopped")
        length = len(busy.text)
        eventually(lambda: len(busy.text) > length)
    assert lab.run("get_ipython().events.unregister('post_execute', note); print(seen)").printed == "1"


@pytest.mark.slow
def test_a_restart_leaves_the_text_and_no_dead_button(lab):
    live = lab.run(SKY)
    assert_grows(live.view)
    eventually(lambda: "The sky" in saved_html(lab.save(), 0))
    lab.restart_kernel()
    expect(live.button("Stop")).to_have_count(0)
    expect(live.output).to_contain_text("The sky", use_inner_text=True)


@pytest.mark.slow
def test_the_picture_in_the_readme(lab):
    live = lab.run('handle.stream("Why is the sky blue? Explain in depth.", min_tokens=2000)')
    lab.run("handle")
    expect(live.view).to_contain_text(re.compile(r"\d{2,} tokens"))
    lab.start("time.sleep(7)  # Stop works while this runs")
    expect(live.view).to_contain_text(re.compile(r"([6-9]\d|\d{3}) tokens ·"))
    snap(lab.page, "notebook", height=540)
    live.button("Stop").click()
    expect(live.output).to_contain_text("stopped")


@pytest.mark.slow
def test_the_chat_page_opens_in_a_cell(lab):
    cell = lab.run("sideloop.gradio.chat_interface(handle).launch(quiet=True)")
    expect(cell.output.frame_locator("iframe").get_by_text("Write a haiku").first).to_be_visible()


@pytest.mark.slow
def test_a_view_that_starts_as_a_widget_is_saved_as_html_and_works_inside_another(lab):
    cell = lab.run(f"""
        import ipywidgets
        from sideloop._views import live, stream_scene
        class Eager(live.LiveView): reads_without_script = False
        def view(): return Eager(stream_scene.StreamScene({{"": {SKY}}}, lambda _: None)).start()
        view()
    """)
    nested = lab.run("ipywidgets.VBox([ipywidgets.Label('Mine'), view()])")
    with lab.busy():
        assert_grows(cell.view)
        assert "tokens" in saved_html(lab.save(), 0)
        lab.reload()
        for shown in (cell, nested):
            assert_grows(shown.view)
            shown.button("Stop").click()
            expect(shown.output).to_contain_text("stopped")


@pytest.mark.slow
def test_without_the_anywidget_extension_the_text_is_still_live(lab):
    lab.page.route("**/extensions/anywidget/**", lambda route: route.abort())
    try:
        lab.reload()
        live = lab.run(f"stream = {SKY}\nstream")
        with lab.busy():
            assert_grows(live.output)
        lab.run("stream.cancel()")
        expect(live.output).to_contain_text("stopped")
        assert not re.search("widget|Stop", live.text)
    finally:
        lab.page.unroute("**/extensions/anywidget/**")
        lab.reload()
