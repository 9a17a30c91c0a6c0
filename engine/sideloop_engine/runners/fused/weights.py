"""Packing a checkpoint for the kernels, a slab at a time so that it is never in memory twice."""

from __future__ import annotations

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
from ...modules.source import Source
from ...protocol.options import LoadOptions
from .architecture import Architecture

_ORIGIN = "the loaded model"


@dataclass(frozen=True)
class Layer:
    attention_gain: NDArray[np.float32]
    qkv: Matrix
    qk_gains: NDArray[np.float32] | None
    attention_out: Matrix
    mlp_gain: NDArray[np.float32]
    gate_up: Matrix
    down: Matrix


@dataclass(frozen=True)
class PackedWeights:
    embeddings: Matrix | None  # for the first stage
    layers: list[Layer]
    final_gain: NDArray[np.float32]
    head: Matrix | None  # for the last; the same object as `embeddings` when they are tied
    num_bytes: int
    storages: frozenset[int]
    tensors: dict[str, Readable]  # the checkpoint as it was packed, for an update to take what it leaves alone


@dataclass(frozen=True, eq=False)
class _PackedRows(Readable):
    """One module's part of a matrix. In int8 it can be copied, but not read."""

    matrix: Matrix
    first: int

    def read(self, start: int, length: int) -> NDArray[np.uint8]:
        row_bytes = self.shape[1] * DTYPES[self.dtype].itemsize
        rows = self.matrix.rows(self.first + start // row_bytes, self.first + -(-(start + length) // row_bytes))
        return rows.reshape(-1).view(np.uint8)[start % row_bytes :][:length]


class _Packer:
    def __init__(
        self, checkpoint: Checkpoint, model: Architecture, options: LoadOptions, check_cancelled: Callable[[], None]
    ):
        self._checkpoint, self._model, self._check_cancelled = checkpoint, model, check_cancelled
        self._dtype, self._quantized = options.dtype, options.quantization == "int8"
        self.storages: set[int] = set()
        self._arena = Arena()
        self.unread = set(checkpoint.tensors)
        self.packed: dict[str, Readable] = {}
        self.num_bytes = 0

    def tensor(self, name: str, *shape: int) -> Readable:
        self._check_cancelled()
        self.unread.discard(name)
        return self._checkpoint.get(name, *shape)

    def vector(self, name: str, size: int) -> NDArray[np.float32]:
        values = self.tensor(name, size).floats()
        self.packed[name] = HeldTensor.of(_ORIGIN, torch.from_numpy(values))
        return values if self._dtype == "auto" else convert(convert(values, self._dtype), "float32")

    def matrix(self, inputs: int, outputs: dict[str, int]) -> Matrix:
        """Stack the named modules, each starting on a pair of panels."""
        tensors = {module: self.tensor(f"{module}.weight", size, inputs) for module, size in outputs.items()}
        stored = {tensor.dtype for tensor in tensors.values()}
        dtype = self._dtype
        if dtype in ("auto", "float32"):  # the kernels widen to float32 as they read, exactly
            dtype = stored.pop() if len(stored) == 1 else "float32"
        packed = np.dtype(np.int8) if self._quantized else DTYPES[dtype]
        matrix = Matrix(self._arena, sum(map(whole_pairs, outputs.values())), inputs, packed)
        offset = 0
        for module, size in outputs.items():
            if isinstance(tensor := tensors[module], _PackedRows) and tensor.matrix.storage == matrix.storage:
                matrix.copy(offset, tensor.matrix, tensor.first, size)
            else:
                for first, slab in tensor.slabs(PAIR):
                    rows = convert(slab, dtype)
                    matrix.fill(offset + first, convert(rows, "float32") if self._quantized else rows)
            self.packed[f"{module}.weight"] = _PackedRows(_ORIGIN, dtype, tensor.shape, matrix, offset)
            if module.rpartition(".")[2] in self._model.biased:
                matrix.bias[offset : offset + size] = self.vector(f"{module}.bias", size)
            offset += whole_pairs(size)
        self.num_bytes += matrix.panels.nbytes
        self.storages.add(matrix.storage)
        return matrix

    def layer(self, prefix: str) -> Layer:
        model, heads, attention, mlp = self._model, self._model.heads, f"{prefix}.self_attn", f"{prefix}.mlp"
        hidden, query_size, kv_size = model.hidden_size, heads.count * heads.size, heads.kv_count * heads.size
        qk_norms = (f"{attention}.q_norm.weight", f"{attention}.k_norm.weight")
        qkv = {f"{attention}.q_proj": query_size, f"{attention}.k_proj": kv_size, f"{attention}.v_proj": kv_size}
        return Layer(
            attention_gain=self.vector(f"{prefix}.input_layernorm.weight", hidden),
            qkv=self.matrix(hidden, qkv),
            qk_gains=np.stack([self.vector(name, heads.size) for name in qk_norms]) if model.has_qk_norm else None,
            attention_out=self.matrix(query_size, {f"{attention}.o_proj": hidden}),
            mlp_gain=self.vector(f"{prefix}.post_attention_layernorm.weight", hidden),
            gate_up=self.matrix(hidden, {f"{mlp}.gate_proj": model.mlp_size, f"{mlp}.up_proj": model.mlp_size}),
            down=self.matrix(model.mlp_size, {f"{mlp}.down_proj": hidden}),
        )

    def vocabulary_matrices(self) -> tuple[Matrix | None, Matrix | None]:
        """The embeddings and the output head."""
        model, modules, is_stored_twice = self._model, ["model.embed_tokens", "lm_head"], False
        if model.tied_embeddings:
            # Like transformers: a tied pair may be stored under either name, and two that differ stay untied.
            modules = [name for name in modules if f"{name}.weight" in self.unread] or modules[:1]
            tensors = [self.tensor(f"{name}.weight", model.vocab_size, model.hidden_size) for name in modules]
            if is_stored_twice := len(tensors) == 2 and _equal(*tensors):
                modules.pop()
        self.unread -= {f"{name}.weight" for name in modules}
        wanted = [modules[0] if model.stage.is_first else None, modules[-1] if model.stage.is_last else None]
        matrices = {name: self.matrix(model.hidden_size, {name: model.vocab_size}) for name in set(wanted) if name}
        if is_stored_twice and matrices:
            self.packed["lm_head.weight"] = self.packed["model.embed_tokens.weight"]
        return matrices.get(wanted[0] or ""), matrices.get(wanted[1] or "")


def _equal(first: Readable, second: Readable) -> bool:
    if isinstance(first, _PackedRows):
        return first is second
    pairs = zip(first.slabs(1), second.slabs(1), strict=False)
    return first.dtype == second.dtype and all(np.array_equal(a, b) for (_, a), (_, b) in pairs)


def read_weights(
    source: Source,
    model: Architecture,
    options: LoadOptions,
    check_cancelled: Callable[[], None],
    earlier: PackedWeights | None = None,
) -> PackedWeights:
    try:
        return _pack(source.checkpoint(earlier.tensors if earlier else {}), model, options, check_cancelled)
    except LoadError as error:
        if source.model is None:
            raise
        raise UnsupportedError("fused", f"its modules are not those that its config describes ({error})") from error


def _pack(
    checkpoint: Checkpoint, model: Architecture, options: LoadOptions, check_cancelled: Callable[[], None]
) -> PackedWeights:
    packer = _Packer(checkpoint, model, options, check_cancelled)
    layers = [packer.layer(f"model.layers.{index}") for index in model.layers]
    embeddings, head = packer.vocabulary_matrices()
    final_gain = packer.vector("model.norm.weight", model.hidden_size)
    # A tensor inside a layer that we did not read is a feature that we would silently leave out.
    prefixes = ("lm_head.", *(f"model.layers.{index}." for index in model.layers))
    if strays := [name for name in packer.unread if name.startswith(prefixes) and "rotary_emb" not in name]:
        raise LoadError(f"The checkpoint has {min(strays)}, which its config.json does not account for.")
    return PackedWeights(
        embeddings, layers, final_gain, head, packer.num_bytes, frozenset(packer.storages), packer.packed
    )
