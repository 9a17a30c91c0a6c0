"""How `quantization="int4"` spends its bits."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from sideloop_kernels.cpu.codings import GROUP, Coding

from ...families.bodies import MLP, Attention, Branch, Experts, Projected
from ...families.layers import Linear, Norm
from ...families.spec import ModelSpec

_LONG_SPAN = 256
_LEAST_IMPORTANCE = 0.02  # of the mean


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


def importances(spec: ModelSpec, gain: Callable[[Norm], NDArray[np.float32]]) -> dict[str, NDArray[np.float32]]:
    """For layers that follow a norm. Its gains say which inputs are large, with no text to calibrate on."""
    readers: list[tuple[Norm | None, list[Linear]]] = [(spec.final_norm, [spec.head, *[spec.embedding] * spec.tied])]
    for branch in spec.find(Branch):
        bodies: list[object] = [body := branch.body]
        if isinstance(body, Experts):
            bodies = [*map(body.expert, range(body.count)), *(body.shared or ())]
        readers += [(branch.norm, list(own.projections)) for own in bodies if isinstance(own, Projected)]
    squares = {norm: gain(norm) ** 2 for norm in {norm for norm, _ in readers} if norm}
    weights = {norm: own / np.float32(own.mean() or 1) + np.float32(_LEAST_IMPORTANCE) for norm, own in squares.items()}
    return {linear.name: weights[norm] for norm, linears in readers if norm for linear in linears}
