"""What one update of a growing reply costs in a chat, beside rendering the whole of it."""

from __future__ import annotations

import time
from collections.abc import Callable

from sideloop._views.escaping import escape
from sideloop._views.growing import GrowingMarkdown
from sideloop._views.markup import markdown_html

_SECTION = (
    "## Step one\n\nThe ferry left at **nine**, and by noon we could see three islands, each with a white tower.\n\n"
    "- bread and `maps`\n- a boy who sold them\n\n```python\ndef towers(islands):\n    return len(islands)\n```\n\n"
)
_CHARACTERS_PER_TOKEN, _UPDATES = 4, 100


def _milliseconds(update: Callable[[str], object], length: int) -> float:
    text = _SECTION * (length // len(_SECTION) + 4)
    update(text[:length])
    started = time.thread_time()
    for count in range(1, _UPDATES + 1):
        update(text[: length + count * _CHARACTERS_PER_TOKEN])
    return 1000 * (time.thread_time() - started) / _UPDATES


def main() -> None:
    print("| ms of CPU for an update | tokens | block by block | whole |\n|---|---|---|---|")
    for name, render in {"the page and ChatWidget": markdown_html, "chat_fn": escape}.items():
        for tokens in (400, 4000):
            length = tokens * _CHARACTERS_PER_TOKEN
            ours, whole = _milliseconds(GrowingMarkdown(render).parts, length), _milliseconds(render, length)
            print(f"| {name} | {tokens:,} | {ours:.2f} | {whole:.1f} |")


if __name__ == "__main__":
    main()
