"""A chat page on Gradio, and the pieces to build your own."""

from __future__ import annotations

import asyncio
import inspect
import re
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

import gradio as gr

from sideloop_engine.errors import SideloopError
from sideloop_engine.outputs import RequestOutput
from sideloop_engine.text.messages import normalize_messages

from ._bridge.off_loop import off_the_loop
from ._calls.conversation import Conversation
from ._calls.starting import starter_of
from ._handle import Handle
from ._views.escaping import escape, unescape
from ._views.gradio_content import decode_history, read_content
from ._views.gradio_page import guard, literal_chatbot, recover_from_errors, tab_is_gone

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


def to_messages(history: History, message: Any = None) -> list[dict[str, Any]]:
    """A Chatbot's history and the new message, as messages for a handle. It undoes `to_markdown`, less the thinking."""
    messages = []
    for entry in history or ():
        turn = entry if isinstance(entry, Mapping) else vars(entry)
        if (turn.get("metadata") or {}).get("title"):  # Gradio's own form of thinking
            continue
        content = read_content(turn["content"])
        if turn["role"] == "assistant" and isinstance(content, str):
            content = unescape(_THINKING.sub("", content.removeprefix(_MARGIN)))
        messages.append({"role": turn["role"], "content": content})
    return messages if message is None else [*messages, {"role": "user", "content": read_content(message)}]


async def _outputs(
    handle: Handle, message: Any, history: History, settings: Mapping[str, Any]
) -> AsyncGenerator[RequestOutput]:
    # Async, because Gradio's Stop cancels an async generator at once, and closes a sync one late.
    def read_page() -> tuple[Conversation, Any]:
        reader, earlier, content = starter_of(handle).images.reader(), to_messages(history), read_content(message)
        asked = normalize_messages([{"role": "user", "content": content}], None, reader)[0]["content"]
        decode_history(earlier, reader)
        rest = dict(settings)
        # No warning of dropped messages, since the page tells of them.
        return Conversation(handle, rest.pop("system", None), earlier, rest, on_drop=lambda _: None), asked

    try:
        conversation, asked = await off_the_loop(read_page)  # decoding photos would hold up every other user
        with await conversation.astream(asked) as stream:
            while True:
                # Yielding on a clock, even while queued, is what lets Gradio notice a closed tab.
                output = stream.snapshot()
                if output.finished:
                    break
                yield output
                if tab_is_gone():
                    return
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


def chat_interface(handle: Handle, *, system: str = "", **defaults: Any) -> gr.ChatInterface:
    """A complete chat page. Call its `launch()`, which in a notebook shows it inline."""
    start = starter_of(handle).resolved(defaults)

    async def chat(
        message: Any, history: History, system: str, temperature: float, top_p: float, max_tokens: float
    ) -> AsyncIterator[tuple[str, str]]:
        chosen = {"temperature": temperature, "top_p": top_p, "max_tokens": round(max_tokens)}
        if chosen["max_tokens"] == start["max_tokens"]:  # left unset, it keeps room for an answer after thinking
            del chosen["max_tokens"]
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
            file_types=["image", ".heic", ".heif"],
            file_count="multiple",
            stop_btn=True,
            autofocus=True,
        )
    page = gr.ChatInterface(
        chat,
        multimodal=handle.takes_images,
        textbox=box,
        chatbot=literal_chatbot(),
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
        recover_from_errors(page)
    guard(page)
    page.queue(default_concurrency_limit=None)
    return page
