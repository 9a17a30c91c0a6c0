"""The Llama forward pass, written as a list of kernel phases."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from sideloop_kernels.cpu.attention import attend
from sideloop_kernels.cpu.linear import embed, linear
from sideloop_kernels.cpu.matrix import whole_pairs
from sideloop_kernels.cpu.memory import lazy_floats
from sideloop_kernels.cpu.program import SAMPLES, Program
from sideloop_kernels.cpu.rotary import angles, rotate_and_store
from sideloop_kernels.cpu.rowwise import add_and_norm, swiglu
from sideloop_kernels.cpu.sampling import sample

from ...scheduler import SchedulerConfig
from .architecture import Architecture
from .weights import Weights


def allocate_cache(model: Architecture, limits: SchedulerConfig) -> NDArray[np.float32]:
    # Blocks come first, so that a short conversation touches one compact stretch of memory.
    heads = model.heads
    return lazy_floats(limits.num_blocks, len(model.windows), heads.kv_count, 2, heads.size * limits.block_size)


def build_program(
    model: Architecture,
    weights: Weights,
    cache: NDArray[np.float32],
    limits: SchedulerConfig,
    context_length: int,
    threads: int,
) -> Program:
    """Allocate the activations, and lay out a step over them."""
    heads, epsilon, rows = model.heads, model.epsilon, limits.max_num_batched_tokens
    residual, delta, normed = (lazy_floats(rows, whole_pairs(model.hidden_size)) for _ in range(3))
    row_angles = lazy_floats(rows, heads.size)
    qkv = lazy_floats(rows, heads.row_width)
    attended = lazy_floats(rows, whole_pairs(heads.count * heads.size))
    gate_up = lazy_floats(rows, 2 * whole_pairs(model.mlp_size))
    gated = lazy_floats(rows, whole_pairs(model.mlp_size))
    logits = lazy_floats(min(rows, limits.max_num_seqs), weights.head.width)

    phases = [embed(weights.embeddings, residual), angles(model.rope_frequencies, model.rope_scale, row_angles)]
    for index, (layer, window) in enumerate(zip(weights.layers, model.windows, strict=True)):
        phases += [
            add_and_norm(residual, delta if index else None, layer.attention_gain, epsilon, normed),
            linear(normed, layer.qkv, qkv, threads),
            rotate_and_store(qkv, heads, row_angles, layer.qk_gains, epsilon, cache[:, index]),
            attend(qkv, heads, cache[:, index], window, context_length, attended),
            linear(attended, layer.attention_out, delta, threads),
            add_and_norm(residual, delta, layer.mlp_gain, epsilon, normed),
            linear(normed, layer.gate_up, gate_up, threads),
            swiglu(gate_up, gated),
            linear(gated, layer.down, delta, threads),
        ]
    phases += [
        add_and_norm(residual, delta, weights.final_gain, epsilon, normed, over=SAMPLES),
        linear(normed, weights.head, logits, threads, over=SAMPLES),
        sample(logits, model.vocab_size),
    ]
    return Program(phases)
