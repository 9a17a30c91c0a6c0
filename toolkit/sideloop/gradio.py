"""A chat page on Gradio, and the pieces to build your own."""

from __future__ import annotations

import asyncio
import inspect
import re
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from typing import TYPE_CHECKING, Any

import gradio as gr

from sideloop_engine.errors import InvalidOutputError, SideloopError
from sideloop_engine.outputs import RequestOutput
from sideloop_engine.text.messages import normalize_messages

from ._bridge.off_loop import off_the_loop
from ._calls.conversation import Conversation
from ._calls.starting import starter_of
from ._chat.guarding import GuardedPage, admit, current_request
from ._chat.loading import Loading
from ._chat.service import ChatService
from ._handle import Handle
from ._views.escaping import escape, unescape
from ._views.gradio_content import decode_history, read_content
from ._views.gradio_page import built_apart, show_own_front_end, tab_is_gone
from ._views.growing import GrowingMarkdown
from ._views.markup import standard_parser
from .hosting import Access, RefusedError

if TYPE_CHECKING:
    from collections.abc import AsyncGenerator

__all__ = ["Loading", "chat_fn", "chat_interface", "to_markdown", "to_messages"]

_UPDATE_SECONDS = 0.04
_THINKING = re.compile(r"\A<details(?: open)?><summary>Thinking</summary>\n.*?\n\n</details>\s*", re.DOTALL)
# Gradio dedents a message, which would spoil code and bring a tag in it to life. These unseen lines prevent that.
_MARGIN = "[//]: #\n[//]: #\n\n"

History = Sequence[Any]


def _quoted(thinking: str) -> str:
    """So that a code fence left open in the thinking ends with it, and cannot swallow the answer."""
    return escape("".join(f"> {line}\n" for line in thinking.splitlines()))


class _ReplyMarkdown:
    def __init__(self) -> None:
        self._answer = GrowingMarkdown(escape, standard_parser())
        self._thinking = GrowingMarkdown(_quoted, standard_parser())

    def of(self, output: RequestOutput, *, final: bool) -> str:
        # Tabs are expanded as Gradio will, so that we both see the same blocks.
        answer = "".join(self._answer.parts(output.text.expandtabs(), final=final))
        if not output.reasoning:
            return answer if inspect.cleandoc(answer).rstrip() == answer.rstrip() else _MARGIN + answer
        opening = "<details>" if output.text else "<details open>"
        thinking = "".join(self._thinking.parts(output.reasoning.expandtabs(), final=final or bool(output.text)))
        return f"{opening}<summary>Thinking</summary>\n\n{thinking}\n</details>\n\n{answer}"


def to_markdown(output: RequestOutput) -> str:
    """A reply for a Chatbot: its thinking in a collapsible block, and any tag or image in it as plain text."""
    return _ReplyMarkdown().of(output, final=True)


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
    handle: Handle, access: Access, message: Any, history: History, settings: Mapping[str, Any]
) -> AsyncGenerator[RequestOutput]:
    # Async, because Gradio's Stop cancels an async generator at once, and closes a sync one late.
    def read_page(cache_salt: str | None) -> tuple[Conversation, Any]:
        reader, earlier, content = starter_of(handle).images.reader(), to_messages(history), read_content(message)
        asked = normalize_messages([{"role": "user", "content": content}], None, reader)[0]["content"]
        decode_history(earlier, reader)
        rest = {**settings, "cache_salt": cache_salt}
        # No warning of dropped messages, since the page tells of them.
        return Conversation(handle, rest.pop("system", None), earlier, rest, on_drop=lambda _: None), asked

    try:
        cache_salt = await admit(access, current_request(), settings.get("cache_salt"))
        conversation, asked = await off_the_loop(partial(read_page, cache_salt))  # decoding photos holds up the loop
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
            yield (output := await stream)
        if schema_error := output.outputs[0].schema_error:
            raise InvalidOutputError(schema_error)
        if conversation.num_dropped:
            gr.Info(f"The context is full, so the model did not see the oldest {conversation.num_dropped} messages.")
    except SideloopError as error:
        raise _shown(error) from None


def _shown(error: SideloopError) -> gr.Error:
    return gr.Error(str(error).replace("&", "&amp;").replace("<", "&lt;"), print_exception=False)


