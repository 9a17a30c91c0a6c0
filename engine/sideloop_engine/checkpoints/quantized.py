"""AWQ, GPTQ, compressed-tensors and MXFP4 checkpoints: each layer's several tensors become one matrix."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from sideloop_kernels.cpu.codings import Coded, Coding, widen

from ..errors import LoadError
from .bit_fields import FP4_COUNTS, bit_fields
from .computed import CodedTensor, ComputedTensor
from .tensors import DTYPES, Readable

Array = NDArray[Any]
_ARRAY_TYPES = DTYPES | {
    name: np.dtype(kind)
    for names, kind in (("I8 int8", "i1"), ("U8 uint8 F8_E4M3 F8_E8M0", "u1"), ("I32 int32", "i4"), ("I64 int64", "i8"))
    for name in names.split()
}
_SPANS = (128, 64, 32)
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of each of eight outputs, within their word
_MXFP4 = Coding(FP4_COUNTS, scale="exponent")
_FORMATS = ("pack-quantized", "int-quantized", "naive-quantized", "float-quantized", "mixed-precision")
_FORMATS += ("mxfp4-pack-quantized", "nvfp4-pack-quantized")
# Activations and the cache are not rounded as the checkpoint planned, so their scales go unused.
_UNUSED = ("input_scale", "input_zero_point", "input_global_scale", "activation_scale", "q_scale", "k_scale", "v_scale")


def unreadable_setting(settings: Mapping[str, Any]) -> str | None:
    """Of a `quantization_config`."""
    groups = (settings.get("config_groups") or {}).values()
    widths = {(group.get("weights") or {}).get("num_bits", 8) for group in groups if isinstance(group, dict)}
    allowed: dict[str, dict[str, tuple[object, ...]]] = {
        "awq": {"bits": (4,), "version": (None, "gemm", "GEMM"), "format": (None, "gemm")},
        "gptq": {
            "bits": (4, 8),
            "checkpoint_format": (None, "gptq", "gptq_v2"),
            "format": (None, "gptq", "gptq_v2"),
            "pack_dtype": (None, "int32"),
        },
        "compressed-tensors": {"format": _FORMATS, "transform_config": (None, {}), "num_bits": (4, 8)},
        "fp8": {},
        "mxfp4": {},
    }
    given = {**settings, "num_bits": min(widths - {4, 8}, default=8)}
    checks = allowed.get(str(given.get("quant_method")), {"quant_method": ()})
    return next((f"{key}={given.get(key)!r}" for key, known in checks.items() if given.get(key) not in known), None)


def _array(tensor: Readable, first: int = 0, end: int | None = None) -> Array:
    """Some rows, in the stored type."""
    if (dtype := _ARRAY_TYPES.get(tensor.dtype)) is None:
        raise LoadError(f"A quantized layer in {tensor.origin} has the type {tensor.dtype}, which is not supported.")
    rows, *rest = tensor.shape or (1,)
    row_bytes, end = dtype.itemsize * math.prod(rest), rows if end is None else end
    return np.frombuffer(tensor.read(first * row_bytes, (end - first) * row_bytes), dtype).reshape(-1, *rest)


def _floats(tensor: Readable, first: int = 0, end: int | None = None) -> NDArray[np.float32]:
    values = _array(tensor, first, end)
    if tensor.dtype == "F8_E4M3":
        table = torch.arange(256, dtype=torch.uint8, device="cpu").view(torch.float8_e4m3fn).float().numpy()
        return np.asarray(table[values])
    return 2 * widen(values, "exponent") if values.dtype == np.uint8 else widen(values, tensor.dtype)


def _codes(words: Array, bits: int) -> NDArray[np.uint8]:
    """Along the last axis, the lowest first."""
    return bit_fields(words, bits, 1).reshape(*words.shape[:-1], -1)


class _Layers:
    """Takes each quantized layer's tensors out of `rest`."""

    def __init__(self, tensors: Mapping[str, Readable], settings: Mapping[str, Any]) -> None:
        self.rest, self._settings = dict(tensors), settings
        # A slab of rows needs all of most tensors, and the layers are read one after another.
        self._recent = functools.lru_cache(4)(lambda make: make())

    def _once(self, make: Callable[[], Array]) -> Callable[[], Array]:
        return lambda: self._recent(make)

    def _take(self, name: str, *shape: int) -> Readable:
        if (tensor := self.rest.pop(name, None)) is None:
            raise LoadError(f"The checkpoint lacks {name}, which its quantization_config calls for.")
        if shape and tensor.shape != shape:
            raise LoadError(f"{name} in {tensor.origin} has the shape {tensor.shape}, and its layer implies {shape}.")
        return tensor

    def _groups(self, name: str, inputs: int, count: int) -> Array:
        """Each input's."""
        if name in self.rest:
            groups = _array(self._take(name, inputs))
            if groups.min() >= 0 and groups.max() < count:
                return groups
            if groups.max() >= 0:  # all -1 stands for none
                raise LoadError(f"{name} names a group that its layer does not have.")
        even = -(-inputs // count)
        sizes = [size for size in (self._settings.get("group_size"), even) if size and -(-inputs // size) == count]
        return np.arange(inputs) // (sizes[0] if sizes else even)

    def _integers(
        self,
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
            return zeros()[rows.start : rows.stop, columns].astype(np.int16) - middle if zeros else np.int16(0)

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

    def transposed(self, layer: str) -> Readable:
        """AWQ packs eight outputs in a word, and GPTQ several inputs."""
        is_awq, scales = self._settings["quant_method"] == "awq", self._take(f"{layer}.scales")
        (count, outputs), zeros = scales.shape, self._take(f"{layer}.qzeros")
        bits = 8 if zeros.shape == (count, outputs // 4) else 4
        weights = self._take(f"{layer}.qweight")
        inputs = weights.shape[0] * (1 if is_awq else 32 // bits)
        if zeros.shape != (count, outputs * bits // 32) or weights.shape[1] != outputs // (8 if is_awq else 1):
            raise LoadError(f"The qweight, qzeros and scales of {layer} in {scales.origin} do not fit together.")
        words = self._once(lambda: _array(weights))

        def by_output(packed: Array) -> Array:
            fields = _codes(packed, bits)
            return (fields.reshape(len(fields), -1, 8)[..., _AWQ_PLACES].reshape(fields.shape) if is_awq else fields).T

        def codes(rows: range) -> Array:
            if is_awq:
                return by_output(words()[:, rows.start // 8 : -(-rows.stop // 8)])[rows.start % 8 :][: len(rows)]
            return _codes(words()[:, rows.start : rows.stop].T, bits)

        # GPTQ's first format stores each zero less one, and its writers subtract that from whole words.
        is_lowered = not is_awq and "gptq_v2" not in map(self._settings.get, ("checkpoint_format", "format"))
        ones = np.uint32(is_lowered * (0x11111111 if bits == 4 else 0x01010101))
        return self._integers(
            scales,
            (outputs, inputs),
            bits,
            self._groups(f"{layer}.g_idx", inputs, count),
            codes,
            self._once(lambda: _array(scales).T),
            self._once(lambda: by_output(_array(zeros).view(np.uint32) + ones)),
        )

    def scaled(self, layer: str, scale_name: str) -> Readable:
        """As compressed-tensors and FP8 checkpoints have it: rows of weights, and a grid of scales over them."""
        scales, is_packed = self._take(f"{layer}.{scale_name}"), f"{layer}.weight_packed" in self.rest
        weights = self._take(f"{layer}.weight_packed" if is_packed else f"{layer}.weight")
        given = self.rest.pop(f"{layer}.weight_shape", None)
        outputs, inputs = _array(given).tolist() if given else (weights.shape[0], weights.shape[1] * (1 + is_packed))
        if _ARRAY_TYPES.get(weights.dtype, np.dtype(np.uint8)).kind != "i":
            return self._small_floats(layer, weights, scales, (outputs, inputs))
        bits = 4 if is_packed and weights.shape[1] == -(-inputs // 8) else 8
        if weights.shape != (outputs, -(-inputs * bits // 32) if is_packed else inputs):
            raise LoadError(f"{layer} in {weights.origin} is packed as {weights.shape}, which is neither 4 nor 8 bits.")
        zeros = self.rest.pop(f"{layer}.weight_zero_point", None)

        def codes(rows: range) -> Array:
            stored = _array(weights, rows.start, rows.stop)
            return _codes(stored, bits)[:, :inputs] if is_packed else stored.view(np.uint8) ^ 0x80

        def read_zeros(tensor: Readable) -> Array:
            stored = _array(tensor)
            if stored.dtype == np.int8:
                return _by_row(stored, outputs).astype(np.int16) + 2 ** (bits - 1)
            return _codes(stored.T, bits).T[:outputs]

        return self._integers(
            scales,
            (outputs, inputs),
            bits,
            self._groups(f"{layer}.weight_g_idx", inputs, (*scales.shape, 1, 1)[1]),
            codes,
            self._once(lambda: _by_row(_array(scales), outputs)),
            self._once(functools.partial(read_zeros, zeros)) if zeros else None,
        )

    def _small_floats(self, layer: str, weights: Readable, scales: Readable, shape: tuple[int, int]) -> Readable:
        is_fp4, divisor = weights.shape[1] < shape[1], self.rest.pop(f"{layer}.weight_global_scale", None)
        if is_fp4 and divisor is None:
            return _mxfp4(weights, scales, range(shape[0]), shape[1])
        grid = self._once(lambda: _by_row(_floats(scales) / (_floats(divisor) if divisor else 1), shape[0]))

        def compute(rows: range) -> NDArray[np.float32]:
            if is_fp4:
                values = np.array(FP4_COUNTS, np.float32)[_codes(_array(weights, rows.start, rows.stop), 4)] / 2
            else:
                values = _floats(weights, rows.start, rows.stop)
            return np.asarray(values * _by_row(grid()[rows.start : rows.stop].T, shape[1]).T)

        return ComputedTensor(weights.origin, "float32", shape, compute, "NVFP4" if is_fp4 else "FP8")

    def experts(self, name: str) -> dict[str, Readable]:
        """gpt-oss has all of a layer's in one tensor, with gate and up taking turns."""
        blocks, (module, _, projection) = self._take(f"{name}_blocks"), name.rpartition(".")
        count, outputs, groups, _ = blocks.shape
        scales, roles = self._take(f"{name}_scales", count, outputs, groups), projection.split("_")[:-1]
        return {
            f"{module}.{index}.{role}_proj.weight": _mxfp4(
                blocks, scales, range(index * outputs + turn, (index + 1) * outputs, len(roles)), groups * 32
            )
            for index in range(count)
            for turn, role in enumerate(roles)
        }


def _by_row(grid: Array, count: int) -> Array:
    """Each row of a grid of scales serves a block of rows. Where they do not divide, blocks are a power of two."""
    grid = grid.reshape(len(grid), -1)
    block = count // len(grid) if count % len(grid) == 0 else 2 ** math.ceil(math.log2(count / len(grid)))
    return grid if block == 1 else np.repeat(grid, block, axis=0)[:count]


def _mxfp4(blocks: Readable, scales: Readable, stored_rows: range, inputs: int) -> Readable:
    def coded(rows: range) -> Coded:
        own = stored_rows[rows.start : rows.stop]

        def read(tensor: Readable, width: int) -> Array:
            content = tensor.read(own[0] * width, (own[-1] + 1 - own[0]) * width)
            return np.frombuffer(content, np.uint8).reshape(-1, width)[:: own.step]

        return Coded(_MXFP4, _codes(read(blocks, inputs // 2), 4), read(scales, inputs // 32))

    return CodedTensor(blocks.origin, "float32", (len(stored_rows), inputs), _MXFP4, coded)


def join_quantized(tensors: Mapping[str, Readable], settings: Mapping[str, Any] | None) -> Mapping[str, Readable]:
    """`settings` are the `quantization_config`. Layers that were left as floats stay as they are."""
    if not settings:
        return tensors
    layers, joined = _Layers(tensors, settings), {}
    for name, tensor in tensors.items():
        layer, _, last = name.rpartition(".")
        try:
            if last == "qweight":
                joined[f"{layer}.weight"] = layers.transposed(layer)
            elif last in ("weight_scale", "weight_scale_inv"):
                joined[f"{layer}.weight"] = layers.scaled(layer, last)
            elif last.endswith("proj_blocks"):
                joined |= layers.experts(name.removesuffix("_blocks"))
            elif last in _UNUSED:
                del layers.rest[name]
        except (ValueError, IndexError, ZeroDivisionError) as error:
            raise LoadError(f"The tensors of {layer} in {tensor.origin} do not fit together ({error}).") from error
    return layers.rest | joined
