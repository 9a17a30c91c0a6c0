"""A chat page on Gradio, and the pieces to build your own."""

from __future__ import annotations

import asyncio
import inspect
import re
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

import gradio as gr
from gradio.utils import get_upload_folder, is_in_or_equal, is_static_file

from sideloop_engine.errors import InvalidRequestError, SideloopError
from sideloop_engine.outputs import RequestOutput
from sideloop_engine.text.messages import text_of

from ._conversation import Conversation
from ._escaping import defuse, escape, undefuse, unescape
from ._handle import Handle
from ._stream import Stream

if TYPE_CHECKING:
    from collections.abc import AsyncGenerator

__all__ = ["chat_fn", "chat_interface", "to_markdown", "to_messages"]

_UPDATE_SECONDS = 0.04
_THINKING = re.compile(r"\A<details(?: open)?><summary>Thinking</summary>\n.*?\n\n</details>\s*", re.DOTALL)
# Gradio dedents a message, which would spoil code and bring a tag in it to life. These unseen lines prevent that.
_MARGIN = "[//]: #\n[//]: #\n\n"
_EXAMPLES = ["Why is the sky blue?", "Write a Python function that reverses a string.", "Write a haiku about tea."]

History = Sequence[Any]


def to_markdown(output: RequestOutput) -> str:
    """A reply for a Chatbot: its thinking in a collapsible block, and any tag or image in it as plain text."""
    answer = escape(output.text.expandtabs())  # as Gradio will, so that we both see the same blocks
    if not output.reasoning:
        return answer if inspect.cleandoc(answer).rstrip() == answer.rstrip() else _MARGIN + answer
    opening = "<details>" if output.text else "<details open>"
    # Quoted, so that a code fence left open in the thinking ends with it and cannot swallow the answer.
    thinking = escape("\n".join(f"> {line}" for line in output.reasoning.expandtabs().splitlines()))
    return f"{opening}<summary>Thinking</summary>\n\n{thinking}\n\n</details>\n\n{answer}"


def _parts(content: Any) -> list[dict[str, Any]]:
    """Pages send lists of parts, gradio_client sends bare strings, and multimodal boxes send {"text", "files"}."""
    if isinstance(content, str | None):
        return [{"type": "text", "text": content}] if content else []
    if isinstance(content, list):
        return [part for item in content for part in _parts(item)]
    if isinstance(content, Mapping) and ("file" in content or "path" in content):
        return [_image_part(content.get("file", content))]
    if isinstance(content, Mapping) and isinstance(content.get("text"), str):
        return [*map(_image_part, content.get("files") or ()), *_parts(content["text"])]
    raise InvalidRequestError("A message holds a component, and a model reads only text and images.")


def _image_part(file: Any) -> dict[str, Any]:
    path = file.get("path") if isinstance(file, Mapping) else file
    if not isinstance(path, str) or not (is_in_or_equal(path, get_upload_folder()) or is_static_file(path)):
        raise InvalidRequestError("A message holds a file that was not uploaded to this page.")
    return {"type": "image", "path": path}


def _content(content: Any) -> Any:
    parts = _parts(content)
    return parts if any(part["type"] == "image" for part in parts) else text_of(parts)


def to_messages(history: History, message: Any = None) -> list[dict[str, Any]]:
    """A Chatbot's history and the new message, as messages for a handle. It undoes `to_markdown`, less the thinking."""
    messages = []
    for entry in history or ():
        turn = entry if isinstance(entry, Mapping) else vars(entry)
        if (turn.get("metadata") or {}).get("title"):  # Gradio's own form of thinking
            continue
        content = _content(turn["content"])
        if turn["role"] == "assistant" and isinstance(content, str):
            content = unescape(_THINKING.sub("", content.removeprefix(_MARGIN)))
        messages.append({"role": turn["role"], "content": content})
    return messages if message is None else [*messages, {"role": "user", "content": _content(message)}]


