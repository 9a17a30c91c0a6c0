"""Declaring a load option or a sampling field once, for the checks, the command line, the server and `compat`."""

from __future__ import annotations

import dataclasses
import typing
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple


class Setting(NamedTuple):
    kind: Any  # its type as plain data, such as `int` or `list[str]`. None if only Python can give it
    check: Callable[[str, Any], Any]  # from its name and a value that is not None, to the value to use
    help: str


def setting(kind: Any, check: Callable[[str, Any], Any], help: str, default: Any = None) -> Any:
    """A dataclass's field."""
    hashed = typing.get_origin(kind) is not dict
    return dataclasses.field(default=default, hash=hashed, metadata={"setting": Setting(kind, check, help)})


def declared_by(owner: type) -> Mapping[str, Setting]:
    return MappingProxyType({field.name: field.metadata["setting"] for field in dataclasses.fields(owner)})


def summary(settings: Mapping[str, Setting]) -> str:
    return "\n".join(f"{name}: {each.help}" for name, each in settings.items())
