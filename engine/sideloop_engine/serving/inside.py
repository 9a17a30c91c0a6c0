"""What a request reads of the residual stream and adds to it, checked against the model."""

from __future__ import annotations

import hashlib
from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..errors import InvalidRequestError
from ..protocol.checks import check
from ..protocol.plain import as_list
from ..protocol.plan import Interior, Reading, States
from ..steering import Steering


@dataclass(frozen=True)
class Inside:
    width: int = 0
    layers: Mapping[int, int] = field(default_factory=dict)  # from the number that the user wrote to the layer
    pooling: str | None = None  # "mean" or "last"
    steering: Mapping[int, array[float]] = field(default_factory=dict)
    cache_key: bytes = b""  # of the steering

    @classmethod
    def of(cls, interior: Interior, layers: Mapping[int, int], steer: Any, pooling: str | None = None) -> Inside:
        steering = _summed(interior, steer)
        parts = b"".join(b"%d:%s" % (layer, vector.tobytes()) for layer, vector in steering.items())
        return cls(interior.width, layers, pooling, steering, parts and hashlib.sha256(parts).digest())

    def arrays(self, states: States | None) -> dict[int, Any]:
        """As users get them. This calls NumPy, and shares the memory of rows that are not pooled."""
        import numpy as np

        count, buffers = states or States(0, [array("f")] * len(self.layers))
        by_layer = dict(zip(sorted(set(self.layers.values())), buffers, strict=False))
        if self.pooling == "mean":
            return {n: (np.frombuffer(by_layer[layer]) / count).astype(np.float32) for n, layer in self.layers.items()}
        rows = {n: np.frombuffer(by_layer[layer], np.float32, count * self.width) for n, layer in self.layers.items()}
        return rows if self.pooling else {n: flat.reshape(count, self.width) for n, flat in rows.items()}


def checked_layer(name: str, given: Any, interior: Interior) -> int:
    layer, count = check.integer(name, given), interior.num_layers
    if not -count <= layer < count:
        raise InvalidRequestError(
            f"{name} is {layer}, and this model's layers are 0 to {count - 1}, or -{count} to -1."
        )
    return layer % count


def checked_layers(name: str, given: Any, interior: Interior) -> dict[int, int]:
    if not isinstance(listed := as_list(given), list | tuple | range) or not len(listed):
        check.refuse(name, given, "a list of layers, such as [4, -1]")
    numbers = (check.integer(f"A layer in {name}", layer) for layer in listed)
    return {number: checked_layer(f"A layer in {name}", number, interior) for number in numbers}


def _summed(interior: Interior, given: Any) -> dict[int, array[float]]:
    listed = [given] if isinstance(given, Steering) else [] if given is None else given
    if not isinstance(listed, list | tuple) or not all(isinstance(each, Steering) for each in listed):
        check.refuse("steer", given, "a sideloop.Steering(vector, layer=), or a list of them")
    parts = []
    for layer, vector in (item for each in listed for item in each.vectors.items()):
        if len(vector) != interior.width:
            raise InvalidRequestError(
                f"steer has a vector of width {len(vector):,}, and this model's hidden size is {interior.width:,}."
            )
        parts.append(Steering(vector, checked_layer("steer's layer", layer, interior)))
    vectors = sum(parts[1:], parts[0]).vectors if parts else {}
    return {layer: array("f", vector.tobytes()) for layer, vector in vectors.items() if vector.any()}


class StateLog:
    """One sequence's hidden states so far. Only the engine's thread uses it."""

    def __init__(self, inside: Inside, prompt_length: int) -> None:
        self._layers, self._width, self._pools = (
            sorted(set(inside.layers.values())),
            inside.width,
            inside.pooling == "mean",
        )
        self._start = prompt_length - 1 if inside.pooling == "last" else 0
        self.states = States(0, [array("d", [0]) * self._width if self._pools else array("f") for _ in self._layers])

    @property
    def unread(self) -> int:
        return self._start + self.states.num_rows

    def reading(self, *, is_last: bool) -> Reading:
        return Reading(self._layers, self.unread, is_last, self.states.layers if self._pools else ())

    def add(self, new: States, end: int) -> None:
        """Rows from the position `end` on are of tokens that were not accepted."""
        count = min(new.num_rows, end - self.unread)
        for kept, rows in () if self._pools else zip(self.states.layers, new.layers, strict=True):
            kept += rows[: count * self._width]
        self.states = States(self.states.num_rows + count, new.layers if self._pools else self.states.layers)