async def _outputs(
    handle: Handle, message: Any, history: History, settings: Mapping[str, Any]
) -> AsyncGenerator[RequestOutput]:
    # Async, because Gradio's Stop cancels an async generator at once, and closes a sync one late.
    def start() -> tuple[Conversation, Stream]:
        conversation = handle.conversation(messages=to_messages(history), **settings)
        conversation._warns = False  # the page says so instead
        return conversation, conversation.stream(_content(message))

    try:
        # Decoding photos would hold up every other user. A stream that nobody takes is dropped, which cancels it.
        conversation, stream = await asyncio.to_thread(start) if handle.takes_images else start()
        with stream:
            while True:
                # Yielding on a clock, even while queued, is what lets Gradio notice a closed tab.
                output = stream.snapshot()
                if output.finished:
                    break
                yield output
                await asyncio.sleep(_UPDATE_SECONDS)
            yield await stream
        if conversation.num_dropped:
            gr.Info(f"The context is full, so the model did not see the oldest {conversation.num_dropped} messages.")
    except SideloopError as error:
        raise gr.Error(str(error).replace("&", "&amp;").replace("<", "&lt;"), print_exception=False) from None


def chat_fn(handle: Handle, **defaults: Any) -> Callable[[Any, History], AsyncIterator[str]]:
    """A function for `gr.ChatInterface`. Pass that `concurrency_limit=None`, or it serves one user at a time."""
    handle.conversation(**defaults)  # a bad keyword fails here, and not at the first message

    async def chat(message: Any, history: History) -> AsyncIterator[str]:
        async with aclosing(_outputs(handle, message, history, defaults)) as outputs:
            async for output in outputs:
                yield to_markdown(output)

    return chat


def _map_user_text(messages: Any, change: Callable[[str], str]) -> Any:
    def changed(content: Any) -> list[Any]:
        items = content if isinstance(content, list) else [content]
        files = [item for item in items if isinstance(item, Mapping) and ("file" in item or "path" in item)]
        text = text_of(_parts([item for item in items if item not in files]))
        return files + [{"type": "text", "text": change(text)}] * bool(text or not files)

    return [{**m, "content": changed(m["content"])} if m["role"] == "user" else m for m in messages or ()]


def _refuse_urls(component: Any) -> None:
    """Gradio would download any public URL that a client names as a file."""
    move = component.async_move_resource_to_block_cache

    async def move_uploads(path: Any) -> Any:
        if str(path).lower().startswith(("http://", "https://")):
            raise gr.Error("Upload the file itself: this page fetches no URL.", print_exception=False)
        return await move(path)

    component.async_move_resource_to_block_cache = move_uploads


def _literal_chatbot() -> gr.Chatbot:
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


def chat_interface(handle: Handle, *, system: str = "", **defaults: Any) -> gr.ChatInterface:
    """A complete chat page. Call its `launch()`, which in a notebook shows it inline."""
    start = handle._resolved(defaults).given()

    async def chat(
        message: Any, history: History, system: str, temperature: float, top_p: float, max_tokens: float
    ) -> AsyncIterator[tuple[str, str]]:
        chosen = {"temperature": temperature, "top_p": top_p, "max_tokens": round(max_tokens)}
        settings = {**defaults, **chosen, "system": system if system and system.strip() else None}
        async with aclosing(_outputs(handle, message, history, settings)) as outputs:
            async for output in outputs:
                yield to_markdown(output), output.summary()

    longest = max(handle.max_model_len, start["max_tokens"])
    controls = [
        gr.Textbox(system, label="System prompt", lines=2),
        gr.Slider(0, max(2, start["temperature"]), start["temperature"], step=0.05, label="Temperature"),
        gr.Slider(min(0.05, start["top_p"]), 1, start["top_p"], step=0.05, label="Top-p"),
        gr.Slider(1, longest, start["max_tokens"], step=1, label="Longest reply, in tokens"),
    ]
    figures = gr.Markdown(elem_id="figures", min_height=24)
    box = None
    if handle.takes_images:
        box = gr.MultimodalTextbox(
            placeholder="Attach an image, and ask about it",
            show_label=False,
            file_types=["image"],
            file_count="multiple",
            stop_btn=True,
            autofocus=True,
        )
    page = gr.ChatInterface(
        chat,
        multimodal=handle.takes_images,
        textbox=box,
        chatbot=_literal_chatbot(),
        additional_inputs=list(controls),
        additional_inputs_accordion=gr.Accordion("Settings", open=False, render=False),
        additional_outputs=[figures],
        examples=None if handle.takes_images else [[example] for example in _EXAMPLES],
        cache_examples=False,
        editable=not handle.takes_images,  # an edit would lose the message's images
        title="sideloop",
        description=escape(handle.model_name),
        api_name="chat",
        concurrency_limit=None,
        analytics_enabled=False,
        flagging_mode="never",
    )
    with page:
        figures.render()  # type: ignore[no-untyped-call]
    for component in page.blocks.values():
        _refuse_urls(component)
    page.queue(default_concurrency_limit=None)
    return page
