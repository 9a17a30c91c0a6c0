"""The views on Colab's stack, by the messages that its front end would get. test_rerun.py runs on that stack too."""

import itertools
import re

import pytest

from jupyter import COLAB_PACKAGES, HAS_COLABS_KERNEL, running_kernel
from support import eventually

WIDGET_MIME = "application/vnd.jupyter.widget-view+json"
SHORT = "allowed_token_ids=[70], max_tokens=5"
_tickets = itertools.count()


class Output:
    """A cell's one view, as a page has it."""

    def __init__(self, kernel, cell):
        self._kernel = kernel
        kernel.read_until(lambda _: kernel.of(cell, "display_data"))
        (self.first,) = kernel.of(cell, "display_data")
        self._id = self.first["transient"]["display_id"]

    def _received(self, kind):
        return [message["content"] for message in self._kernel.messages if message["msg_type"] == kind]

    @property
    def updates(self):
        updates = self._received("update_display_data")
        return [content["data"] for content in updates if content["transient"]["display_id"] == self._id]

    def _widget_messages(self, method):
        own = [content["data"] for content in self._received("comm_msg") if content["comm_id"] == self._id]
        return [data for data in own if data["method"] == method]

    @property
    def live_forms(self):
        return [data["state"]["html"] for data in self._widget_messages("update") if "html" in data["state"]]

    def wait_until_live(self):
        self._kernel.read_until(lambda _: len(set(self.live_forms)) >= 3)

    def final(self):
        """What the notebook saves once the work is over."""
        self._kernel.read_until(lambda _: self.updates and WIDGET_MIME not in self.updates[-1])
        return self.updates[-1]

    def send(self, message):
        """As the view's script does. Return the result."""
        ticket = next(_tickets)
        data = {"method": "custom", "content": {"ticket": ticket, "message": message}}
        self._kernel.send("comm_msg", {"comm_id": self._id, "data": data})

        def answers():
            contents = [data["content"] for data in self._widget_messages("custom")]
            return [content for content in contents if content.get("ticket") == ticket]

        self._kernel.read_until(lambda _: answers())
        assert "error" not in answers()[0]
        return answers()[0]["result"]


@pytest.fixture(scope="module")
def shared_kernel(tiny, tiny_folder):
    with running_kernel("colab") as kernel:
        if not HAS_COLABS_KERNEL:
            kernel.run("import sys, types; sys.modules['google.colab'] = types.ModuleType('google.colab')")
        kernel.run(f"""
            import itertools, threading, ipywidgets, sideloop, sideloop.notebook
            %load_ext sideloop
            handle = sideloop.load({str(tiny_folder)!r})

            def slowly(tokens, logits):
                threading.Event().wait(0.02)
                return logits

            ENDLESS = dict(allowed_token_ids=[70], max_tokens=10**5, logits_processors=[slowly])
        """)
        yield kernel


@pytest.fixture
def kernel(shared_kernel):
    shared_kernel.messages.clear()
    yield shared_kernel
    assert_running(shared_kernel, 0)
    assert not [message for message in shared_kernel.messages if message["content"].get("name") == "stderr"]


@pytest.fixture(scope="module")
def reply(tiny):
    return tiny.tokenizer.decode([70] * 5)


def assert_running(kernel, count):
    census = "print(handle.stats().running + handle.stats().waiting)"
    eventually(lambda: kernel.run(census) == str(count), f"{count} requests")


def show(kernel, code, cell_id="cell"):
    cell = kernel.start(code, cell_id)
    assert kernel.finish(cell) is None, kernel.of(cell, "error")
    return Output(kernel, cell)


def test_the_kernel_has_colabs_releases(kernel):
    for name in ("anywidget", "ipykernel", "IPython", "ipywidgets", "traitlets"):
        assert kernel.run(f"import {name}; print({name}.__file__)").startswith(str(COLAB_PACKAGES))
    versions = "print(ipywidgets.__version__, ipykernel.__version__, IPython.__version__)"
    assert re.fullmatch(r"7\.7\.\d+ 6\.17\.\d+ 7\.34\.\d+", kernel.run(versions))
    assert kernel.run("print(type(get_ipython().kernel).__module__)") == (
        "google.colab._kernel" if HAS_COLABS_KERNEL else "ipykernel.ipkernel"
    )


