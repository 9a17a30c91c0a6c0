"""Packing a checkpoint's matrices for the kernels, a slab at a time so that it is never in memory twice."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Generic, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sideloop_kernels.cpu import rounding
from sideloop_kernels.cpu.codings import INT8, Coded, Coding
from sideloop_kernels.cpu.matrix import PAIR, whole_pairs
from sideloop_kernels.cpu.quantize import round_to_int8

from ...checkpoints.checkpoint import Checkpoint
from ...checkpoints.computed import ArrayTensor, CodedTensor, JoinedTensor, is_quantized, widened_from
from ...checkpoints.tensors import Readable, convert
from ...errors import LoadError
from ...families.layers import Linear, Parameter, Stack
from ...families.spec import ModelSpec
from ...protocol.options import LoadOptions
from . import int4
from .weights import Form, M, Matrices, PackedRows, Pieces, gain_of

_ORIGIN = "the loaded model"
_CODES_PER_SLAB = 2**19


class _Slice(NamedTuple):
    linear: Linear
    tensor: Readable
    rows: range  # within the tensor
    bias: NDArray[np.float32] | None
    form: Form

    @property
    def order(self) -> NDArray[np.int64] | None:
        return self.tensor.order if isinstance(self.tensor, CodedTensor | PackedRows) else None


def _coding_of(tensor: Readable) -> Coding | None:
    if isinstance(tensor, PackedRows):
        return tensor.matrix.coding
    return tensor.coding if isinstance(tensor, CodedTensor) else None


def float_form(tensor: Readable, dtype: str) -> str:
    if widened_from(tensor):
        return "float16" if dtype == "auto" else dtype
    return tensor.dtype if dtype in ("auto", "float32") else dtype  # the kernels widen as they read, exactly


class Packer(Generic[M]):
    def __init__(
        self,
        checkpoint: Checkpoint,
        spec: ModelSpec,
        options: LoadOptions,
        advance: Callable[[int], object],
        maker: Matrices[M],
    ) -> None:
        """`advance` is told of each count of weights that is done, and raises to give up."""
        self._checkpoint, self._options, self._advance, self._maker = checkpoint, options, advance, maker
        self.unread = set(checkpoint.tensors)
        self.packed: dict[str, Readable] = {}
        self.parameters = {each: self._vector(each.name, *each.shape) for each in spec.find(Parameter)}
        self._bits, self._importances = {}, {}
        if options.quantization == "int4":
            self._bits, self._importances = (
                int4.bits_by_slice(spec),
                int4.importances(spec, partial(gain_of, self.parameters)),
            )

    def tensor(self, name: str, *shape: int) -> Readable:
        self._advance(0)
        self.unread.discard(name)
        return self._checkpoint.get(name, *shape)

    def _vector(self, name: str, *shape: int) -> NDArray[np.float32]:
        values, dtype = self.tensor(name, *shape).floats(), self._options.dtype
        self.packed[name] = ArrayTensor(_ORIGIN, "float32", shape, values)
        return values if dtype == "auto" else convert(convert(values, dtype), "float32")

    def matrices(self, stacks: Sequence[Stack], *, exact: bool = False) -> Pieces[M]:
        """Each piece holds its part of every stack in turn, as experts need it. An `exact` one is never rounded."""
        by_stack = [[part for linear in stack for part in self._slices(linear, exact)] for stack in stacks]
        columns = list(map(_alike, zip(*by_stack, strict=True)))
        runs = itertools.groupby(
            columns, lambda own: (own[0].form, [s.order is not None and s.order.tobytes() for s in own])
        )
        parts: dict[str, list[Readable]] = {}
        pieces = tuple(self._matrix(list(run), parts) for _, run in runs)
        self.packed |= {name: JoinedTensor.of(own) for name, own in parts.items()}
        return pieces

    def _slices(self, linear: Linear, exact: bool) -> Iterator[_Slice]:
        whole = self.tensor(f"{linear.name}.weight", linear.outputs, linear.inputs)
        bias = self._vector(f"{linear.name}.bias", linear.outputs) if linear.bias else None
        rounds = None if exact else self._options.quantization
        if rounds and is_quantized(whole):
            raise LoadError(f"{self._checkpoint.name!r} is quantized already. Drop quantization={rounds!r}.")
        for index, rows in enumerate(linear.rows):
            ((tensor, own),) = whole.within(rows) if isinstance(whole, JoinedTensor) else [(whole, rows)]
            form: Form | None = _coding_of(tensor)
            if rounds and not form:
                form = INT8 if rounds == "int8" else int4.coding_for(linear, self._bits.get((linear.name, index), 4))
            own_bias = None if bias is None else bias[rows.start : rows.stop]
            yield _Slice(linear, tensor, own, own_bias, form or float_form(tensor, self._options.dtype))

    def _matrix(self, columns: list[list[_Slice]], parts: dict[str, list[Readable]]) -> M:
        slices = [own for stack in zip(*columns, strict=True) for own in stack]
        *offsets, width = itertools.accumulate((whole_pairs(len(own.rows)) for own in slices), initial=0)
        form, inputs = slices[0].form, slices[0].linear.inputs
        matrix = self._maker.allocate(width, inputs, form)
        if matrix.coding and any(own.order is not None for own in slices):
            matrix.order = np.stack([np.arange(inputs) if own.order is None else own.order for own in columns[0]])
        for own, offset in zip(slices, offsets, strict=True):
            tensor, count = own.tensor, len(own.rows)
            matrix.bias[offset : offset + count] = 0 if own.bias is None else own.bias
            if isinstance(tensor, PackedRows) and tensor.matrix.storage == matrix.storage:
                matrix.copy(offset, tensor.matrix, tensor.offset, count)
            else:
                for first, slab in self._slabs(own):
                    self._maker.fill(matrix, offset + first - own.rows.start, slab, form)
                    self._advance(len(slab.codes if isinstance(slab, Coded) else slab) * inputs)
            dtype, order = (form, None) if isinstance(form, str) else ("float32", own.order)
            packed = PackedRows(_ORIGIN, dtype, (count, inputs), matrix, offset, order)
            parts.setdefault(f"{own.linear.name}.weight", []).append(packed)
        return matrix

    def _slabs(self, own: _Slice) -> Iterator[tuple[int, NDArray[Any] | Coded]]:
        form, tensor, rows = own.form, own.tensor, own.rows
        if isinstance(form, str):
            yield from tensor.slabs(PAIR, rows)
        elif isinstance(tensor, CodedTensor):
            step = whole_pairs(-(-_CODES_PER_SLAB // own.linear.inputs))
            yield from ((first, tensor.coded(range(first, min(first + step, rows.stop)))) for first in rows[::step])
        else:
            importance = self._importances.get(own.linear.name, np.ones(own.linear.inputs, np.float32))
            for first, slab in tensor.slabs(PAIR, rows):
                floats = convert(convert(slab, float_form(tensor, self._options.dtype)), "float32")
                yield first, round_to_int8(floats) if form == INT8 else rounding.round_to(form, floats, importance)


def _alike(slices: Sequence[_Slice]) -> list[_Slice]:
    """One slice of every expert. They share a matrix, so if they are stored in different ways, all are widened."""
    is_mixed = len({own.form for own in slices}) > 1
    return [own._replace(form="float32") if is_mixed else own for own in slices]
