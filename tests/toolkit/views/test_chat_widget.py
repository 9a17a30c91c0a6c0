"""ChatWidget in a real JupyterLab."""

import io
import re

import pytest
from playwright.sync_api import expect

from browser import assert_grows, snap
from chat_page import Chat
from tiny_vision import ONE_TILE, SMOL_VLM, disc

pytestmark = pytest.mark.slow
ENDLESS = "ignore_eos=True, max_tokens=8000"


def test_typing_sending_and_stopping_all_get_past_a_running_cell(lab):
    question = "What is the capital of Peru? def __init__(self): a*b*c"
    chat = Chat(lab.run(f"chat = sideloop.notebook.ChatWidget(handle, {ENDLESS})\nchat").output)
    with lab.busy():
        chat.box.press_sequentially(question)
        chat.box.press("Enter")
        expect(chat.questions).to_have_text([question])
        assert_grows(chat.replies)
        chat.button("Stop").click()
        expect(chat.root).to_contain_text("stopped")
        chat.edit(0, "And of Chile?")
        expect(chat.questions).to_have_text(["And of Chile?"])
        assert_grows(chat.replies)
        snap(lab.page, "widget")
        chat.button("Clear").click()
        expect(chat.questions).to_have_count(0)
        chat.type("word " * 9000)
        expect(chat.problem).to_contain_text("too long")
    lab.run("while handle.stats().running: time.sleep(0.01)\nassert chat.conversation.messages == []")


def test_it_goes_on_through_a_reload_and_is_saved_without_a_kernel(lab):
    earlier = [{"role": "user", "content": "Hi <b>"}, {"role": "assistant", "content": "**Hello**"}]
    cell = lab.run(f"sideloop.notebook.ChatWidget(handle, messages={earlier}, {ENDLESS})")
    chat = Chat(cell.output)
    expect(chat.button("Clear")).to_be_enabled()
    chat.button("Retry").click()
    assert_grows(chat.replies)
    lab.reload()
    assert_grows(chat.replies)
    chat.button("Stop").click()
    expect(chat.root).to_contain_text("stopped")
    figures = chat.root.locator(".figures").inner_text()
    lab.set_theme("Dark")
    chat.button("Settings").click()
    expect(chat.root).to_have_class(re.compile("dark"))
    snap(lab.page, "widget-dark")
    lab.set_theme("Light")
    lab.reopen_with_a_new_kernel()
    expect(cell.output).to_contain_text(figures)
    assert "Hi <b>" in cell.text
    assert "widget" not in cell.text


def test_settings_and_an_alternative_token_reach_the_conversation(lab):
    chat = Chat(lab.run("chat = sideloop.notebook.ChatWidget(handle)\nchat").output)
    with lab.busy():
        chat.button("Settings").click()
        chat.root.get_by_label("System prompt").press_sequentially("Be brief.")
        chat.root.get_by_role("spinbutton", name="Longest reply").fill("20")
        chat.button("Close settings").click()
        chat.ask("Why is the sky blue?")
        expect(chat.root).to_contain_text("20 tokens")
        chat.button("Token probabilities").click()
        tokens = chat.root.locator(".sl-token")
        start = "".join(tokens.all_text_contents()[:4]) + chat.choose_alternative(4, 2)
        expect(chat.root.locator(".sl-token-text")).to_have_text(re.compile(f"^{re.escape(start)}."))
        chat.wait_until_done()
    lab.run(f"""
        system, _, reply = chat.conversation.messages
        assert system["content"] == "Be brief." and reply["content"].startswith({start!r})
    """)


def test_a_message_stays_in_the_box_while_an_earlier_click_waits_for_the_kernel(lab):
    chat = Chat(lab.run("chat = sideloop.notebook.ChatWidget(handle, max_tokens=3)\nchat").output)
    lab.run("sideloop._views.early_messages._listeners.clear()  # as under ipykernel 6")
    with lab.busy(on_any_kernel=True):
        chat.button("Why is the sky blue?").click()
        chat.type("And the sea?")
    expect(chat.root).to_contain_text("3 tokens")
    expect(chat.box).to_have_value("And the sea?")


def test_a_change_that_overtakes_the_first_state_is_shown(lab):
    cell = lab.run("""
        chat = sideloop.notebook.ChatWidget(handle)
        def overtaken(message, receive=chat._view.receive):
            del chat._view.receive
            answer = receive(message)
            chat.send("word " * 9000)
            return answer
        chat._view.receive = overtaken
        chat
    """)
    expect(Chat(cell.output).root).to_contain_text("too long")


def test_running_its_cell_again_stops_the_reply(lab):
    cell = lab.run(f"sideloop.notebook.ChatWidget(handle, {ENDLESS})")
    Chat(cell.output).send("Why is the sky blue?")
    cell.run()
    lab.run("for _ in range(500): time.sleep(0.01 * handle.stats().running)\nassert not handle.stats().running")


def test_a_chat_whose_cell_has_run_again_lives_only_if_the_user_or_the_history_holds_it(lab, tiny_folder):
    lab.run(f"import gc, weakref\nother = sideloop.load({str(tiny_folder)!r})\nalive = weakref.ref(other)")
    cell = lab.run("kept = sideloop.notebook.ChatWidget(other, max_tokens=3, allowed_token_ids=[70])\nkept")
    cell.run("del other")
    chat = Chat(cell.run("kept").output)
    chat.ask("Hi")
    expect(chat.root).to_contain_text("3 tokens")
    cell.run("del kept")
    lab.run("assert len(Out[max(Out)].conversation.messages) == 2")  # its turns stay in the history
    lab.run("sideloop._bridge.history.replace_output(get_ipython(), Out[max(Out)], None)")
    lab.run("gc.collect(); gc.collect()\nassert alive() is None")


def test_it_answers_about_an_uploaded_picture_inside_a_layout(lab):
    widget = f"sideloop.notebook.ChatWidget(sideloop.load({SMOL_VLM!r}, **{ONE_TILE}), max_tokens=16)"
    chat, picture = Chat(lab.run(f"import ipywidgets\nipywidgets.VBox([{widget}])").output), io.BytesIO()
    disc("blue").save(picture, "PNG")
    chat.attach("shape.png", picture.getvalue())
    chat.send("What colour is the circle?")
    expect(chat.replies).to_contain_text(re.compile("blue", re.IGNORECASE))
    snap(lab.page, "widget-image")


def test_a_slider_steers_the_next_reply_and_the_lens_shows_beside_it(lab):
    cell = lab.run("""
        import ipywidgets
        cheer = handle.steering(["It was wonderful."], ["It was terrible."], layer=16, raw=True)
        chat, slider = sideloop.notebook.ChatWidget(handle, max_tokens=12), ipywidgets.IntSlider(0, max=3)
        slider.observe(lambda change: chat.conversation.settings.update(steer=change.new * cheer), "value")
        display(slider, chat)
    """)
    cell.output.get_by_role("slider").first.press("End")
    lab.run("assert slider.value == 3")
    Chat(cell.output).ask("How is the weather?")
    lab.run("""
        plain, steered = (handle.generate("How is the weather?", max_tokens=12, steer=s * cheer).text for s in (0, 3))
        assert chat.conversation.messages[-1]["content"] == steered != plain
    """)
    lab.begin()
    lens = lab.run('handle.lens("The Eiffel Tower is in the city of", raw=True)').output
    expect(lens.locator("tbody tr")).to_have_count(30)
    expect(lens.locator("tbody tr").first.locator("td").last).to_have_attribute("title", re.compile("%  ' Paris'"))
    snap(lab.page, "lens")
