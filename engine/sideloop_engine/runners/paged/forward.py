"""A model's step over a paged cache."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sideloop_kernels.paging import AttentionLayer
from sideloop_kernels.portable.attention import TorchAttention

from ...protocol.plan import Chunk, Plan, Sample, Sampling
from .adapters import DecodeKernel
from .packing import Inputs, Packing
from .stock import Outputs, StockModel

Forward = Callable[[Inputs, Sequence[Tensor]], Outputs]  # takes a step, and each layer's cache
StepAttention = Callable[[Tensor, Tensor, Tensor, Tensor, AttentionLayer, Tensor | None], Tensor]


@dataclass(frozen=True)
class CacheLayout:
    attentions: tuple[AttentionLayer, ...]  # one for each call of the attention function, so usually for each layer
    dtype: torch.dtype
    device: torch.device
    block_size: int

    @property
    def bytes_per_token(self) -> int:
        return self.dtype.itemsize * sum(a.kv_heads * (a.key_size + a.value_size) for a in self.attentions)

    def allocate(self, num_blocks: int) -> list[Tensor]:
        """On a CPU, large allocations take memory only as they are written."""
        slots = num_blocks * self.block_size
        whole = torch.empty(slots * self.bytes_per_token // self.dtype.itemsize, dtype=self.dtype, device=self.device)
        layers = whole.split([slots * a.kv_heads * (a.key_size + a.value_size) for a in self.attentions])
        return [layer.view(slots, a.kv_heads, -1) for layer, a in zip(layers, self.attentions, strict=True)]


def torch_attention(inputs: Inputs) -> StepAttention:
    return TorchAttention(inputs.rows, inputs.spans)


@dataclass(frozen=True)
class StockForward:
    model: StockModel
    attentions: tuple[AttentionLayer, ...]
    attention_for: Callable[[Inputs], StepAttention] = torch_attention
    adapter_kernel: DecodeKernel | None = None

    def __call__(self, inputs: Inputs, cache: Sequence[Tensor]) -> Outputs:
        layers, attention = zip(cache, self.attentions, strict=True), self.attention_for(inputs)

        def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Any, keywords: dict[str, Any]) -> Tensor:
            by_row = [tensor[0].transpose(0, 1) for tensor in (queries, keys, values)]
            return attention(by_row[0], by_row[1], by_row[2], *next(layers), keywords.get("s_aux"))

        with self.model.adapters.applying(inputs, self.adapter_kernel):
            return self.model(inputs.tokens, inputs.rope_positions, inputs.wanted, attend)


class Rehearsal:
    """Two sequences that are prefilled in chunks and then decoded, side by side, on a small cache."""

    def __init__(self, layout: CacheLayout, tokens: list[int]) -> None:
        half = len(tokens) // 2
        self._layout, self._blocks = layout, -(-half // layout.block_size)
        self.sequences = tokens[:half], tokens[half:]
        self.ends = (half - 6, half - 2, half - 1, half), (half - 3, half - 2, half - 1, half)

    def allocate(self) -> list[Tensor]:
        return self._layout.allocate(2 * self._blocks)

    def plans(self) -> list[Plan]:
        tables = [range(first, 2 * self._blocks, 2) for first in (1, 0)]
        return [
            [
                Chunk(tokens[(start := (0, *ends)[step]) : ends[step]], start, table, Sample(Sampling()))
                for tokens, ends, table in zip(self.sequences, self.ends, tables, strict=True)
            ]
            for step in range(len(self.ends[0]))
        ]

    def run(self, forward: Forward, cache: Sequence[Tensor] | None = None) -> Tensor:
        """The logits [steps, sequences, vocabulary] at each of `ends`."""
        layout, cache = self._layout, cache or self.allocate()
        steps = [Packing(plan, layout.block_size).upload(layout.device) for plan in self.plans()]
        return torch.stack([forward(inputs, cache).logits for inputs in steps])
