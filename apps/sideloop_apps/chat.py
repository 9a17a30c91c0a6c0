"""Serving the chat page."""

from __future__ import annotations

import sideloop
from sideloop.gradio import chat_interface


def serve(handle: sideloop.Handle, host: str, port: int | None, logins: list[tuple[str, str]] | None) -> None:
    import gradio

    # System fonts, because the default theme fetches its own from a third party.
    theme = gradio.themes.Default(font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"])
    page = chat_interface(handle)
    page.launch(server_name=host, server_port=port, auth=logins, share=False, theme=theme, footer_links=[])
