"""A GGUF file's tensors under the names in a spec, with the converter's rearrangements undone."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from ..checkpoints.computed import JoinedTensor
from ..checkpoints.gguf.header import Entry, GgufFile
from ..checkpoints.gguf.tensors import Places, matrix_of
from ..checkpoints.tensors import HeldTensor, Readable
from ..errors import LoadError
from .bodies import DeltaNet, Experts
from .layers import Linear, Norm, Parameter, Stack
from .spec import LayerEmbeddings, ModelSpec

_PAIRED_ROTATION = ("llama", "mistral3", "smollm3", "granite", "granitemoe")  # each value is beside its partner
# By a module's name within its block, where the gguf package's map does not say. Several follow each other.
_OWN_NAMES = {
    "shared_mlp.input_linear": ("ffn_gate", "ffn_up"),
    "shared_mlp.output_linear": ("ffn_down",),
    "linear_attn.dt_bias": ("ssm_dt.bias",),
    "self_attn.sinks": ("attn_sinks.weight",),
    "layer_scalar": ("layer_output_scale.weight",),
    "router.scale": ("ffn_gate_inp.scale",),
    "router.per_expert_scale": ("ffn_down_exps.scale",),
}


def _block_of(name: str) -> str:
    return f"blk.{name.split('.')[2]}"


def _tiled_heads(net: DeltaNet, size: int, first: int = 0) -> Places:
    """Where each value lies in the file, which has every key head's first value head before any second."""
    places = np.arange(net.value_heads * size).reshape(-1, net.key_heads, size).transpose(1, 0, 2)
    return np.concatenate([np.arange(first), first + places.reshape(-1)])


