"""Vectors that a request adds to the residual stream."""

from __future__ import annotations

import math
import numbers
import os
import re
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from .errors import InvalidRequestError
from .protocol.checks import check

if TYPE_CHECKING:
    from numpy.typing import NDArray


def _checked(vector: Any) -> NDArray[Any]:
    """A float32 copy that cannot change, since the prefix cache knows a steering by its values."""
    import numpy as np

    given = vector.detach().float().cpu() if hasattr(vector, "detach") else vector
    try:
        with np.errstate(over="ignore"):
            values = np.asarray(given).astype(np.float32, casting="same_kind")
    except (TypeError, ValueError):
        check.refuse("A steering vector", vector, "an array, a tensor or a list of numbers")
    if not values.size or values.shape[-1:] != (values.size,):
        raise InvalidRequestError(f"A steering vector must be one row, and this has the shape {values.shape}.")
    if not np.isfinite(values).all():
        raise InvalidRequestError("A steering vector must be finite in float32, and this has NaN or infinity.")
    return np.frombuffer(values.tobytes(), np.float32)


class Steering:
    """A vector to add to one layer's output at every position. Steerings scale and add, across layers too."""

    __array_ufunc__ = None  # so that a NumPy number scales it, and does not make an array of it

    def __init__(self, vector: Any, layer: int) -> None:
        self._vectors: dict[int, NDArray[Any]] = {check.integer("layer", layer): _checked(vector)}

    @property
    def vectors(self) -> Mapping[int, NDArray[Any]]:
        """By layer."""
        return MappingProxyType(self._vectors)

    @property
    def layer(self) -> int:
        if len(self._vectors) > 1:
            raise InvalidRequestError(f"This steering has the layers {list(self._vectors)}. Read its .vectors.")
        return min(self.vectors)

    @property
    def vector(self) -> NDArray[Any]:
        return self._vectors[self.layer]

    def save(self, path: str | os.PathLike[str]) -> None:
        """As safetensors, with a tensor such as "layer.12" for each layer."""
        import safetensors.numpy

        tensors = {f"layer.{layer}": vector for layer, vector in self._vectors.items()}
        Path(path).expanduser().write_bytes(safetensors.numpy.save(tensors))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Steering:
        import safetensors

        try:
            with safetensors.safe_open(os.path.expanduser(path), "numpy") as file:
                names = [re.fullmatch(r"layer\.(-?\d{1,9})", name) for name in file.keys()]  # noqa: SIM118
                if names and all(names):
                    return cls._of({int(name[1]): file.get_tensor(name[0]) for name in filter(None, names)})
        except (safetensors.SafetensorError, TypeError) as error:
            raise InvalidRequestError(f"{path} is not a safetensors file of float32 vectors: {error}") from None
        raise InvalidRequestError(f"{path} is not a saved Steering, whose tensors have names such as 'layer.12'.")

    @classmethod
    def _of(cls, vectors: Mapping[int, Any]) -> Steering:
        steering = cls.__new__(cls)
        steering.__setstate__(vectors)
        return steering

    def __getstate__(self) -> Mapping[int, Any]:
        return self._vectors

    def __setstate__(self, vectors: Mapping[int, Any]) -> None:
        self._vectors = {layer: _checked(vectors[layer]) for layer in sorted(vectors)}

    def __mul__(self, factor: float) -> Steering:
        if not isinstance(factor := getattr(factor, "item", lambda: factor)(), numbers.Real):
            return NotImplemented
        scale = check.number("A steering's factor", factor, math.isfinite, "that is finite")
        return self._of({layer: vector.astype(float) * scale for layer, vector in self._vectors.items()})

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> Steering:
        return self * (1 / divisor)

    def __neg__(self) -> Steering:
        return self * -1

    def __add__(self, other: Steering) -> Steering:
        if not isinstance(other, Steering):
            return self if type(other) is int and other == 0 else NotImplemented  # 0 is where `sum` starts
        if len(widths := {len(vector) for each in (self, other) for vector in each.vectors.values()}) > 1:
            raise InvalidRequestError(f"Steerings of the widths {sorted(widths)} cannot be added.")
        both = {layer: self._vectors[layer] + other.vectors[layer] for layer in self._vectors.keys() & other.vectors}
        return self._of({**self._vectors, **other.vectors, **both})

    __radd__ = __add__

    def __sub__(self, other: Steering) -> Steering:
        return self + -other

    def __repr__(self) -> str:
        norms = (f"layer {layer}, norm {math.hypot(*vector):.3g}" for layer, vector in self._vectors.items())
        return f"<sideloop.Steering: {'; '.join(norms)}>"
