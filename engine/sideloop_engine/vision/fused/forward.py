"""One tile's way through a tower, as kernel phases."""

from __future__ import annotations

from dataclasses import asdict

from sideloop_kernels.cpu.attention import LayerCache, Span, attend
from sideloop_kernels.cpu.linear import linear
from sideloop_kernels.cpu.matrix import Matrix, row_floats
from sideloop_kernels.cpu.memory import lazy_floats
from sideloop_kernels.cpu.program import KEPT_ROWS, ROWS, ForwardPass, Phase
from sideloop_kernels.cpu.records import records_for
from sideloop_kernels.cpu.rotary import rotate_and_store
from sideloop_kernels.cpu.rowwise import activate, add_and_layer_norm
from sideloop_kernels.cpu.vectors import LANES

from ...families.layers import GELU_TANH
from ...runners.samples import Buffers
from .weights import Array, LayerNorm, TowerWeights

_BLOCK_SIZE = LANES  # a block's keys are then one unbroken panel


class TilePass:
    """Fill `patches`, run each of the `stages` over `forward`, and read `embeddings`. It owns the activations."""

    def __init__(self, weights: TowerWeights, threads: int) -> None:
        grid, heads = weights.grid, weights.heads
        self._rows, self._threads, self._buffers = grid.num_patches, threads, Buffers()
        self._shared: dict[tuple[str, int], Array] = {}
        hidden, num_blocks = heads.count * heads.size, -(-self._rows // _BLOCK_SIZE)
        residual, normed, mixed, delta = (self._activations(use, hidden) for use in ("sum", "normed", "mixed", "delta"))
        cache = LayerCache(lazy_floats(num_blocks, heads.count, 2, heads.size * _BLOCK_SIZE, huge_pages=True))
        no_partials = lazy_floats(0, *heads.partial_shape)  # a tile has enough spans for none to be split

        def norm(owed: Array, own: LayerNorm) -> Phase:
            return add_and_layer_norm(residual, owed, *own, normed)

        patches, owed = self._activations("patches", weights.patches.inputs), weights.positions
        self.stages = [self._multiply(patches, weights.patches, residual)]
        for layer in weights.layers:
            qkv, inner = self._activations("qkv", layer.qkv.width), self._activations("inner", layer.up.width)
            attention = [
                norm(owed, layer.attention_norm),
                *self._multiply(normed, layer.qkv, qkv),
                rotate_and_store(qkv, heads, qkv[:, :0], [], 0, cache),
                *attend(qkv, heads, cache, heads.size**-0.5, None, no_partials, mixed),
                *self._multiply(mixed, layer.output, delta),
            ]
            mlp = [
                norm(delta, layer.mlp_norm),
                *self._multiply(normed, layer.up, inner),
                activate(inner[:, : layer.up.width], None, inner, **asdict(GELU_TANH)),
                *self._multiply(inner, layer.down, delta),
            ]
            self.stages += [attention, mlp]
            owed = delta
        squares, out = normed.reshape(grid.num_tokens, -1), lazy_floats(grid.num_tokens, weights.connector.width)
        self.stages.append(
            [norm(owed, weights.final_norm), *self._multiply(squares, weights.connector, out, KEPT_ROWS)]
        )
        self.patches, self.embeddings = patches[:, : weights.patches.inputs], out[:, : weights.embedding_size]
        self.forward = self._forward(grid.num_tokens, num_blocks, heads.rows_per_span)

    def _activations(self, use: str, width: int) -> Array:
        if (use, width) not in self._shared:
            self._shared[use, width] = lazy_floats(self._rows, row_floats(width), huge_pages=True)
        return self._shared[use, width]

    def _multiply(self, x: Array, matrix: Matrix, out: Array, over: int = ROWS) -> list[Phase]:
        if (key := ("rounded", matrix.depth)) not in self._shared:
            self._shared[key] = records_for(self._rows, matrix.depth)
        return linear(x, matrix, out, self._threads, self._shared[key], over)

    def _forward(self, num_tokens: int, num_blocks: int, rows_per_span: int) -> ForwardPass:
        """The patches are one sequence, in which each sees to the end. The kept rows are the connector's."""
        rows, ints = self._rows, self._buffers.ints
        table = ints(range(num_blocks))
        spans = [Span(row, min(rows_per_span, rows - row), table, table) for row in range(0, rows, rows_per_span)]
        return ForwardPass(
            num_rows=rows,
            num_spans=len(spans),
            num_kept_rows=num_tokens,
            positions=ints(range(rows)),
            blocks=ints([row // _BLOCK_SIZE for row in range(rows)]),
            spans=self._buffers.records(spans),
            horizons=ints([rows - 1] * rows),
        )
