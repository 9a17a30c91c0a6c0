"""Serving the chat page."""

from __future__ import annotations

import os
import sys
import time
import webbrowser
from typing import Any

import sideloop
from sideloop.gradio import Loading, chat_interface

_LAST_WORD_SECONDS = 1.0  # for an open page to fetch why the load failed


def _has_screen() -> bool:
    """Without one, the browser would be one that takes over the terminal."""
    return sys.platform in ("darwin", "win32") or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))


def serve(
    loading: Loading,
    host: str,
    port: int | None,
    logins: list[tuple[str, str]] | None,
    *,
    open_browser: bool,
    **options: Any,
) -> None:
    """`options` are `chat_interface`'s."""
    import gradio

    # System fonts, because the default theme fetches its own from a third party.
    theme = gradio.themes.Default(font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"])
    page = chat_interface(loading, **options)
    _, url, _ = page.launch(
        server_name=host,
        server_port=port,
        auth=logins,
        share=False,
        theme=theme,
        footer_links=[],
        prevent_thread_lock=True,
        quiet=True,
    )
    print(f"The chat page is at {url.rstrip('/')}", flush=True)
    if open_browser and sys.stdout.isatty() and _has_screen():
        webbrowser.open(url)
    try:
        handle = loading.run()
    except sideloop.SideloopError:
        time.sleep(_LAST_WORD_SECONDS)
        raise
    with handle:
        page.block_thread()
