"""The notebook and Gradio views, without a browser."""

import asyncio
import inspect
import threading

import gradio
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import sideloop
from jupyter import running_kernel
from sideloop._calls.tool_loop import ToolLoop
from sideloop._views.escaping import escape, unescape
from sideloop._views.growing import GrowingMarkdown
from sideloop._views.live import LiveView
from sideloop._views.markup import markdown_html, standard_parser
from sideloop._views.stream_scene import StreamScene
from sideloop.gradio import chat_fn, to_markdown, to_messages
from support import DEADLINE, ENDLESS, eventually, is_idle, run_python

PIECES = ["<img src=x>", "![a](u)", "`", "``", "```", "\n", "\n\n", "    ", "- ", "> ", "\\", "&lt;", "a", "|", " "]
PIECES += ["[a](", ")"]


@given(st.lists(st.sampled_from(PIECES), max_size=14).map("".join))
def test_escaped_markdown_has_no_image_and_reads_back(text):
    assert "<img" not in MarkdownIt("js-default", {"html": True}).render(escape(text))
    assert unescape(escape(text)) == text


@given(st.lists(st.sampled_from([*PIECES, "1", ". ", "\r\n", "# ", "|-|", "=", "$$", "$", "\\[", "\\]"]), max_size=30))
def test_markdown_rendered_as_it_grows_is_what_it_would_be_whole(pieces):
    for render, parser in ((escape, standard_parser()), (markdown_html, None)):
        growing, text = GrowingMarkdown(render, parser), ""
        for piece in pieces:
            text += piece
            assert "".join(growing.parts(text)) == render(text)


def test_growing_markdown_renders_each_block_a_bounded_number_of_times():
    rendered, paragraph = [], "A few words, and then a few more.\n\n"
    growing = GrowingMarkdown(lambda text: rendered.append(len(text)) or text)
    for count in range(1, 500):
        growing.parts(paragraph * count)
    assert max(rendered) <= 2 * len(paragraph)


@pytest.mark.parametrize("text", ["Hi\n\n    <img src=x>", "def f():\n    return 1", "    a<b"])
def test_a_reply_survives_gradios_dedent(tiny, text):
    output = tiny.generate("Hi", max_tokens=1)
    output.outputs[0].text = text
    (message,) = gradio.Chatbot().postprocess([{"role": "assistant", "content": to_markdown(output)}]).model_dump()
    assert "<img" not in MarkdownIt("js-default", {"html": True}).render(message["content"][0]["text"])
    assert to_messages([message])[0]["content"] == text


def test_code_is_left_as_it_is():
    assert escape("a<b `c<d`\n\n```\ne<f\n```") == "a&lt;b `c<d`\n\n```\ne<f\n```"


def test_both_shapes_of_history_read_back_without_the_thinking(tiny):
    output = tiny.generate("Hi", max_tokens=1)
    output.outputs[0].text, output.outputs[0].reasoning = "1 <b> 2", "```\n</details>\n\n</details>"
    shown = to_markdown(output)
    assert shown.startswith("<details><summary>Thinking")
    expected = [("user", "Hi <b>"), ("assistant", "1 <b> 2"), ("user", "More")]
    for wrap in (str, lambda text: [{"type": "text", "text": text}]):
        history = [{"role": "user", "content": wrap("Hi <b>")}, {"role": "assistant", "content": wrap(shown)}]
        assert [tuple(m.values()) for m in to_messages(history, {"text": "More", "files": []})] == expected
    with pytest.raises(sideloop.InvalidRequestError, match="file"):
        to_messages([{"role": "user", "content": {"path": "cat.png"}}])


def test_chat_fn_yields_the_growing_reply_and_readable_errors(tiny):
    chat = chat_fn(tiny, system="S", max_tokens=300, allowed_token_ids=[70])

    async def replies(message):
        return [reply async for reply in chat(message, [{"role": "user", "content": "Hi"}])]

    assert inspect.isasyncgenfunction(chat)
    *earlier, last = asyncio.run(replies("More"))
    assert last == tiny.tokenizer.decode([70] * 300)
    assert all(last.startswith(reply) for reply in earlier)
    with pytest.raises(gradio.Error, match="too long"):
        asyncio.run(replies("word " * 10**7))
    with pytest.raises(TypeError, match="max_tokens"):
        chat_fn(tiny, max_new_tokens=5)