@pytest.mark.parametrize(
    "code",
    [
        f"handle.stream('Hi', {SHORT})",
        f"handle.stream('Hi', {SHORT}).show()",
        f"%%ask {SHORT}\nHi",
        f"sideloop.notebook.compare('Hi', handle, [dict(seed=1), dict(seed=2)], {SHORT})",
        f"sideloop.notebook.compare('Hi', handle, [dict(seed=1), dict(seed=2)], {SHORT}).show()",
    ],
)
def test_a_reply_ends_as_plain_html(kernel, reply, code):
    output = show(kernel, code)
    saved = output.final() if WIDGET_MIME in output.first["data"] else output.first["data"]  # it may end that soon
    assert saved["text/plain"].count(reply) == (2 if "compare" in code else 1)
    assert reply in saved["text/html"]


def test_a_stream_is_a_live_widget_whose_stop_works(kernel):
    output = show(kernel, "stream = handle.stream('Hi', **ENDLESS); stream")
    assert WIDGET_MIME in output.first["data"]
    if HAS_COLABS_KERNEL:  # without this, Colab shows no widget of a third party
        assert "url" in output.first["metadata"][WIDGET_MIME]["colab"]["custom_widget_manager"]
    output.wait_until_live()
    output.send({"stop": ""})
    assert "stopped" in output.final()["text/html"]
    assert kernel.run("print(stream.text)") == output.final()["text/plain"].strip()


@pytest.mark.parametrize(
    ("code", "count"),
    [
        ("handle.stream('Hi', **ENDLESS)", 1),
        ("%%ask allowed_token_ids=[70] max_tokens=100000\nHi", 1),
        ("sideloop.notebook.compare('Hi', handle, [dict(seed=1), dict(seed=2)], **ENDLESS)", 2),
    ],
)
def test_each_run_of_a_cell_stops_its_last_streams_and_no_others(kernel, code, count):
    show(kernel, "handle.stream('Other', **ENDLESS)", "other")
    for _ in range(3):
        show(kernel, code)
        assert_running(kernel, 1 + count)
    kernel.run("pass", "cell")
    assert_running(kernel, 1)
    kernel.run("pass", "other")


def test_show_keeps_one_widget_until_it_is_interrupted(kernel):
    cell = kernel.start("stream = handle.stream('Hi', **ENDLESS); stream.show()", "cell")
    output = Output(kernel, cell)
    output.wait_until_live()
    assert not output.updates  # each would have the page build the widget again
    kernel.manager.interrupt_kernel()
    assert kernel.finish(cell) == "KeyboardInterrupt"
    assert "stopped" in output.final()["text/html"]


def test_a_batch_shows_its_progress_and_stops(kernel):
    output = show(kernel, "batch = handle.batch(itertools.repeat('Hi'), max_tokens=2); batch")
    output.wait_until_live()
    kernel.run("next(batch.as_completed());")
    output.send({"stop": ""})
    assert "stopped" in output.final()["text/html"]
    assert kernel.run("print('length' in set(batch.to_pandas().finish_reason))") == "True"


def test_a_chat_answers_its_pages_messages(kernel, reply):
    output = show(kernel, f"chat = sideloop.notebook.ChatWidget(handle, {SHORT}); chat")
    assert WIDGET_MIME in output.first["data"]
    output.send({"method": "ask", "argument": {"text": "Hi", "files": []}})
    eventually(lambda: not output.send({"method": "state"})["state"]["isBusy"], "the reply's end")
    assert reply in str(output.send({"method": "state"})["state"]["turns"])
    assert kernel.run("print([message['content'] for message in chat.conversation.messages])") == str(["Hi", reply])
    output.send({"method": "clear"})
    assert output.send({"method": "state"})["state"]["turns"] == []


def test_running_a_chats_cell_again_stops_its_reply(kernel):
    output = show(kernel, "sideloop.notebook.ChatWidget(handle, **ENDLESS)")
    output.send({"method": "ask", "argument": {"text": "Hi", "files": []}})
    assert_running(kernel, 1)
    kernel.run("pass", "cell")
    assert_running(kernel, 0)


def test_a_chat_that_the_user_has_added_to_shows_as_a_box(kernel):
    kernel.run("chat = sideloop.notebook.ChatWidget(handle); chat.children += (ipywidgets.IntSlider(),)")
    cell = kernel.start("chat", "cell")
    assert kernel.finish(cell) is None
    (shown,) = kernel.of(cell, "display_data")
    assert shown["data"][WIDGET_MIME]["model_id"] == kernel.run("print(chat.model_id)")
