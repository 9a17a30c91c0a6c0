"""A chat page on Gradio."""

from __future__ import annotations

from collections.abc import AsyncIterator
from typing import Any

import gradio as gr

import sideloop


def serve(handle: sideloop.Handle, host: str, port: int | None) -> None:
    # Async, because Gradio's Stop cancels an async generator at once and closes a sync one late.
    async def reply(message: str, history: list[dict[str, Any]]) -> AsyncIterator[str]:
        turns = [{"role": turn["role"], "content": turn["content"]} for turn in history]
        try:
            async with handle.stream([*turns, {"role": "user", "content": message}]) as stream:
                async for text in stream.texts():
                    yield text
        except sideloop.SideloopError as error:
            raise gr.Error(str(error), print_exception=False) from None

    page = gr.ChatInterface(reply, title="sideloop", concurrency_limit=None, analytics_enabled=False)
    page.launch(server_name=host, server_port=port)
