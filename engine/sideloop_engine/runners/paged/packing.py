"""Laying a plan's chunks end to end in one row."""

from __future__ import annotations

from array import array
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sideloop_kernels.paging import ROWS_PER_TILE, Rows
from sideloop_kernels.portable.attention import Span

from ...protocol.adapter import Factors
from ...protocol.plan import Chunk, Plan


class PlacedAdapter:
    """An adapter on the device, in float32 as PEFT computes it. `table` is what the Triton kernel reads."""

    def __init__(self, factors: Factors, modules: Mapping[str, object], device: torch.device) -> None:
        self._factors, self._modules, self._device = factors, modules, device
        self._placed: tuple[list[tuple[Tensor, Tensor] | None], Tensor] | None = None

    def placed(self) -> tuple[list[tuple[Tensor, Tensor] | None], Tensor]:
        """For each module, down [rank, inputs] and up [rank, outputs]; and the table."""
        if self._placed is None:
            pairs = [
                (pair[0].to(self._device).contiguous(), pair[1].T.to(self._device).contiguous()) if pair else None
                for pair in map(self._factors.get, self._modules)
            ]
            rows = [(pair[0].data_ptr(), pair[1].data_ptr(), len(pair[0])) if pair else (0, 0, 0) for pair in pairs]
            self._placed = pairs, torch.tensor(rows, dtype=torch.int64, device=self._device)
        return self._placed

    def release(self) -> None:
        self._placed = None


class Inputs(NamedTuple):
    tokens: Tensor  # [rows]
    rope_positions: Tensor  # [rows], the positions that the model is told, which images can shift
    wanted: Tensor  # the rows whose logits are needed; never empty
    rows: Rows
    spans: list[Span]
    adapted: bool  # whether any row may have an adapter
    adapters: list[PlacedAdapter | None]  # each span's
    adapter_tables: Tensor  # for each decode row, the address of its adapter's table, or 0


class Packing:
    """All of a step's integers in one array, so that they reach the device in one copy.

    With `padded_rows`, every chunk must be a single token. The layout then depends on that number alone, as a
    CUDA graph needs, and the block tables, whose length varies, come last.
    """

    def __init__(self, plan: Plan, block_size: int, padded_rows: int = 0, *, adapted: bool = False) -> None:
        self._block_size = block_size
        self._spans: list[Span] = []
        tokens, rope_positions, positions, slots, table_starts, tiles, tables = (array("q") for _ in range(7))
        first_rows = {}
        self._adapters: list[PlacedAdapter | None] = []
        for index, chunk in sorted(enumerate(plan), key=lambda entry: _order(entry[1])):
            first_row, count, table = len(tokens), len(chunk.token_ids), chunk.block_table
            span = range(chunk.first_position, chunk.end_position)
            self._spans.append(Span(first_row, count, chunk.first_position))
            tokens.extend(chunk.token_ids)
            positions.extend(span)
            shift = chunk.image_span.shift if chunk.image_span else 0
            rope_positions.extend(range(span.start + shift, span.stop + shift))
            slots.extend([table[p // block_size] * block_size + p % block_size for p in span])
            table_starts.extend([len(tables)] * count)
            tables.extend(table[: -(-chunk.end_position // block_size)])
            for start in range(0, count if count > 1 else 0, ROWS_PER_TILE):
                tiles.extend([first_row + start, min(ROWS_PER_TILE, count - start)])
            first_rows[index] = first_row
            self._adapters.append(chunk.adapter.packed if chunk.adapter else None)
        wanted = array("q", [first_rows[i] + row for i, chunk in enumerate(plan) for row, _ in chunk.sampled_rows()])
        ends = [(first_rows[i] + len(chunk.token_ids), chunk.pooled_rows) for i, chunk in enumerate(plan)]
        self.pooled = [slice(end - count, end) for end, count in ends if count]
        self.image_spans = [(first_rows[i], chunk.image_span) for i, chunk in enumerate(plan) if chunk.image_span]
        self.rows = [slice(first_rows[i], first_rows[i] + len(chunk.token_ids)) for i, chunk in enumerate(plan)]
        self.num_wanted = len(wanted)
        for values, filler in ((tokens, 0), (rope_positions, 0), (positions, 0), (slots, -1), (table_starts, 0)):
            values.extend([filler] * (padded_rows - len(values)))
        wanted.extend([0] * (max(1, padded_rows) - len(wanted)))
        self._num_decodes = padded_rows or sum(span.num_rows == 1 for span in self._spans)
        self._adapted = adapted or any(self._adapters)
        addresses = array("q", [a.placed()[1].data_ptr() if a else 0 for a in self._adapters[: self._num_decodes]])
        addresses.extend([0] * (padded_rows - len(addresses)))

        self._words = array("q")
        self._parts: list[slice] = []
        for values in (tokens, rope_positions, wanted, positions, slots, table_starts, addresses, tiles):
            self._parts.append(slice(len(self._words), len(self._words) + len(values)))
            self._words += values + array("q", [0] * (len(values) % 2))  # Triton compiles anew for another alignment
        self._parts.append(slice(len(self._words), None))
        self._words += tables

    def upload(self, device: torch.device, buffer: Tensor | None = None) -> Inputs:
        words, on_cuda = staged(self._words, torch.int64, device), device.type == "cuda"
        if buffer is None:
            buffer = words.to(device, non_blocking=on_cuda)
        else:
            buffer[: len(words)].copy_(words, non_blocking=on_cuda)
        tokens, rope_positions, wanted, positions, slots, table_starts, addresses, tiles, tables = (
            buffer[part] for part in self._parts
        )
        rows = Rows(positions, slots, table_starts, tables, tiles.view(-1, 2), self._num_decodes, self._block_size)
        return Inputs(tokens, rope_positions, wanted, rows, self._spans, self._adapted, self._adapters, addresses)


def staged(content: bytearray | array[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A copy from ordinary memory would wait for the GPU."""
    values = torch.frombuffer(content, dtype=dtype)
    return values.pin_memory() if device.type == "cuda" else values


def _order(chunk: Chunk) -> tuple[bool, bytes, int]:
    """Single tokens first, as the kernels need; then by adapter, and longest first, so that neighbours are alike."""
    return len(chunk.token_ids) > 1, chunk.adapter.identity if chunk.adapter else b"", -chunk.first_position


def most_words(rows: int, blocks_per_sequence: int) -> int:
    """The size of a buffer that any padded packing of this many rows fits."""
    return 7 * (rows + 1) + rows * blocks_per_sequence
