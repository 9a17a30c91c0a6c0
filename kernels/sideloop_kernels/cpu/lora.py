"""Adding each row's own low-rank adapter to a linear layer's output."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .jit import Native
from .panels import FLOAT32, LINE_BYTES
from .pointers import Floats, Ints, as_floats, pack_records, read
from .program import ADAPTED_SPANS, ForwardPass, Phase, phase_arguments
from .tiles import MAX_ROWS, multiply
from .vectors import LANES, splat, store, whole_vectors

MAX_RANK = 256
ROWS_PER_SPAN = 24
_AHEAD = (1536, LINE_BYTES)


class AdaptedSpan(NamedTuple):
    """Consecutive rows with one adapter, at most `ROWS_PER_SPAN`."""

    first_row: int
    num_rows: int
    factors: int  # the address of its `PackedAdapter.records`


class _Factors(NamedTuple):
    down: Floats  # panels [rank / 16, inputs, 16]
    up: Floats  # panels [outputs / 16, rank, 16]
    rank: int  # 0 if the adapter leaves this module alone
    inputs: int
    outputs: int


class PackedAdapter:
    """One record for each linear layer, or slice of one, in the order that `adapt` counts them."""

    def __init__(self, modules: Sequence[tuple[NDArray[np.float32], NDArray[np.float32]] | None]) -> None:
        """Each entry has down [rank, inputs] and up [outputs, rank]."""
        panels = [[_panels(matrix) for matrix in pair] if pair else [] for pair in modules]
        # End to end in the order of use, so that the hardware's prefetcher runs on from one into the next.
        self._floats = np.concatenate([np.empty(0, np.float32), *(part.ravel() for pair in panels for part in pair)])
        records, address = [], Floats.to(self._floats)
        for pair in panels:
            if not pair:
                records.append(_Factors(Floats(0), Floats(0), 0, 0, 0))
                continue
            down, up = pair
            records.append(
                _Factors(address, Floats(int(address) + down.nbytes), up.shape[1], down.shape[1], len(up) * LANES)
            )
            address = Floats(int(address) + down.nbytes + up.nbytes)
        self.records = pack_records(*records)
        self._shapes = [[part.shape for part in pair] for pair in panels]

    def modules(self) -> Iterator[list[NDArray[np.float32]]]:
        """What it was made of, padded with zeros."""
        rest = self._floats
        for shapes in self._shapes:
            *parts, rest = np.split(rest, np.cumsum([math.prod(shape) for shape in shapes], dtype=int))
            yield [p.reshape(s).transpose(0, 2, 1).reshape(-1, s[1]) for p, s in zip(parts, shapes, strict=True)]


def _panels(matrix: NDArray[np.float32]) -> NDArray[np.float32]:
    padded = np.pad(matrix, [(0, whole_vectors(size) - size) for size in matrix.shape])
    return padded.reshape(-1, LANES, padded.shape[1]).transpose(0, 2, 1)


class _Adapt(NamedTuple):
    x: Floats
    x_stride: int
    first_module: int
    offsets: Ints  # where each module's outputs begin in a row of `out`
    out: Floats
    out_stride: int


@Native
def adapt_kernel(arguments: int, forward: int, index: int, end_index: int, part: int, scratch: int) -> None:
    a, span = read(_Adapt, arguments, 0), read(AdaptedSpan, read(ForwardPass, forward, 0).adapted_spans, index)
    f = read(_Factors, span.factors, a.first_module + part)
    if f.rank == 0:
        return
    zeros = as_floats(scratch)
    store(zeros, splat(0.0))
    middle = zeros + LANES  # [rows, rank]
    for row in range(span.first_row, span.first_row + span.num_rows, MAX_ROWS):
        rows, x = min(MAX_ROWS, span.first_row + span.num_rows - row), (a.x + row * a.x_stride, a.x_stride)
        for i in range(0, f.rank, LANES):
            down = (f.down + i * f.inputs, LINE_BYTES, 0)
            multiply(FLOAT32, 1, rows, f.inputs, x, down, _AHEAD, (zeros, 0), (middle + i, f.rank, 0))
        for i in range(0, f.outputs, LANES):
            out = (a.out + (row * a.out_stride + a.offsets[part] + i), a.out_stride)
            up = (f.up + i * f.rank, LINE_BYTES, 0)
            multiply(FLOAT32, 1, rows, f.rank, (middle, f.rank), up, _AHEAD, out, (out[0], out[1], 0))


def adapt(x: NDArray[np.float32], first_module: int, offsets: Sequence[int], out: NDArray[np.float32]) -> Phase:
    """out[:, offset:] += x @ down.T @ up.T, for each of the modules that one linear layer stacks."""
    arguments = phase_arguments(
        _Adapt,
        x=x,
        x_stride=x.shape[1],
        first_module=first_module,
        offsets=np.array(offsets, np.int64),
        out=out,
        out_stride=out.shape[1],
    )
    return Phase(adapt_kernel, arguments, ADAPTED_SPANS, 1, len(offsets), LANES + MAX_ROWS * MAX_RANK)
