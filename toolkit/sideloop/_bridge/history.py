"""Where IPython keeps the values of past cells."""

from __future__ import annotations

import re
from typing import Any

_OUTPUT_NAME = re.compile(r"_{1,3}|_\d+")
_RECENT = ("_", "__", "___")

Slot = tuple[dict[Any, Any], Any]  # a namespace, and a key in it


def is_output(shell: Any, name: object) -> bool:
    """False for a `_` that the user has assigned."""
    return bool(_OUTPUT_NAME.fullmatch(str(name))) and shell.user_ns_hidden.get(name, shell) is shell.user_ns[name]


def last_result(shell: Any) -> dict[str, Any]:
    return getattr(shell.last_execution_result, "__dict__", {})


def output_slots(shell: Any) -> list[Slot]:
    names = [name for name in list(shell.user_ns_hidden) if _OUTPUT_NAME.fullmatch(name)]
    numbered = shell.history_manager.output_hist
    slots = [
        *[(shell.user_ns, name) for name in names if name in shell.user_ns and is_output(shell, name)],
        *[(shell.user_ns_hidden, name) for name in names],
        *[(numbered, number) for number in numbered],
        *[(vars(shell.displayhook), name) for name in _RECENT],
        (last_result(shell), "result"),
    ]
    return [(space, key) for space, key in slots if space.get(key) is not None]


def replace_output(shell: Any, output: object, replacement: object) -> None:
    """Wherever the history has that very object, put the replacement, or with None forget it."""
    for space, key in output_slots(shell):
        if space[key] is not output:
            continue
        if replacement is not None or key == "result":
            space[key] = replacement
        elif key in _RECENT:
            space[key] = ""  # as in a new session
        else:
            del space[key]