def test_reprs_keep_text_as_text(tiny):
    output = tiny.generate("Hi", max_tokens=3, logprobs=2, allowed_token_ids=tiny.tokenizer.encode("<")[1:])
    output.outputs[0].text = "<script>x</script> ![a](http://localhost/a) [b](javascript:x) **bold**"
    html = output._repr_html_()
    assert not any(bad in html for bad in ("<script", "<img", 'href="javascript'))
    assert "<strong>bold</strong>" in html
    assert html.count(">&lt;</span>") == html.count('<span title="') == 3
    assert repr(output).startswith("RequestOutput(text='<script>")
    assert "__init__ a*b*c" in tiny.conversation(messages=[{"role": "user", "content": "__init__ a*b*c"}])._repr_html_()
    assert "fused runner" in repr(tiny)
    assert "fused runner" in tiny._repr_html_()


def test_the_chat_widgets_actions(tiny):
    widget = sideloop.notebook.ChatWidget(tiny, system="S", allowed_token_ids=[70], max_tokens=3)
    widget.send("One").result()
    widget.send("Two").result()
    assert len(widget.retry().result().token_ids) == 3
    assert [message["content"] for message in widget.conversation.messages][1::2] == ["One", "Two"]
    assert widget.send("word " * 10**7) is None
    assert widget.retry() is None
    assert "too long" in widget._view.saved["text/html"]
    assert len(widget.conversation.messages) == 5
    widget.clear()
    assert widget.conversation.messages == []


def test_the_chat_widgets_conversation_is_the_users_as_soon_as_a_reply_ends(tiny, monkeypatch):
    def asked():
        return [turn["text"] for turn in widget._session.turns()]

    widget, late = sideloop.notebook.ChatWidget(tiny, allowed_token_ids=[70], max_tokens=3), threading.Event()
    monkeypatch.setattr(ToolLoop, "call_functions", lambda *_: late.wait(DEADLINE))  # the reply's thread is behind
    try:
        widget.send("One").result()
        widget.conversation.generate("Two")
    finally:
        late.set()
    widget.retry().result()
    assert asked() == ["One", "Two"]
    first, widget.conversation = widget.conversation, widget.conversation.fork()
    widget.send("Three").result()
    assert (len(first.messages), len(widget.conversation.messages)) == (4, 6)
    assert asked() == ["One", "Two", "Three"]


def test_a_chat_keeps_the_turn_that_was_running_when_python_exits(tiny_folder):
    code = """
        import atexit, sys, time

        @atexit.register  # before sideloop's own, so it runs after that
        def show():
            while chat._session.replying:
                time.sleep(0.01)
            with chat._view.changing():
                print(chat._view.saved["text/html"])

        import sideloop
        chat = sideloop.notebook.ChatWidget(sideloop.load(sys.argv[1]), allowed_token_ids=[70], max_tokens=10**5)
        chat.send("My question").read()
    """
    saved = run_python(code, tiny_folder).stdout
    assert "My question" in saved
    assert "The model has been closed" in saved


def test_a_display_error_does_not_stop_generation(tiny):
    stream = tiny.stream("Hi", **ENDLESS | {"max_tokens": 3000})
    view = LiveView(scene := StreamScene({"": stream}, lambda _: None))
    scene.html = lambda live: 1 / 0
    view.follow()
    view.close()
    assert stream.result().finish_reason == "length"
    eventually(lambda: is_idle(tiny))


@pytest.fixture(scope="module")
def kernel(tiny_folder):
    with running_kernel() as kernel:
        kernel.load_cell = f"import sideloop, threading\nhandle = sideloop.load({str(tiny_folder)!r})\nhandle"
        kernel.run(kernel.load_cell)
        yield kernel


def updates(kernel, cell):
    """By display id, as a front end goes. Whichever cell has just ended may send a view's latest state."""
    shown = [content["transient"] for content in kernel.of(cell, "display_data")]
    every = [message["content"] for message in kernel.messages if message["msg_type"] == "update_display_data"]
    sent = [content for content in every if content["transient"] in shown]
    return [content["data"] for content in sent if "text/html" in content["data"]]


