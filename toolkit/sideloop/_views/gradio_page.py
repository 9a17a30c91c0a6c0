"""Where the chat page departs from Gradio's own behaviour."""

from __future__ import annotations

import contextlib
import contextvars
import json
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import gradio as gr
from gradio.context import Context, LocalContext, get_render_context

from . import assets
from .gradio_content import is_upload

_UNREAD_UPDATES = 50  # two seconds of a reply


def built_apart(build: Callable[[], gr.ChatInterface]) -> gr.ChatInterface:
    """Within another Blocks, a page would give that its events as it makes them. So it is made first, then rendered."""
    with _outside_any_blocks():
        page = contextvars.Context().run(build)
    if get_render_context() is not None:
        page.render()  # type: ignore[no-untyped-call]
    return page


@contextlib.contextmanager
def _outside_any_blocks() -> Iterator[None]:
    outer = Context.root_block, Context.block
    Context.root_block = Context.block = None
    try:
        yield
    finally:
        Context.root_block, Context.block = outer


def show_own_front_end(page: gr.ChatInterface, answer: Callable[[str, Any], Awaitable[dict[str, Any]]]) -> None:
    """Of the stock interface, only its API stays."""
    for number, event in list(page.fns.items()):
        if event.api_name == page.api_name:
            for component in event.inputs:
                _take_only_uploads(component)
        else:
            del page.fns[number]
    for child in page.children:
        child.visible = False

    async def call(request: Any) -> dict[str, Any]:
        method, argument = (request.get("method"), request.get("argument")) if isinstance(request, dict) else ("", None)
        is_alone = page.is_running and len(page.children) == num_children  # within another Blocks, only that runs
        return await answer(str(method), argument) | ({"is_alone": is_alone} if method == "hello" else {})

    styles = json.dumps("\n".join(map(assets.read, ("tokens.css", "chat.css", "page.css"))))
    script = f'import("{assets.module_url("page.js")}").then((page) => page.start(element, server.call, {styles}));'
    with page:
        gr.HTML(js_on_load=script, server_functions=[call], apply_default_css=False)
    num_children = len(page.children)


def _take_only_uploads(component: Any) -> None:
    """Gradio would download a URL that a client names as a file. On the component, so that it holds in any Blocks."""
    move = component.async_move_resource_to_block_cache

    async def checked(path: Any) -> Any:
        if not is_upload(path):
            raise gr.Error("This page takes only text and uploads, and fetches no URL.", print_exception=False)
        return await move(path)

    component.async_move_resource_to_block_cache = checked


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
