"""Where the chat page departs from Gradio's own behaviour."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import json
import warnings
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import gradio as gr
from gradio.context import Context, LocalContext, get_render_context

from . import assets
from .gradio_content import is_upload

_UNREAD_UPDATES = 50  # two seconds of a reply
_FRONT_END_CLASS = "sideloop-chat"  # by which server.js finds its component
NO_URLS = "This page takes only text and uploads, and fetches no URL."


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


def show_own_front_end(page: gr.ChatInterface, answer: Callable[[str, Any, Any], Awaitable[dict[str, Any]]]) -> None:
    """Of the stock interface, only its API stays. `answer` takes a method, its argument and the HTTP request."""
    for number, event in list(page.fns.items()):
        if event.api_name != page.api_name or not _take_only_uploads(page, event):
            del page.fns[number]
    for child in page.children:
        child.visible = False

    async def call(sent: Any, request: gr.Request) -> dict[str, Any]:
        method, argument = (sent.get("method"), sent.get("argument")) if isinstance(sent, dict) else ("", None)
        is_alone = page.is_running and len(page.children) == num_children  # within another Blocks, only that runs
        return await answer(str(method), argument, request) | ({"is_alone": is_alone} if method == "hello" else {})

    styles = json.dumps("\n".join(map(assets.read, ("tokens.css", "chat.css", "page.css"))))
    script = f'import("{assets.module_url("page.js")}").then((page) => page.start(element, server.call, {styles}));'
    with page:
        gr.HTML(js_on_load=script, server_functions=[call], apply_default_css=False, elem_classes=_FRONT_END_CLASS)
    num_children = len(page.children)
    _spare_tabs_the_heartbeat(page)


def _spare_tabs_the_heartbeat(page: gr.ChatInterface) -> None:
    """A heartbeat holds a connection open, and a browser allows six for all its tabs. Only the API's state needs one.

    Where the config does not mention it, browsers open none and gradio_client does.
    """
    get_config_file, num_blocks, num_events = page.get_config_file, len(page.blocks), len(page.fns)

    def without_heartbeat() -> Any:
        config: Any = get_config_file()
        if (len(page.blocks), len(page.fns)) == (num_blocks, num_events):  # what a user has added may need it
            config.pop("connect_heartbeat", None)
        return config

    page.get_config_file = without_heartbeat  # type: ignore[method-assign]


def _take_only_uploads(page: gr.ChatInterface, event: Any) -> bool:
    """Gradio would download a URL that a client names as a file. Stop that, and say whether it worked.

    It takes a private method of Gradio's, so a trial shows whether Gradio still calls that. An event must go if not.
    """
    try:
        for component in event.inputs:
            _refuse_urls(component)
        with ThreadPoolExecutor(1) as pool:  # this thread may have a loop running
            pool.submit(asyncio.run, _try_a_url(page, event)).result()
    except Exception as error:
        if isinstance(error, gr.Error) and error.message == NO_URLS:
            return True
    warnings.warn(
        f"With Gradio {gr.__version__}, sideloop cannot keep the /chat API from fetching URLs that clients name, so "
        "that API is off. The page itself works. For the API, upgrade sideloop or install an older Gradio.",
        stacklevel=2,
    )
    return False


def _refuse_urls(component: Any) -> None:
    """On the component, so that it holds in any Blocks."""
    move = component.async_move_resource_to_block_cache

    async def checked(path: Any) -> Any:
        if not is_upload(path):
            raise gr.Error(NO_URLS, print_exception=False)
        return await move(path)

    component.async_move_resource_to_block_cache = checked


async def _try_a_url(page: gr.ChatInterface, event: Any) -> None:
    """It has no host, so nothing is fetched even if it gets through."""
    file = {"path": "http:///trial", "meta": {"_type": "gradio.FileData"}}
    await page.preprocess_data(event, [{"text": "", "files": [file]}] * len(event.inputs), None)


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
