"""Packing a checkpoint for the kernels, a slab at a time so that it is never in memory twice."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from sideloop_kernels.cpu.matrix import PAIR, Matrix, whole_pairs
from sideloop_kernels.cpu.memory import Arena

from ...checkpoints.checkpoint import Checkpoint
from ...checkpoints.tensors import DTYPES, HeldTensor, Readable, convert
from ...errors import LoadError, UnsupportedError
from ...families.bodies import Experts
from ...families.layers import Norm, Parameter, Rope, Stack
from ...families.spec import LayerEmbeddings, ModelSpec
from ...families.wrappers import unwrapped
from ...modules.source import Source
from ...protocol.options import LoadOptions
from .ropes import rope_table

_ORIGIN = "the loaded model"


@dataclass(frozen=True)
class PackedWeights:
    matrices: dict[Stack, Matrix]  # a tied head is the same object as its embedding
    experts: dict[Experts, tuple[Matrix, ...]]  # every expert's gate and up, and every expert's output
    parameters: dict[Parameter, NDArray[np.float32]]
    rope_tables: dict[Rope, tuple[NDArray[np.float32], float]]
    tensors: dict[str, Readable]  # the checkpoint as it was packed, for an update to take what it leaves alone

    @property
    def num_bytes(self) -> int:
        matrices = set(self.matrices.values()).union(*self.experts.values())
        return sum(matrix.panels.nbytes for matrix in matrices)

    def gain(self, norm: Norm) -> NDArray[np.float32]:
        weight = self.parameters[norm.weight] if norm.weight else np.zeros(norm.size, np.float32)
        return weight * np.float32(norm.factor) + np.float32(norm.offset)


def slice_offsets(stack: Stack) -> list[int]:
    """Where each slice starts among a matrix's outputs, which is on a pair of panels, and where the last ends."""
    return [0, *itertools.accumulate(whole_pairs(size) for linear in stack for size in linear.slices)]


