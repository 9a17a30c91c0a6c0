"""Where in a notebook a call is made, so that running a cell again can be told from a second, deliberate call."""

from __future__ import annotations

import dis
import inspect
from types import FrameType
from typing import NamedTuple

from .threads import current_shell


class CallSite(NamedTuple):
    run: int  # the execution count
    cell_id: str | None  # it outlasts an edit, but not every front end sends one
    text: str
    variable: str | None  # the one that the cell's statement is about to assign
    is_direct: bool  # False in a thread, a task or a callback, which may have come from another cell

    @property
    def place(self) -> tuple[str, str | None]:
        """Equal only for one cell, run again."""
        return self.cell_id or self.text, self.variable


def running_cell_id() -> str | None:
    """The front end's id for the cell that is running. None outside a kernel, and where the front end sends no id."""
    request = getattr(current_shell(), "parent_header", None) or {}
    metadata = request.get("metadata") or {}
    colab_metadata = metadata.get("colab") or {}
    return metadata.get("cellId") or colab_metadata.get("cell_id") or None


def current_call_site() -> CallSite | None:
    """None outside IPython."""
    if (shell := current_shell()) is None:
        return None
    frame = inspect.currentframe()
    while frame and not (frame.f_globals is shell.user_global_ns and _is_top_level(frame)):
        frame = frame.f_back
    text = shell.history_manager.input_hist_raw[-1]
    variable = _next_assigned(frame) if frame else None
    return CallSite(shell.execution_count, running_cell_id(), text, variable, frame is not None)


def _is_top_level(frame: FrameType) -> bool:
    return not frame.f_code.co_flags & inspect.CO_NEWLOCALS


def _next_assigned(frame: FrameType) -> str | None:
    """None if the call's value is thrown away, stored elsewhere, or added to what the variable holds."""
    read = set()
    for instruction in dis.get_instructions(frame.f_code):
        if instruction.opname in ("LOAD_NAME", "LOAD_GLOBAL"):
            read.add(instruction.argval)
        elif instruction.offset > frame.f_lasti:
            if instruction.opname in ("STORE_NAME", "STORE_GLOBAL"):
                return None if instruction.argval in read else str(instruction.argval)
            if instruction.opname in ("POP_TOP", "STORE_ATTR", "STORE_SUBSCR"):
                break
    return None
