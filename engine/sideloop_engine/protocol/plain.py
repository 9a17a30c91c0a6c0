"""Values as tables and API clients hand them over, as plain Python. Any other value passes through unchanged."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Mapping
from typing import Any

from ..errors import InvalidRequestError, PromptTooLongError
from . import limits
from .checks import brief


def as_list(value: Any) -> Any:
    """pandas holds a list as an array, and Arrow and polars have types of their own."""
    if isinstance(value, str | list | None):
        return value
    if isinstance(value, deque):
        return list(value)
    if hasattr(type(value), "iloc") and hasattr(type(value), "columns"):
        return value.to_dict("records")
    for method in ("as_py", "to_pylist", "tolist", "to_list", "to_dicts"):
        if hasattr(type(value), method):
            return getattr(value, method)()
    return value


def as_dict(value: Any) -> Any:
    """Clients' messages and tools are Pydantic objects, and a table's rows may be Series or Arrow structs."""
    if isinstance(value, Mapping):
        return value
    if hasattr(type(value), "model_dump"):
        return value.model_dump(mode="json", exclude_none=True)
    for method in ("as_py", "to_dict"):
        if hasattr(type(value), method):
            return getattr(value, method)()
    return value


def as_json(value: Any) -> Any:
    """For `json.dumps(default=...)`, which calls it on whatever it does not know."""
    if isinstance(value, Mapping):
        return dict(value)
    for convert in (as_list, as_dict):
        if (converted := convert(value)) is not value:
            return converted
    raise TypeError(f"it holds {brief(value)}")


def is_null(value: object) -> bool:
    """None, or one of pandas' ways to say so."""
    return value is None or (isinstance(value, float) and math.isnan(value)) or type(value).__name__ == "NAType"


def check_extent(name: str, values: list[Any]) -> None:
    """Refuse a flood of nested values before anything looks at each of them."""
    count, level = 0, [values]
    for _ in range(limits.MAX_GRAMMAR_DEPTH):
        containers = [value for value in level if isinstance(value, dict | list | tuple)]
        if (count := count + sum(map(len, containers))) > limits.MAX_NESTED_VALUES:
            raise PromptTooLongError(f"{name} is too large: the limit is {limits.MAX_NESTED_VALUES:,} nested values.")
        if not (level := [item for c in containers for item in (c.values() if isinstance(c, dict) else c)]):
            return
    raise InvalidRequestError(f"{name} is nested more than {limits.MAX_GRAMMAR_DEPTH} deep.")
