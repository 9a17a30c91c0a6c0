"""A spec's forward pass, as a list of kernel phases."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sideloop_kernels.cpu.attention import Heads, attend
from sideloop_kernels.cpu.linear import embed, linear
from sideloop_kernels.cpu.lora import adapt
from sideloop_kernels.cpu.matrix import whole_pairs
from sideloop_kernels.cpu.memory import lazy_floats
from sideloop_kernels.cpu.program import KEPT_ROWS, SAMPLES, Program
from sideloop_kernels.cpu.quantize import records_for
from sideloop_kernels.cpu.rotary import angles, rotate_and_store
from sideloop_kernels.cpu.rowwise import add_and_norm, swiglu
from sideloop_kernels.cpu.sampling import carry, sample
from sideloop_kernels.cpu.vectors import LANES

from ...families.spec import Attention, ModelSpec
from ...scheduling.scheduler import SchedulerConfig
from .passes import MAX_PARTIALS
from .weights import PackedWeights, Stack, slice_offsets

Array = NDArray[np.float32]


class Step(NamedTuple):
    program: Program
    hidden: Array  # afterwards, the kept rows' final hidden states
    logits: Array  # and the sampled rows' logits
    residual: Array  # a stage's input, and with `delta * delta_scale` added, its output
    delta: Array
    delta_scale: float


def heads_of(attention: Attention) -> Heads:
    return Heads(attention.heads, attention.kv_heads, attention.head_size)


def adapter_slots(spec: ModelSpec) -> list[tuple[str, range]]:
    """What each record of a packed adapter is for: a linear layer, and one slice of its rows."""
    return [(layer.name, rows) for layer in spec.linears for rows in layer.rows]


def allocate_cache(spec: ModelSpec, limits: SchedulerConfig) -> Array:
    # Blocks come first, so that a short conversation touches one compact stretch of memory.
    return lazy_floats(limits.num_blocks, spec.cached_values_per_token * limits.block_size, huge_pages=True)


class StepBuilder:
    """Allocates the activations, and walks a spec to lay out a step over them."""

    def __init__(
        self, spec: ModelSpec, weights: PackedWeights, cache: Array, limits: SchedulerConfig, threads: int
    ) -> None:
        self._spec, self._weights, self._limits, self._threads = spec, weights, limits, threads
        self._unused_cache, self._rows = cache, limits.max_num_batched_tokens
        self._first_slots = {name: i for i, (name, rows) in enumerate(adapter_slots(spec)) if rows.start == 0}
        self._rounded = records_for(self._rows, max(whole_pairs(layer.inputs) for layer in spec.linears))
        self._buffers: dict[tuple[str, tuple[int, ...]], Array] = {}
        self._phases = [carry()]

    def build(self) -> Step:
        spec, weights, width = self._spec, self._weights, self._spec.hidden_size
        residual, delta, normed = (self._activations(use, width) for use in ("residual", "delta", "normed"))
        logits = lazy_floats(self._limits.max_logit_rows, whole_pairs(spec.vocab_size) + LANES)
        for name, (frequencies, scale) in weights.rope_tables.items():
            self._phases.append(angles(frequencies, scale, self._buffer(name, self._rows, 2 * len(frequencies))))
        if spec.stage.is_first:
            self._phases.append(embed(weights.matrices[spec.embedding,], residual, spec.embedding_scale))
        owed = 0.0  # each norm first adds the branch before it, at this scale
        for branch in spec.branches:
            body, norm = branch.body, branch.norm
            self._phases.append(add_and_norm(residual, delta, owed, weights.gains[norm], norm.epsilon, normed))
            projected = self._activations("projected", slice_offsets(body.projections)[-1])
            mixed = self._activations("mixed", body.output.inputs)
            self._linear(normed, body.projections, projected)
            if isinstance(body, Attention):
                self._attention(body, projected, mixed)
            else:
                self._phases.append(swiglu(projected, whole_pairs(body.output.inputs), mixed))
            self._linear(mixed, (body.output,), delta)
            owed = branch.residual_scale
        if spec.stage.is_last:
            gain, epsilon, scaled = weights.gains[spec.final_norm], spec.final_norm.epsilon, normed
            self._phases.append(add_and_norm(residual, delta, owed, gain, epsilon, normed, KEPT_ROWS))
            if spec.logit_scale != 1:  # the head's inputs are far fewer than its outputs
                gain, scaled = gain * np.float32(spec.logit_scale), self._activations("scaled", width)
                self._phases.append(add_and_norm(residual, delta, 0, gain, epsilon, scaled, KEPT_ROWS))
            self._phases += linear(scaled, weights.matrices[spec.head,], logits, self._threads, self._rounded, SAMPLES)
            self._phases.append(sample(logits, spec.vocab_size))
        hidden, residual, delta = (rows[:, :width] for rows in (normed, residual, delta))
        return Step(Program(self._phases), hidden, logits[:, : spec.vocab_size], residual, delta, owed)

    def _buffer(self, use: str, *shape: int) -> Array:
        """Blocks share one only if its shape is the same, since its padding must stay zero."""
        if (use, shape) not in self._buffers:
            self._buffers[use, shape] = lazy_floats(*shape)
        return self._buffers[use, shape]

    def _activations(self, use: str, width: int) -> Array:
        # An odd number of cache lines, or a tile's rows would crowd into a few of the cache's sets.
        return self._buffer(f"{use} {width}", self._rows, whole_pairs(width) + LANES)

    def _linear(self, x: Array, stack: Stack, out: Array) -> None:
        self._phases += linear(x, self._weights.matrices[stack], out, self._threads, self._rounded)
        self._phases.append(adapt(x, self._first_slots[stack[0].name], slice_offsets(stack)[:-1], out))

    def _attention(self, body: Attention, qkv: Array, out: Array) -> None:
        heads, rope, norms = heads_of(body), body.rope, body.qk_norms
        own, self._unused_cache = np.hsplit(
            self._unused_cache, [2 * heads.kv_count * heads.size * self._limits.block_size]
        )
        cache = own.reshape(len(own), heads.kv_count, 2, -1)
        row_angles = self._buffer(rope.name, self._rows, rope.size) if rope else qkv[:, :0]
        gains = np.stack([self._weights.gains[norm] for norm in norms]) if norms else None
        partials = self._buffer("partials", MAX_PARTIALS, *heads.partial_shape)
        self._phases.append(rotate_and_store(qkv, heads, row_angles, gains, norms[0].epsilon if norms else 0, cache))
        self._phases += attend(qkv, heads, cache, body.scale, body.window, partials, out)
