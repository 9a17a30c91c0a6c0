"""A chat inside a notebook."""

from __future__ import annotations

from functools import partial
from typing import Any

import ipywidgets as widgets

from sideloop_engine.errors import SideloopError
from sideloop_engine.text.messages import attach, text_of
from sideloop_engine.vision.picture import Picture

from .._bridge.stream import mailbox_of
from .._calls.conversation import Conversation
from .._calls.starting import starter_of
from .._calls.stream import Stream
from .._handle import Handle
from .._views import markup
from .._views.live import follow, in_background, stream_html

_USER_STYLE = "margin:.5em 0 .5em auto;width:fit-content;max-width:80%;padding:.3em .8em;border-radius:.8em"


def _message_html(message: dict[str, Any]) -> str:
    if message["role"] == "user":
        content = markup.pictures_html(message["content"]) + markup.plain_html(text_of(message["content"]))
        return f'<div style="{_USER_STYLE};background:rgba(60,140,255,.18)">{content}</div>'
    return markup.reply_html(text_of(message["content"])) if message["role"] == "assistant" else ""


class ChatWidget(widgets.VBox):  # type: ignore[misc]
    """A chat with Send, Stop, Retry and Clear, and uploads for a vision model.

    `settings` are keywords of `handle.stream`. The history is in `.conversation`.
    """

    def __init__(self, handle: Handle, *, system: str = "", **settings: Any) -> None:
        self._starter = starter_of(handle)
        self.conversation = Conversation(handle, None, settings.pop("messages", None), settings, self._note_dropped)
        history = self.conversation.messages
        system = system or "\n\n".join(message["content"] for message in history if message["role"] == "system")
        self._stream: Stream | None = None
        self._asked: str | None = None  # the latest user message, if it has not joined the history
        self._shown: list[Picture] = []  # that message's images
        self._attached: list[Picture] = []  # the next one's
        self._history_before: list[dict[str, Any]] = []  # its last message, when the latest turn began
        self._earlier = "".join(map(_message_html, history))  # the transcript before the latest reply

        self._transcript = widgets.HTML()
        self._input = widgets.Text(placeholder="Type a message, and press Enter", layout={"flex": "1", "width": "auto"})
        self._input.on_msg(lambda _, content, buffers: self._send_typed() if content.get("event") == "submit" else None)
        actions = {"Send": self._send_typed, "Stop": self.stop, "Retry": self.retry, "Clear": self.clear}
        self._buttons = {name: widgets.Button(description=name, layout={"width": "5.5em"}) for name in actions}
        for name, action in actions.items():
            self._buttons[name].on_click(lambda _, action=action: action())
        self._buttons["Send"].button_style = "primary"

        self._system = widgets.Textarea(system, description="System", layout={"width": "auto"})
        start = self._starter.resolved(self.conversation.settings)
        self._usual_length = start["max_tokens"]
        self._knobs = {
            "temperature": widgets.FloatSlider(start["temperature"], max=max(2, start["temperature"]), step=0.05),
            "top_p": widgets.FloatSlider(start["top_p"], min=min(0.05, start["top_p"]), max=1, step=0.05),
            "max_tokens": widgets.BoundedIntText(start["max_tokens"], min=1, max=10**7),
        }
        for name, knob in self._knobs.items():
            knob.description = name
        options = widgets.Accordion([widgets.VBox([self._system, *self._knobs.values()])], titles=["Settings"])
        # A reversed column stays scrolled to its end as the text grows.
        pane = widgets.Box([self._transcript], layout={"flex_flow": "column-reverse", "max_height": "26em"})
        self._transcript.layout.flex = "none"
        self._upload = widgets.FileUpload(
            accept="image/*,.heic,.heif", multiple=True, description="Image", layout={"width": "8em"}
        )
        self._upload.observe(self._attach_uploads, "value")
        self._tray = widgets.HTML()
        controls = widgets.HBox([self._input, *[self._upload] * handle.takes_images, *self._buttons.values()])
        super().__init__([pane, *[self._tray] * handle.takes_images, controls, options], layout={"max_width": "56em"})
        self._draw()

    def send(self, text: str, images: Any = None) -> Stream | None:
        """Stop any running reply, and start a turn. None if it was refused, with the reason on show."""
        self.stop()
        history = [message for message in self.conversation.messages if message["role"] != "system"]
        system = [{"role": "system", "content": self._system.value}] if self._system.value.strip() else []
        self.conversation.messages = [*system, *history]
        self._asked, self._shown, asked = text, [], [{"role": "user", "content": text}]
        try:
            try:
                self._shown = self._starter.history_reader(self.conversation.settings).read_all(images)
                attach(asked, self._shown)
            finally:
                self._earlier = "".join(map(_message_html, [*history, *asked]))
            self._history_before = self.conversation.messages[-1:]
            knobs = {name: knob.value for name, knob in self._knobs.items()}
            if knobs["max_tokens"] == self._usual_length:  # left unset, it keeps room for an answer after thinking
                del knobs["max_tokens"]
            stream = self.conversation.stream(text, images=self._shown, **knobs)
        except SideloopError as error:
            self._stream = None
            self._earlier += markup.plain_html(str(error))
        else:
            self._stream = stream
            in_background(partial(follow, [stream], self._draw))
        self._draw()
        return self._stream

    def stop(self) -> None:
        if self._stream is not None:
            self._stream.cancel()

    def retry(self) -> Stream | None:
        """Answer the latest message again."""
        self.stop()
        if self._asked is None:
            return None
        latest = self.conversation.messages[-1:]
        if self._stream is not None and list(map(id, latest)) != list(map(id, self._history_before)):
            self.conversation.undo()
        return self.send(self._asked, self._shown)

    def clear(self) -> None:
        self.conversation.messages = []
        self._stream, self._asked, self._earlier = None, None, ""
        self._set_attached([])
        self._draw()

    def _note_dropped(self, count: int) -> None:
        self._earlier += markup.faint(f"The context is full: the oldest {count} messages are dropped.")

    def _send_typed(self) -> None:
        if (self._input.value.strip() or self._attached) and self.send(self._input.value, self._attached):
            self._input.value = ""
            self._set_attached([])

    def _attach_uploads(self, change: Any) -> None:
        if not change.new:
            return
        pictures, reader, problems = [*self._attached], self._starter.history_reader({}), ""
        for file in change.new:
            try:
                pictures.append(reader.read(file["name"], file["content"]))
            except SideloopError as error:
                problems += markup.plain_html(str(error))
        self._upload.value = ()  # so that the same file can be chosen again
        self._set_attached(pictures, problems)

    def _set_attached(self, pictures: list[Picture], problems: str = "") -> None:
        self._attached = pictures
        self._tray.value = markup.pictures_html([{"image": picture} for picture in pictures]) + problems
        self._draw()

    def _view(self) -> tuple[str, bool]:
        stream = self._stream
        running = stream is not None and not mailbox_of(stream).ending.is_set()
        return self._earlier + (stream_html(stream) if stream else ""), running

    def _draw(self) -> None:
        # A click and a reply's thread can both draw. Whoever finishes with a stale view draws again.
        stream: object = self
        running = False
        while stream is not self._stream or (running and self._stream and mailbox_of(self._stream).ending.is_set()):
            stream = self._stream
            content, running = self._view()
            self._transcript.value = f'<div class="jp-RenderedHTMLCommon" style="line-height:1.5">{content}</div>'
            self._buttons["Stop"].disabled = not running
            self._buttons["Retry"].disabled = self._asked is None
            self._buttons["Clear"].disabled = self._asked is None and not self._tray.value
