"""Specs, packed weights and summaries as JSON and arrays. Unlike a pickle, this runs nothing as it is read."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

_CONTAINERS: dict[str, Callable[[list[Any]], Any]] = {
    "tuple": tuple,
    "frozenset": frozenset,
    "dict": lambda items: dict(zip(items[::2], items[1::2], strict=True)),
    "range": lambda bounds: range(*bounds),
}
_SEEN, _ARRAY = "seen", "ndarray"


class UnstorableError(Exception):
    pass


class Codec:
    """Lists and scalars are JSON's own, and any other value is {kind: parts}. A shared object stays shared."""

    def __init__(self, classes: Iterable[type]) -> None:
        self._classes: dict[str, Any] = {each.__name__: each for each in classes}

    def encode(self, root: Any, place: Callable[[NDArray[Any]], int]) -> bytes:
        """`place` stores an array, and gives its offset."""
        return json.dumps(self._encoded(root, place, {}), separators=(",", ":")).encode()

    def _encoded(self, value: Any, place: Callable[[NDArray[Any]], int], seen: dict[int, tuple[int, Any]]) -> Any:
        """Not a closure, which would refer to itself and so hold every array until the next collection."""
        if value is None or type(value) in (str, int, float, bool):
            return value
        if type(value) is list:
            return [self._encoded(item, place, seen) for item in value]
        if id(value) in seen:
            return {_SEEN: seen[id(value)][0]}
        if isinstance(value, np.ndarray):
            node: Any = {_ARRAY: [value.dtype.str, value.shape, place(value)]}
        else:
            node = {type(value).__name__: self._encoded(list(self._parts(value)), place, seen)}
        # After its parts, which is the order in which JSON is decoded. Holding it keeps its id from being used again.
        seen[id(value)] = len(seen), value
        return node

    def _parts(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        if kind is dict:
            return [part for item in value.items() for part in item]
        if kind is range:
            return value.start, value.stop, value.step
        if kind not in (tuple, frozenset, self._classes.get(kind.__name__)):
            raise UnstorableError(f"it holds a {kind.__name__}")
        if isinstance(value, tuple | frozenset):
            return value
        names = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else vars(value)
        return [part for name in names for part in (name, getattr(value, name))]

    def decode(self, text: bytes, arrays: NDArray[np.uint8]) -> Any:
        """Its arrays are views of `arrays`."""
        seen: list[Any] = []

        def decoded(node: dict[str, Any]) -> Any:
            ((kind, parts),) = node.items()
            if kind == _SEEN:
                return seen[parts]
            value: Any
            if kind == _ARRAY:
                dtype, shape, offset = parts
                value = np.frombuffer(arrays, dtype, math.prod(shape), offset).reshape(shape)
            elif kind in _CONTAINERS:
                value = _CONTAINERS[kind](parts)
            elif hasattr(maker := self._classes[kind], "_fields"):
                value = maker(*parts)
            else:
                vars(value := object.__new__(maker)).update(_CONTAINERS["dict"](parts))
            seen.append(value)
            return value

        return json.loads(text, object_hook=decoded)
