"""What a live view shows."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape
from typing import Any

from sideloop_engine.system.latch import Listeners

# Ends the static form of work that is still going on. If its kernel ends, the page changes the words: see saved.js.
UNFINISHED = '<div class="sideloop-unfinished" style="opacity:.65;font-size:.85em">Unfinished.</div>'


class Scene:
    """Any thread may call any method."""

    def html(self, *, live: bool) -> str:
        """Unless `live`, it is for the notebook's file, and has no buttons."""
        raise NotImplementedError

    def text(self) -> str:
        raise NotImplementedError

    def version(self) -> object:
        """Cheap, and different whenever the HTML would be."""
        raise NotImplementedError

    def is_over(self) -> bool:
        raise NotImplementedError

    def is_moving(self) -> bool:
        """While it is not, its view sleeps."""
        return True

    def sources(self) -> Sequence[Listeners]:
        """They notify when it is over, or starts to move."""
        raise NotImplementedError

    def act(self, message: Any) -> None:
        """On `{"stop": key}` from a `stop_button`, or on a choice in a token view."""
        raise NotImplementedError

    def let_go(self) -> None:
        """From here on, only watch the work. What nothing else holds then stops."""

    def tokens(self) -> dict[str, Any]:
        """What fills each element that has `data-tokens`, by that attribute's value."""
        return {}


def stop_button(key: str = "", of: str = "") -> str:
    label = f' aria-label="Stop {escape(of)}"' if of else ""
    return f'<button type="button" class="sideloop-stop" data-stop="{escape(key)}"{label}>Stop</button>'
