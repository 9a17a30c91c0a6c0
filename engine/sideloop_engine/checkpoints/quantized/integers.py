"""Integer codes with a scale and a zero for each group, whatever format they came in."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from sideloop_kernels.cpu.codings import Coded, Coding, widen

from ...errors import LoadError
from ..computed import CodedTensor, ComputedTensor
from ..tensors import Readable
from .stored import Array, Stored, read_array

_SPANS = (128, 64, 32)


def groups_of(stored: Stored, name: str, inputs: int, count: int) -> Array:
    """Each input's."""
    if name in stored.rest:
        groups = read_array(stored.take(name, inputs))
        if groups.min() >= 0 and groups.max() < count:
            return groups
        if groups.max() >= 0:  # all -1 stands for none
            raise LoadError(f"{name} names a group that its layer does not have.")
    return np.arange(inputs) // stored.block_size(inputs, count, 1)


def integer_matrix(
    scale_tensor: Readable,
    shape: tuple[int, int],
    bits: int,
    groups: Array,
    codes: Callable[[range], Array],
    scales: Callable[[], Array],
    zeros: Callable[[], Array] | None,
) -> Readable:
    """scale * (code - zero), with both [outputs, groups]. Without zeros, the middle code is 0."""
    middle, order = 2 ** (bits - 1), None if (np.diff(groups) >= 0).all() else np.argsort(groups, kind="stable")
    in_order = groups if order is None else groups[order]
    spans = (n for n in _SPANS if shape[1] % n == 0 and not np.ptp(in_order.reshape(-1, n), axis=1).any())

    def centred(rows: range, columns: Array) -> Array:
        return zeros()[rows.start : rows.stop, columns].astype(np.int16) - middle if zeros else np.zeros(1, np.int16)

    if (span := next(spans, None)) is None:

        def compute(rows: range) -> NDArray[np.float32]:
            steps = codes(rows).astype(np.int16) - middle - centred(rows, groups)
            return np.asarray(steps * widen(scales()[rows.start : rows.stop, groups], scale_tensor.dtype))

        return ComputedTensor(scale_tensor.origin, "float32", shape, compute, "groups that are no multiple of 32")
    coding = Coding(range(-middle, middle), span, scale_tensor.dtype, "zero" if zeros else None)
    firsts = in_order[::span]

    def coded(rows: range) -> Coded:
        own = codes(rows) if order is None else np.take(codes(rows), order, axis=1)
        offsets = centred(rows, firsts).astype(np.int8) if zeros else None
        return Coded(coding, own, scales()[rows.start : rows.stop, firsts], offsets)

    return CodedTensor(scale_tensor.origin, "float32", shape, coding, coded, order)