def chat_fn(
    handle: Handle,
    *,
    allowed_hosts: str | Sequence[str] | None = None,
    allowed_origins: str | Sequence[str] | None = None,
    share_prefix_cache: bool = False,
    **defaults: Any,
) -> Callable[[Any, History], AsyncIterator[str]]:
    """A function for `gr.ChatInterface`. Pass that `concurrency_limit=None`, or it serves one user at a time.

    It takes `chat_interface`'s arguments, and raises as that does.
    """
    access = Access(allowed_hosts, allowed_origins, share_prefix_cache)
    handle.conversation(**defaults)  # a bad keyword fails here, and not at the first message

    async def chat(message: Any, history: History) -> AsyncIterator[str]:
        async with aclosing(_outputs(handle, access, message, history, defaults)) as outputs:
            markdown = _ReplyMarkdown()
            async for output in outputs:
                yield markdown.of(output, final=output.finished)

    return chat


def chat_interface(
    handle: Handle | Loading,
    *,
    system: str = "",
    allowed_hosts: str | Sequence[str] | None = None,
    allowed_origins: str | Sequence[str] | None = None,
    share_prefix_cache: bool = False,
    **defaults: Any,
) -> gr.ChatInterface:
    """A complete chat page. Call its `launch()`, which in a notebook shows it inline.

    Args:
        handle: The model, or a `Loading` that stands in for it.
        system: The system prompt with which a chat starts.
        allowed_hosts: As for `sideloop.hosting.Access`, like the next two: names to answer besides the local ones.
        allowed_origins: Other web pages that may call this one's server.
        share_prefix_cache: Let users with different logins or addresses reuse each other's prompts.
        **defaults: Keywords of `handle.conversation`, for every reply.

    Raises:
        SideloopError: If a keyword is unknown, or a value is wrong.
    """
    access = Access(allowed_hosts, allowed_origins, share_prefix_cache)
    return built_apart(partial(_page, ChatService(handle, system, defaults), access, system, defaults))


def _page(service: ChatService, access: Access, system: str, defaults: Mapping[str, Any]) -> gr.ChatInterface:
    start = service.known.start if service.known else {}

    async def chat(
        message: Any,
        history: History,
        system: str,
        temperature: float | None = None,
        top_p: float | None = None,
        max_tokens: float | None = None,
    ) -> AsyncIterator[tuple[str, str]]:
        try:
            controls = await service.controls()
        except SideloopError as error:
            raise _shown(error) from None
        chosen = {"temperature": temperature, "top_p": top_p, "max_tokens": max_tokens and round(max_tokens)}
        prompt, changed = controls.settings({"system": system or "", **chosen})
        settings = {**defaults, **changed, "system": prompt}
        async with aclosing(_outputs(controls.handle, access, message, history, settings)) as outputs:
            markdown = _ReplyMarkdown()
            async for output in outputs:
                yield markdown.of(output, final=output.finished), output.summary()

    takes_images = service.known is not None and service.known.handle.takes_images
    box: Any = gr.Textbox(render=False)
    box.preprocess = lambda message: message  # a model that is still loading may turn out to take {"text", "files"}
    if takes_images:
        box = gr.MultimodalTextbox(file_types=["image", ".heic", ".heif"], file_count="multiple", render=False)
    numbers = {"temperature": "Temperature", "top_p": "Top-p", "max_tokens": "Longest reply, in tokens"}
    figures = gr.Markdown(visible=False, render=False)

    async def answer(method: str, argument: Any, request: Any) -> dict[str, Any]:
        try:
            cache_salt = await admit(access, request, defaults.get("cache_salt"))
        except RefusedError as refusal:
            # The page shows a greeting's error where it would show a failed load's.
            return {"loading": {"model": "", "error": str(refusal)}} if method == "hello" else {"error": str(refusal)}
        return await service.answer(method, argument, cache_salt)

    page = GuardedPage(
        chat,
        access=access,
        multimodal=takes_images,
        textbox=box,
        additional_inputs=[
            gr.Textbox(system, label="System prompt", render=False),
            *(gr.Number(start.get(name), label=label, render=False) for name, label in numbers.items()),
        ],
        additional_outputs=[figures],
        title="sideloop",
        api_name="chat",
        concurrency_limit=None,
        analytics_enabled=False,
        flagging_mode="never",
    )
    with page:
        figures.render()  # type: ignore[no-untyped-call]
    show_own_front_end(page, answer)
    page.queue(default_concurrency_limit=None)
    return page
