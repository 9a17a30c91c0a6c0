"""How `quantization="int4"` spends its bits."""

from __future__ import annotations

from sideloop_kernels.cpu.codings import GROUP, Coding

from ...families.bodies import MLP, Attention, Experts
from ...families.layers import Linear
from ...families.spec import ModelSpec

_LONG_SPAN = 256


def coding_for(linear: Linear, bits: int) -> Coding:
    """Half a bit for each weight goes to scales and offsets, or a whole bit where rows are no multiple of 256."""
    if linear.inputs % _LONG_SPAN:
        return Coding(range(2**bits), GROUP, offset="float16")
    return Coding(range(2**bits), _LONG_SPAN, offset="float16", multipliers=range(64))


def bits_by_slice(spec: ModelSpec) -> dict[tuple[str, int], int]:
    """For a linear layer's name and the index of its slice, where that is more than 4."""
    bits = {(spec.head.name, 0): 6} | {(spec.embedding.name, 0): 6 if spec.tied else 4}
    for attention in spec.find(Attention):
        slices = [(linear.name, index) for linear in attention.projections for index in range(len(linear.slices))]
        bits |= dict.fromkeys(slices[2:], 5)
    experts = [each.expert(index) for each in spec.find(Experts) for index in range(each.count)]
    return bits | {(mlp.output.name, 0): 5 for mlp in [*spec.find(MLP), *experts]}
