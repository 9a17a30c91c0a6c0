"""The terms that the torch and the Triton paged attention share.

One layer's cache is a tensor [slots, kv_heads, key_size + value_size], with each key followed by its value.
Position `p` of a sequence lies in slot `table[p // block_size] * block_size + p % block_size`. A slot that was
never written may hold anything, NaN included.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

ROWS_PER_TILE = 64


@dataclass(frozen=True)
class AttentionLayer:
    """What one causal attention layer computes."""

    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    scale: float
    window: int | None = None  # a query sees this many positions, its own included
    chunk: int | None = None  # a query sees nothing before the last multiple of this
    softcap: float | None = None  # scaled scores become softcap * tanh(score / softcap)

    def first_visible(self, position: int) -> int:
        by_window = position + 1 - self.window if self.window else 0
        return max(0, by_window, position - position % self.chunk if self.chunk else 0)


class Rows(NamedTuple):
    """Where each token of a step belongs. The tensors are int64, contiguous and on the cache's device.

    The first `num_decodes` rows are each a sequence's only one. Such a row may be padding, with position 0 and
    slot -1: it reads and writes no cache, and attends to zeros. Tiles cover all the other rows.
    """

    positions: Tensor  # [rows]
    slots: Tensor  # [rows], where each row's key and value go
    table_starts: Tensor  # [rows], where the row's block table begins in `tables`
    tables: Tensor  # every block table, end to end
    tiles: Tensor  # [tiles, 2]: the first row and the count, at most ROWS_PER_TILE, of one sequence's next rows
    num_decodes: int
    block_size: int
