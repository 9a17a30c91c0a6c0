"""Where the chat page departs from Gradio's own behaviour."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import gradio as gr
from gradio.context import LocalContext
from gradio.events import Dependency

from sideloop_engine.text.messages import text_of

from .escaping import defuse, undefuse
from .gradio_content import is_file, is_upload, read_parts

_UNREAD_UPDATES = 50  # two seconds of a reply


def _map_user_text(messages: Any, change: Callable[[str], str]) -> Any:
    def changed(content: Any) -> list[Any]:
        items = content if isinstance(content, list) else [content]
        files = [item for item in items if is_file(item)]
        text = text_of(read_parts([item for item in items if not is_file(item)]))
        return files + [{"type": "text", "text": change(text)}] * bool(text or not files)

    return [{**m, "content": changed(m["content"])} if m["role"] == "user" else m for m in messages or ()]


def _check_payload(value: Any) -> None:
    """Gradio would download a URL that a client names as a file, and open a path that it names in a component."""
    if isinstance(value, dict) and (
        value.get("type") == "component" or ("path" in value and not is_upload(value["path"]))
    ):
        raise gr.Error("This page takes only text and uploads, and fetches no URL.", print_exception=False)
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _check_payload(item)


def guard(page: Any) -> None:
    """On the page, since its components are made anew for each session."""
    preprocess = page.preprocess_data

    async def checked(block_fn: Any, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
        _check_payload(inputs)
        return await preprocess(block_fn, inputs, *arguments, **keywords)

    page.preprocess_data = checked


def tab_is_gone() -> bool:
    """Gradio never ends the job of a tab that closed after it asked and before it began to listen.

    Both signs are needed: a proxy may cut a live tab's heartbeat, and an API client may read late.
    """
    page: Any = LocalContext.blocks.get(None)
    request: Any = LocalContext.request.get(None)
    try:
        heartbeat_ended = page.state_holder.session_data[request.session_hash].is_closed
        unread = page._queue.pending_messages_per_session[request.session_hash].qsize()
    except (AttributeError, KeyError):  # called outside a page's queue
        return False
    return bool(heartbeat_ended and unread >= _UNREAD_UPDATES)


def recover_from_errors(page: Any) -> None:
    """Gradio locks the text box for a reply, and after an error would leave it locked."""
    unlocked = gr.update(interactive=True, submit_btn=True, stop_btn=False)
    for number, event in list(page.fns.items()):
        if page.null_component in event.outputs:  # the events that call the chat function
            Dependency(None, {"id": number}, number, event.fn).failure(
                lambda: dict(unlocked), None, page.textbox, queue=False, api_visibility="undocumented"
            )


def literal_chatbot() -> gr.Chatbot:
    """A Chatbot on which the user's own tags and images stay text too."""
    chatbot = gr.Chatbot(
        show_label=False,
        scale=1,
        min_height=320,
        height="58vh",
        latex_delimiters=[],
        buttons=["copy"],
        allow_tags=False,
    )
    show, read = chatbot.postprocess, chatbot.preprocess
    chatbot.postprocess = lambda value: show(_map_user_text(value, defuse))  # type: ignore[method-assign]
    chatbot.preprocess = lambda payload: _map_user_text(read(payload), undefuse)  # type: ignore[method-assign]
    return chatbot
