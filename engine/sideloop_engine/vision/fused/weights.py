"""A SigLIP encoder and its connector, in the form that the kernels read."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sideloop_kernels.cpu.attention import Heads
from sideloop_kernels.cpu.matrix import Matrix

Array = NDArray[np.float32]


class Grid(NamedTuple):
    """How a tile is cut. The connector makes one token of each square of `merge` by `merge` patches.

    Attention ignores the order of rows, so each square's patches are consecutive from the start. The pixel shuffle is
    then only another view of the encoder's output.
    """

    side: int  # in patches
    patch_size: int
    merge: int

    @property
    def num_patches(self) -> int:
        return self.side**2

    @property
    def num_tokens(self) -> int:
        return (self.side // self.merge) ** 2

    def in_order(self, patches: Array) -> Array:
        """From [side, side, ...] to a row for each patch."""
        squares = patches.reshape(2 * (self.side // self.merge, self.merge) + patches.shape[2:])
        return squares.swapaxes(1, 2).reshape(self.num_patches, -1)

    def cut(self, tile: Array) -> Array:
        """From [channels, height, width]. Like the convolution, it drops what is left over at the edges."""
        end = self.side * self.patch_size
        patches = tile[:, :end, :end].reshape(-1, self.side, self.patch_size, self.side, self.patch_size)
        return self.in_order(patches.transpose(1, 3, 0, 2, 4))


class LayerNorm(NamedTuple):
    gain: Array
    bias: Array
    epsilon: float


class Layer(NamedTuple):
    attention_norm: LayerNorm
    qkv: Matrix
    output: Matrix
    mlp_norm: LayerNorm
    up: Matrix
    down: Matrix


@dataclass(frozen=True)
class TowerWeights:
    grid: Grid
    heads: Heads
    patches: Matrix
    positions: Array  # a padded row for each patch, with the patches' bias in it
    layers: tuple[Layer, ...]
    final_norm: LayerNorm
    connector: Matrix  # its inputs are a square's rows, with their padding
    embedding_size: int
