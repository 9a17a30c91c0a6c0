"""Putting a scene in a notebook. The widget libraries are imported only then, since a script has no use for them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .._bridge.threads import current_shell
from .scene import Scene

if TYPE_CHECKING:
    from .live import LiveView


def in_kernel() -> bool:
    return hasattr(current_shell(), "kernel")


def display(scene: Scene, subject: object = None) -> LiveView:
    """For an `_ipython_display_`. `subject` is the value that IPython may keep as the cell's output."""
    if not in_kernel():
        raise NotImplementedError  # so a terminal shows the repr
    from .live import add_to_cell

    return add_to_cell(scene, subject).start()


def widget(scene: Scene) -> LiveView:
    """For marimo's `_display_`."""
    from .live import LiveView

    return LiveView(scene).start()