class _Namer:
    def __init__(self, file: GgufFile, spec: ModelSpec) -> None:
        import gguf

        architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == file.architecture)
        self._file, self._map = file, gguf.get_tensor_name_map(architecture, len(spec.blocks))
        self.unread, self.named = set(file.entries), dict[str, Readable]()
        # By a linear layer's or a parameter's name. They are worked out only once the shapes are known to be right.
        self._rows: dict[str, Callable[[], Places]] = {}
        self._columns: dict[str, Callable[[], Places]] = {}
        for attention in spec.attentions if file.architecture in _PAIRED_ROTATION else ():
            for linear in attention.projections[:2]:
                self._pair_up(linear, attention.head_size)
        for net in spec.find(DeltaNet):
            if net.key_heads != net.value_heads:
                self._tile(net)

    def _pair_up(self, linear: Linear, size: int) -> None:
        self._rows[linear.name] = lambda: np.arange(linear.outputs).reshape(-1, size // 2, 2).swapaxes(1, 2).reshape(-1)

    def _tile(self, net: DeltaNet) -> None:
        qkv, gates, *by_head = net.projections
        for name in (qkv.name, net.taps.name):
            self._rows[name] = lambda: _tiled_heads(net, net.value_size, 2 * net.key_heads * net.key_size)
        self._rows[gates.name] = self._columns[net.output.name] = lambda: _tiled_heads(net, net.value_size)
        for name in (*(linear.name for linear in by_head), net.log_rates.name, net.decay_biases.name):
            self._rows[name] = lambda: _tiled_heads(net, 1)

    def _stored_names(self, name: str, suffix: str = "") -> list[str]:
        if own_names := _OWN_NAMES.get(name.split(".", 3)[-1]):
            return [f"{_block_of(name)}.{own}{suffix}" for own in own_names]
        return [self._map.get_name(name + suffix, try_suffixes=(".weight", ".bias")) or name + suffix]

    def _entry(self, name: str, *shape: int) -> Entry:
        if (entry := self._file.entries.get(name)) is None:
            raise LoadError(f"{self._file.path} lacks the tensor {name}, which its settings call for.")
        if [size for size in entry.shape if size != 1] != [size for size in shape if size != 1]:
            raise LoadError(f"{name} in {entry.path} has the shape {entry.shape}, and its settings imply {shape}.")
        self.unread.discard(name)
        return entry

    def _floats(self, name: str, *shape: int) -> NDArray[np.float32]:
        entry = self._entry(name, *shape)
        return matrix_of(entry, range(entry.num_rows)).floats().reshape(shape)

    def _hold(self, name: str, values: NDArray[np.float32], like: str) -> None:
        values = values[self._rows[like]()] if like in self._rows else values
        self.named[name] = HeldTensor.of(str(self._file.path), torch.from_numpy(values))

    def parameter(
        self, parameter: Parameter, restore: Callable[[NDArray[np.float32]], NDArray[np.float32]] | None
    ) -> None:
        values = self._floats(self._stored_names(parameter.name)[0], *parameter.shape)
        self._hold(parameter.name, restore(values) if restore else values, parameter.name)

    def linear(self, linear: Linear, stored_name: str | None = None, first: int = 0, outputs: int = 0) -> None:
        """It may be some rows of a tensor with more `outputs`."""
        names = [f"{stored_name}.weight"] if stored_name else self._stored_names(linear.name, ".weight")
        count, parts = linear.outputs // len(names), []
        for name in names:
            entry = self._entry(name, outputs or count, linear.inputs)
            rows = first + self._rows[linear.name]() if linear.name in self._rows else range(first, first + count)
            parts.append(matrix_of(entry, rows, self._columns[linear.name]() if linear.name in self._columns else None))
        self.named[f"{linear.name}.weight"] = JoinedTensor.of(parts)
        if linear.bias:
            bias = self._floats(names[0].replace(".weight", ".bias"), outputs or count)
            self._hold(f"{linear.name}.bias", bias[first : first + count], linear.name)

    def together(self, linears: Stack, stored_name: str) -> None:
        """If the file has them as one tensor."""
        first, outputs = 0, sum(linear.outputs for linear in linears)
        for linear in linears if f"{stored_name}.weight" in self._file.entries else ():
            self.linear(linear, stored_name, first, outputs)
            first += linear.outputs

    def experts(self, experts: Experts) -> None:
        block, (projections, (down,)) = _block_of(experts.name), experts.expert(0).stacks
        is_joined = f"{block}.ffn_gate_up_exps.weight" in self._file.entries
        for role, linear in zip(("gate", "up", "down"), (*projections, down), strict=True):
            parts = 2 if is_joined and linear is not down else 1
            name, count = f"{block}.ffn_{'gate_up' if parts == 2 else role}_exps", linear.outputs
            entry = self._entry(f"{name}.weight", experts.count, parts * count, linear.inputs)
            biases = self._floats(f"{name}.bias", experts.count, parts * count).reshape(-1) if experts.bias else None
            for index in range(experts.count):
                own, first = (
                    f"{experts.name}.{index}.{role}_proj",
                    (index * parts + (role == "up") * (parts - 1)) * count,
                )
                self.named[f"{own}.weight"] = matrix_of(entry, range(first, first + count))
                if biases is not None:
                    self._hold(f"{own}.bias", biases[first : first + count], own)


def name_tensors(file: GgufFile, spec: ModelSpec) -> dict[str, Readable]:
    namer = _Namer(file, spec)
    for attention in spec.attentions:
        namer.together(attention.projections, f"{_block_of(attention.name)}.attn_qkv")
    for net in spec.find(DeltaNet):
        namer.together(net.projections[:2], f"{_block_of(net.output.name)}.attn_qkv_gate")
        namer.together(net.projections[2:], f"{_block_of(net.output.name)}.ssm_beta_alpha")
    for experts in spec.find(Experts):
        namer.experts(experts)
        namer.linear(experts.router, f"{_block_of(experts.name)}.ffn_gate_inp")
    tables = [spec.embedding, *[spec.head] * (not spec.tied), *(each.table for each in spec.find(LayerEmbeddings))]
    for linear in (*tables, *spec.linears):
        if f"{linear.name}.weight" not in namer.named:
            namer.linear(linear)
    restorers: dict[Parameter | None, Callable[[NDArray[np.float32]], NDArray[np.float32]]]
    restorers = {norm.weight: lambda gain: gain - 1 for norm in spec.find(Norm) if norm.offset}
    restorers |= {net.log_rates: lambda rates: np.log(-rates) for net in spec.find(DeltaNet)}
    for parameter in spec.find(Parameter):
        namer.parameter(parameter, restorers.get(parameter))
    _check_all_read(file, spec, namer.unread)
    return namer.named


def _check_all_read(file: GgufFile, spec: ModelSpec, unread: set[str]) -> None:
    """Blocks past the last only predict further tokens, and those that share keys may still have their own."""
    unused = ["rope_f", *(f"{_block_of(a.name)}.attn_{x}" for a in spec.attentions if a.shares for x in "kv")]
    extra_blocks = min(file.settings.get(f"{file.architecture}.nextn_predict_layers", 0), len(unread))
    unused += [f"blk.{len(spec.blocks) + index}." for index in range(extra_blocks)]
    if strays := [name for name in unread if not name.startswith(tuple(unused))]:
        raise LoadError(f"{file.path} has the tensor {min(strays)}, which sideloop's {file.architecture} does not use.")
