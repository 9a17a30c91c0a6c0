"""Recognising a copy of a model's embeddings, on any runner and without its files, from a few values of every row."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .computed import is_quantized
from .tensors import DTYPES, Readable, convert

EMBEDDINGS = re.compile(r"(lm_head|embed_tokens|wte|word_embeddings|embeddings|embed_in|embed_out)\.weight$")
_COLUMNS = 4  # training a token moves its whole row


class Sketch(NamedTuple):
    shape: tuple[int, ...]
    columns: NDArray[np.float32]


def _sketch(tensor: Readable) -> Sketch | None:
    if len(tensor.shape) != 2 or tensor.dtype not in DTYPES or 0 in tensor.shape or is_quantized(tensor):
        return None
    columns = np.concatenate([slab[:, :_COLUMNS].copy() for _, slab in tensor.slabs(1)])
    return Sketch(tensor.shape, convert(columns, "float32"))


def sketch_all(tensors: Mapping[str, Readable]) -> dict[str, Sketch]:
    return {name: sketch for name, t in tensors.items() if EMBEDDINGS.search(name) and (sketch := _sketch(t))}


def is_among(tensor: Readable, sketches: Iterable[Sketch]) -> bool:
    """Equal to one of them, or to what training in 16 bits would have rounded it to."""
    given = _sketch(tensor)
    return given is not None and any(
        own.shape == given.shape and np.array_equal(convert(convert(own.columns, dtype), "float32"), given.columns)
        for own in sketches
        for dtype in DTYPES
    )
