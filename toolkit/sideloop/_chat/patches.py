"""What changed between two JSON values, so that an update's size does not grow with the reply. See `patches.js`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

Path = list[str | int]
Patch = tuple[str, Path, Any]  # "set" a value, "add" to a string or a list, or "cut" a list to a length


def patches(old: Any, new: Any, path: Path) -> Iterator[Patch]:
    """Neither value may be changed in place later. What they share by identity is skipped at once."""
    if old is new or (type(old) is type(new) and old == new):
        return
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
        for key, value in new.items():
            yield from patches(old[key], value, [*path, key])
    elif isinstance(old, list) and isinstance(new, list):
        if old != new[: len(old)]:
            for index, (before, after) in enumerate(zip(old, new, strict=False)):
                yield from patches(before, after, [*path, index])
        if len(new) != len(old):
            yield ("add", path, new[len(old) :]) if len(new) > len(old) else ("cut", path, len(new))
    elif isinstance(old, str) and isinstance(new, str) and new.startswith(old):
        yield "add", path, new[len(old) :]
    else:
        yield "set", path, new