def test_live_views_return_at_once_and_stay_in_their_cells(kernel, tiny):
    cells = {
        token: kernel.start(f"s{token} = handle.stream([5], allowed_token_ids=[{token}], **{ENDLESS}); s{token}")
        for token in (70, 71)
    }
    assert [kernel.finish(cell) for cell in cells.values()] == [None, None]
    kernel.read_until(lambda _: all(len(updates(kernel, cell)) > 2 for cell in cells.values()))
    lengths = kernel.run("s70.cancel(); s71.cancel(); print(len(s70.text), len(s71.text))").split()
    for (token, cell), length in zip(cells.items(), lengths, strict=True):
        kernel.read_until(lambda _, cell=cell: "stopped" in updates(kernel, cell)[-1]["text/html"])
        assert updates(kernel, cell)[-1]["text/plain"] == tiny.tokenizer.decode([token]) * int(length)
        assert len(updates(kernel, cell)) < int(length) / 10  # throttled


def test_a_later_cell_that_ends_a_stream_may_be_the_one_to_draw_its_end(kernel):
    cell = kernel.start(f"s = handle.stream([5], allowed_token_ids=[70], **{ENDLESS}); s")
    assert kernel.finish(cell) is None
    kernel.run("""
        from sideloop._views.live import _unfinished
        try:
            (view,) = [view for view in _unfinished if type(view.scene).__name__ == "StreamScene"]
            with view._drawing:  # so that the view's own thread comes second
                s.cancel()
                view.catch_up()
        finally:
            s.cancel()
    """)
    assert not any("stopped" in str(content) for content in kernel.of(cell, "update_display_data"))
    assert "stopped" in updates(kernel, cell)[-1]["text/html"]


def test_with_no_script_on_the_page_a_cell_that_is_listed_as_deleted_stops_its_reply_and_says_so(kernel):
    def start(code, **metadata):
        return kernel.send("execute_request", {"code": code, "silent": False}, metadata)

    kernel.run("from sideloop._views import cells; usual, cells.UNDO_SECONDS = cells.UNDO_SECONDS, 0")
    cell = start(f"handle.stream([5], allowed_token_ids=[70], **{ENDLESS})", cellId="gone")
    kernel.read_until(lambda _: any("Unfinished" in update["text/html"] for update in updates(kernel, cell)))
    start("cells.UNDO_SECONDS = usual", cellId="next", deletedCells=["gone"])
    kernel.read_until(lambda _: "stopped" in updates(kernel, cell)[-1]["text/html"])


def test_the_ask_magic(kernel, tiny):
    kernel.run("%load_ext sideloop")
    cell = kernel.start("%%ask max_tokens=9 system='Be brief' stop=['1', 'END']\nHi")
    expected = tiny.generate("Hi", max_tokens=9, system="Be brief", stop=["1", "END"]).text
    kernel.read_until(lambda message: message["content"].get("data", {}).get("text/plain") == expected)
    assert kernel.finish(cell) is None


def test_running_the_load_cell_again_adds_no_model(kernel):
    census = "import gc; print(sum(type(o) is sideloop.Handle and not o.closed for o in gc.get_objects()))"
    for _ in range(10):
        kernel.run(kernel.load_cell)
    assert kernel.run(census) == "1"
    assert kernel.run("print(sum(t.name == 'sideloop-engine' for t in threading.enumerate()))") == "1"
    assert kernel.run("with sideloop.load(handle.model_name) as other: print(other is handle)") == "False"
    kernel.run("handle.close()")
    kernel.run(kernel.load_cell)
    assert kernel.run("print(handle.closed)") == "False"


def test_an_interrupted_batch_keeps_what_has_finished(kernel):
    kernel.run("import itertools; batch = handle.batch(itertools.repeat('Hi'), max_tokens=2, progress=False)")
    cell = kernel.start("""
        for position, _ in batch.as_completed():
            if position == 100:
                threading.Timer(0.3, print, ["waiting"], {"flush": True}).start()
                batch.results()
    """)
    kernel.wait_for_text(cell, "waiting")
    kernel.manager.interrupt_kernel()
    assert kernel.finish(cell) == "KeyboardInterrupt"
    assert kernel.run("print(batch.to_pandas().finish_reason[100])") == "length"