@dataclass(frozen=True, eq=False)
class _PackedRows(Readable):
    """One module's part of a matrix. In int8 it can be copied, but not read."""

    matrix: Matrix
    slices: list[tuple[range, int]]  # each slice's rows, and its offset in the matrix

    def read(self, start: int, length: int) -> NDArray[np.uint8]:
        row_bytes = self.shape[1] * DTYPES[self.dtype].itemsize
        pieces = [
            self.matrix.rows(offset + low - rows.start, offset + high - rows.start)
            for rows, offset in self.slices
            if (low := max(rows.start, start // row_bytes))
            < (high := min(rows.stop, -(-(start + length) // row_bytes)))
        ]
        return np.concatenate(pieces).reshape(-1).view(np.uint8)[start % row_bytes :][:length]


class _Packer:
    def __init__(self, checkpoint: Checkpoint, options: LoadOptions, check_cancelled: Callable[[], None]) -> None:
        self._checkpoint, self._check_cancelled, self._arena = checkpoint, check_cancelled, Arena()
        self._dtype, self._quantized = options.dtype, options.quantization == "int8"
        self.unread = set(checkpoint.tensors)
        self.packed: dict[str, Readable] = {}

    def tensor(self, name: str, *shape: int) -> Readable:
        self._check_cancelled()
        self.unread.discard(name)
        return self._checkpoint.get(name, *shape)

    def vector(self, name: str, *shape: int) -> NDArray[np.float32]:
        values = self.tensor(name, *shape).floats()
        self.packed[name] = HeldTensor.of(_ORIGIN, torch.from_numpy(values))
        return values if self._dtype == "auto" else convert(convert(values, self._dtype), "float32")

    def matrix(self, stack: Stack, *, exact: bool = False) -> Matrix:
        """An `exact` one is never quantized."""
        quantized = self._quantized and not exact
        tensors = [self.tensor(f"{linear.name}.weight", linear.outputs, linear.inputs) for linear in stack]
        stored, dtype = {tensor.dtype for tensor in tensors}, self._dtype
        if dtype in ("auto", "float32"):  # the kernels widen to float32 as they read, exactly
            dtype = stored.pop() if len(stored) == 1 else "float32"
        *starts, width = slice_offsets(stack)
        offsets = iter(starts)
        matrix = Matrix(self._arena, width, stack[0].inputs, np.dtype(np.int8) if quantized else DTYPES[dtype])
        for linear, tensor in zip(stack, tensors, strict=True):
            slices = [(rows, next(offsets)) for rows in linear.rows]
            bias = self.vector(f"{linear.name}.bias", linear.outputs) if linear.bias else np.zeros(linear.outputs)
            for index, (rows, offset) in enumerate(slices):
                matrix.bias[offset : offset + len(rows)] = bias[rows.start : rows.stop]
                if isinstance(tensor, _PackedRows) and tensor.matrix.storage == matrix.storage:
                    matrix.copy(offset, tensor.matrix, tensor.slices[index][1], len(rows))
                    continue
                for first, slab in tensor.slabs(PAIR, rows):
                    slab = convert(slab, dtype)
                    matrix.fill(offset + first - rows.start, convert(slab, "float32") if quantized else slab)
            self.packed[f"{linear.name}.weight"] = _PackedRows(_ORIGIN, dtype, tensor.shape, matrix, slices)
        return matrix

    def experts(self, experts: Experts) -> tuple[Matrix, ...]:
        stacks = zip(*(experts.expert(index).stacks for index in range(experts.count)), strict=True)
        return tuple(self.matrix(tuple(itertools.chain(*each))) for each in stacks)

    def vocabulary_matrices(self, spec: ModelSpec) -> dict[Stack, Matrix]:
        """The embedding and the head, where this stage runs them."""
        stored, is_stored_twice = [spec.embedding, spec.head], False
        if spec.tied:
            # Like transformers: a tied pair may be stored under either name, and two that differ stay untied.
            stored = [linear for linear in stored if f"{linear.name}.weight" in self.unread] or stored[:1]
            tensors = [self.tensor(f"{linear.name}.weight", linear.outputs, linear.inputs) for linear in stored]
            if is_stored_twice := len(tensors) == 2 and _equal(*tensors):
                stored.pop()
        self.unread -= {f"{linear.name}.weight" for linear in stored}
        wanted = [(spec.embedding, stored[0])] * spec.looks_up_tokens + [(spec.head, stored[-1])] * spec.stage.is_last
        matrices = {linear: self.matrix((linear,)) for linear in dict.fromkeys(linear for _, linear in wanted)}
        if is_stored_twice and matrices:
            self.packed[f"{spec.head.name}.weight"] = self.packed[f"{spec.embedding.name}.weight"]
        return {(role,): matrices[linear] for role, linear in wanted}


def _equal(first: Readable, second: Readable) -> bool:
    if isinstance(first, _PackedRows):
        return first is second
    pairs = zip(first.slabs(1), second.slabs(1), strict=False)
    return first.dtype == second.dtype and all(np.array_equal(a, b) for (_, a), (_, b) in pairs)


def read_weights(
    source: Source,
    spec: ModelSpec,
    options: LoadOptions,
    check_cancelled: Callable[[], None],
    earlier: PackedWeights | None = None,
) -> PackedWeights:
    try:
        packer = _Packer(source.checkpoint(spec, earlier.tensors if earlier else {}), options, check_cancelled)
        routers = {experts.routing for experts in spec.find(Experts)}  # small, and a close call changes a whole expert
        stacks = [*spec.stacks, *((each.table,) for each in spec.find(LayerEmbeddings))]
        matrices = {stack: packer.matrix(stack, exact=stack in routers) for stack in stacks}
        matrices |= packer.vocabulary_matrices(spec)
        experts = {each: packer.experts(each) for each in spec.find(Experts)}
        parameters = {each: packer.vector(each.name, *each.shape) for each in spec.find(Parameter)}
    except LoadError as error:
        if source.model is None:
            raise
        raise UnsupportedError("fused", f"its modules are not those that its config describes ({error})") from error
    # A tensor inside a block that we did not read is a feature that we would silently leave out.
    prefixes = (f"{spec.head.name}.", *(f"{block.name}." for block in spec.blocks))
    unused = tuple(f"{module}." for block in spec.blocks for module in block.unused)
    within = [name for name in packer.unread if name.startswith(prefixes) and not name.startswith(unused)]
    if strays := [name for name in within if "rotary_emb" not in name]:
        raise UnsupportedError("fused", f"the checkpoint has {min(strays)}, which its config does not account for")
    tables = {rope: rope_table(rope, unwrapped(source.config)) for rope in spec.ropes}
    ropes = {rope: (frequencies.numpy(), scale) for rope, (frequencies, scale) in tables.items()}
    return PackedWeights(matrices, experts, parameters, ropes, packer.packed)
