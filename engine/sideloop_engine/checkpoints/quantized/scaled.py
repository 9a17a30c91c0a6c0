"""compressed-tensors, FP8 and MXFP4: rows of weights, and a grid of scales over them."""

from __future__ import annotations

import functools

import numpy as np
from numpy.typing import NDArray

from sideloop_kernels.cpu.codings import Coded, Coding

from ...errors import LoadError
from ..bit_fields import FP4_COUNTS
from ..computed import CodedTensor, ComputedTensor
from ..tensors import Readable
from .integers import groups_of, integer_matrix
from .stored import Array, Stored, read_array, read_floats, unpack_codes

_MXFP4 = Coding(FP4_COUNTS, scale="exponent")


def scaled_matrix(stored: Stored, layer: str, scale_name: str) -> Readable:
    """`scale_name` is that of the grid of scales."""
    scales, is_packed = stored.take(f"{layer}.{scale_name}"), f"{layer}.weight_packed" in stored.rest
    weights = stored.take(f"{layer}.weight_packed" if is_packed else f"{layer}.weight")
    given = stored.rest.pop(f"{layer}.weight_shape", None)
    outputs, inputs = read_array(given).tolist() if given else (weights.shape[0], weights.shape[1] * (1 + is_packed))
    if read_array(weights, 0, 1).dtype.kind != "i":
        return _small_floats(stored, layer, weights, scales, (outputs, inputs))
    bits = 4 if is_packed and weights.shape[1] == -(-inputs // 8) else 8
    if weights.shape != (outputs, -(-inputs * bits // 32) if is_packed else inputs):
        raise LoadError(f"{layer} in {weights.origin} is packed as {weights.shape}, which is neither 4 nor 8 bits.")
    zeros = stored.rest.pop(f"{layer}.weight_zero_point", None)

    def codes(rows: range) -> Array:
        values = read_array(weights, rows.start, rows.stop)
        return unpack_codes(values, bits)[:, :inputs] if is_packed else np.asarray(values.view(np.uint8) ^ 0x80)

    def read_zeros(tensor: Readable) -> Array:
        values = read_array(tensor)
        if values.dtype == np.int8:
            return _spread(stored, values, outputs).astype(np.int16) + (1 << bits - 1)
        return unpack_codes(values.T, bits).T[:outputs]

    return integer_matrix(
        scales,
        (outputs, inputs),
        bits,
        groups_of(stored, f"{layer}.weight_g_idx", inputs, (*scales.shape, 1, 1)[1]),
        codes,
        stored.once(lambda: _spread(stored, read_array(scales), outputs)),
        stored.once(functools.partial(read_zeros, zeros)) if zeros else None,
    )


def _small_floats(stored: Stored, layer: str, weights: Readable, scales: Readable, shape: tuple[int, int]) -> Readable:
    is_fp4, divisor = weights.shape[1] < shape[1], stored.rest.pop(f"{layer}.weight_global_scale", None)
    if is_fp4 and divisor is None:
        return _mxfp4(weights, scales, range(shape[0]), shape[1])
    grid = stored.once(
        lambda: _spread(stored, read_floats(scales) / (read_floats(divisor) if divisor else 1), shape[0])
    )

    def compute(rows: range) -> NDArray[np.float32]:
        if is_fp4:
            values: Array = (
                np.array(FP4_COUNTS, np.float32)[unpack_codes(read_array(weights, rows.start, rows.stop), 4)] / 2
            )
        else:
            values = read_floats(weights, rows.start, rows.stop)
        return np.asarray(values * _spread(stored, grid()[rows.start : rows.stop], shape[1], 1))

    return ComputedTensor(weights.origin, "float32", shape, compute, "NVFP4" if is_fp4 else "FP8")


def mxfp4_experts(stored: Stored, name: str) -> dict[str, Readable]:
    """gpt-oss has all of a layer's in one tensor, with gate and up taking turns."""
    blocks, (module, _, projection) = stored.take(f"{name}_blocks"), name.rpartition(".")
    count, outputs, groups, _ = blocks.shape
    scales, roles = stored.take(f"{name}_scales", count, outputs, groups), projection.split("_")[:-1]
    return {
        f"{module}.{index}.{role}_proj.weight": _mxfp4(
            blocks, scales, range(index * outputs + turn, (index + 1) * outputs, len(roles)), groups * 32
        )
        for index in range(count)
        for turn, role in enumerate(roles)
    }


def _spread(stored: Stored, grid: Array, count: int, axis: int = 0) -> Array:
    """From one for each block along an axis to one for each weight."""
    grid = grid.reshape(len(grid), -1)
    return np.take(grid, np.arange(count) // stored.block_size(count, grid.shape[axis], axis), axis)


def _mxfp4(blocks: Readable, scales: Readable, stored_rows: range, inputs: int) -> Readable:
    def coded(rows: range) -> Coded:
        own = stored_rows[rows.start : rows.stop]

        def read(tensor: Readable, width: int) -> Array:
            content = tensor.read(own[0] * width, (own[-1] + 1 - own[0]) * width)
            return np.frombuffer(content, np.uint8).reshape(-1, width)[:: own.step]

        return Coded(_MXFP4, unpack_codes(read(blocks, inputs // 2), 4), read(scales, inputs // 32))

    return CodedTensor(blocks.origin, "float32", (len(stored_rows), inputs), _MXFP4, coded)
