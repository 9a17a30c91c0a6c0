"""Seeded random steps, on which the self-check and the tests compare the kernels with the reference."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import reference
from ..paging import ROWS_PER_TILE, AttentionLayer, Rows


class Case:
    """One step of one layer. Its block tables are shuffled, and every slot that no row may see holds NaN.

    `decodes` are the lengths of the sequences that have one row, with 0 for padding. `prefills` are the length and
    the number of rows of each of the others.
    """

    def __init__(
        self,
        attention: AttentionLayer,
        dtype: torch.dtype,
        device: torch.device | str,
        block_size: int,
        decodes: Sequence[int],
        prefills: Sequence[tuple[int, int]] = (),
    ) -> None:
        self.attention = attention
        self._dtype, self._device = dtype, device
        self._generator = torch.Generator("cpu").manual_seed(0)
        self._histories: list[tuple[int, Tensor]] = []  # each sequence's number of rows, and its cache entries

        sequences = [*((length, 1) for length in decodes), *prefills]
        num_blocks = 1 + sum(math.ceil(length / block_size) for length, _ in sequences)
        tables = (1 + torch.randperm(num_blocks - 1, generator=self._generator, device="cpu")).tolist()
        entry = (attention.kv_heads, attention.key_size + attention.value_size)
        self.cache = torch.full((num_blocks * block_size, *entry), math.nan, dtype=dtype, device=device)

        positions: list[int] = []
        slots: list[int] = []
        table_starts: list[int] = []
        tiles: list[tuple[int, int]] = []
        table_start = 0
        for index, (length, count) in enumerate(sequences):
            history = self.random(length, *entry)
            self._histories.append((count, history))
            places = [tables[table_start + p // block_size] * block_size + p % block_size for p in range(length)]
            oldest = attention.first_visible(max(0, length - count))
            self.cache[self._indices(places[oldest:])] = history[oldest:]
            if index >= len(decodes):
                tiles += [(len(slots) + i, min(ROWS_PER_TILE, count - i)) for i in range(0, count, ROWS_PER_TILE)]
            positions += range(length - count, length) if length else [0]
            slots += places[-count:] if length else [-1]
            table_starts += [table_start] * count
            table_start += math.ceil(length / block_size)

        self.rows = Rows(
            positions=self._indices(positions),
            slots=self._indices(slots),
            table_starts=self._indices(table_starts),
            tables=self._indices(tables),
            tiles=self._indices(tiles).view(-1, 2),
            num_decodes=len(decodes),
            block_size=block_size,
        )
        self.queries = self.random(len(slots), attention.heads, attention.key_size)

    def random(self, *shape: int) -> Tensor:
        drawn = torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")
        return drawn.to(self._device, self._dtype)

    def attended(self, sinks: Tensor | None = None) -> Tensor:
        """What `attend` should return. It is computed in float64, which no setting of torch's precision reaches."""
        attention = self.attention
        results = []
        all_queries = self.queries.cpu().double().split([count for count, _ in self._histories])
        for queries, (_, history) in zip(all_queries, self._histories, strict=True):
            if not len(history):
                results.append(queries.new_zeros(1, attention.heads, attention.value_size))
                continue
            keys, values = history.cpu().double().split([attention.key_size, attention.value_size], dim=-1)
            results.append(
                reference.attend(
                    queries,
                    keys,
                    values,
                    attention.window,
                    scale=attention.scale,
                    chunk=attention.chunk,
                    softcap=attention.softcap,
                    sinks=None if sinks is None else sinks.cpu(),
                )
            )
        return torch.cat(results)

    def _indices(self, numbers: Sequence[object]) -> Tensor:
        return torch.tensor(numbers, dtype=torch.int64, device=self._device)
