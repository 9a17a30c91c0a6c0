"""The Llama forward pass, written as a list of kernel phases."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sideloop_kernels.cpu.attention import attend
from sideloop_kernels.cpu.linear import embed, linear
from sideloop_kernels.cpu.lora import adapt
from sideloop_kernels.cpu.matrix import whole_pairs
from sideloop_kernels.cpu.memory import lazy_floats
from sideloop_kernels.cpu.program import KEPT_ROWS, SAMPLES, Program
from sideloop_kernels.cpu.rotary import angles, rotate_and_store
from sideloop_kernels.cpu.rowwise import add_and_norm, swiglu
from sideloop_kernels.cpu.sampling import sample

from ...scheduler import SchedulerConfig
from .architecture import Architecture
from .weights import Weights


class Step(NamedTuple):
    program: Program
    hidden: NDArray[np.float32]  # afterwards, the kept rows' final hidden states
    logits: NDArray[np.float32]  # and the sampled rows' logits
    residual: NDArray[np.float32]  # a stage's input, and with `delta` added, its output
    delta: NDArray[np.float32]


def linear_modules(model: Architecture) -> dict[str, tuple[int, int]]:
    """The inputs and outputs of each linear layer, in the order that a step runs them."""
    hidden, queries, keys = (
        model.hidden_size,
        model.heads.count * model.heads.size,
        model.heads.kv_count * model.heads.size,
    )
    attention = {
        "q_proj": (hidden, queries),
        "k_proj": (hidden, keys),
        "v_proj": (hidden, keys),
        "o_proj": (queries, hidden),
    }
    mlp = {
        "gate_proj": (hidden, model.mlp_size),
        "up_proj": (hidden, model.mlp_size),
        "down_proj": (model.mlp_size, hidden),
    }
    return {
        f"model.layers.{index}.{owner}.{name}": shape
        for index in model.layers
        for owner, shapes in (("self_attn", attention), ("mlp", mlp))
        for name, shape in shapes.items()
    }


def allocate_cache(model: Architecture, limits: SchedulerConfig) -> NDArray[np.float32]:
    # Blocks come first, so that a short conversation touches one compact stretch of memory.
    heads = model.heads
    return lazy_floats(limits.num_blocks, len(model.layers), heads.kv_count, 2, heads.size * limits.block_size)


def build_step(
    model: Architecture,
    weights: Weights,
    cache: NDArray[np.float32],
    limits: SchedulerConfig,
    context_length: int,
    threads: int,
) -> Step:
    """Allocate the activations, and lay out a step over them."""
    heads, epsilon, rows = model.heads, model.epsilon, limits.max_num_batched_tokens
    residual, delta, normed = (lazy_floats(rows, whole_pairs(model.hidden_size)) for _ in range(3))
    row_angles = lazy_floats(rows, heads.size)
    qkv = lazy_floats(rows, heads.row_width)
    attended = lazy_floats(rows, whole_pairs(heads.count * heads.size))
    gate_up = lazy_floats(rows, 2 * whole_pairs(model.mlp_size))
    gated = lazy_floats(rows, whole_pairs(model.mlp_size))
    logits = lazy_floats(limits.max_logit_rows, whole_pairs(model.vocab_size))

    phases = [angles(model.rope_frequencies, model.rope_scale, row_angles)]
    if weights.embeddings is not None:
        phases.append(embed(weights.embeddings, residual))
    for index, layer in enumerate(weights.layers):
        window = model.windows[model.layers[index]]
        module = 7 * index
        phases += [
            add_and_norm(residual, delta if index else None, layer.attention_gain, epsilon, normed),
            linear(normed, layer.qkv, qkv, threads),
            adapt(normed, module, [0, heads.key_offset, heads.value_offset], qkv),
            rotate_and_store(qkv, heads, row_angles, layer.qk_gains, epsilon, cache[:, index]),
            attend(qkv, heads, cache[:, index], window, context_length, attended),
            linear(attended, layer.attention_out, delta, threads),
            adapt(attended, module + 3, [0], delta),
            add_and_norm(residual, delta, layer.mlp_gain, epsilon, normed),
            linear(normed, layer.gate_up, gate_up, threads),
            adapt(normed, module + 4, [0, gated.shape[1]], gate_up),
            swiglu(gate_up, gated),
            linear(gated, layer.down, delta, threads),
            adapt(gated, module + 6, [0], delta),
        ]
    if weights.head is not None:
        phases += [
            add_and_norm(residual, delta, weights.final_gain, epsilon, normed, over=KEPT_ROWS),
            linear(normed, weights.head, logits, threads, over=SAMPLES),
            sample(logits, model.vocab_size),
        ]
    width = model.hidden_size
    return Step(
        Program(phases), normed[:, :width], logits[:, : model.vocab_size], residual[:, :width], delta[:, :width]
    )
