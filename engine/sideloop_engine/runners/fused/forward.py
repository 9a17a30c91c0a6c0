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
from sideloop_kernels.cpu.quantize import records_for
from sideloop_kernels.cpu.rotary import angles, rotate_and_store
from sideloop_kernels.cpu.rowwise import add_and_norm, swiglu
from sideloop_kernels.cpu.sampling import carry, sample
from sideloop_kernels.cpu.vectors import LANES

from ...scheduling.scheduler import SchedulerConfig
from .architecture import Architecture
from .passes import MAX_PARTIALS
from .weights import PackedWeights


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
    shape = limits.num_blocks, len(model.layers), heads.kv_count, 2, heads.size * limits.block_size
    return lazy_floats(*shape, huge_pages=True)


def build_step(
    model: Architecture, weights: PackedWeights, cache: NDArray[np.float32], limits: SchedulerConfig, threads: int
) -> Step:
    """Allocate the activations, and lay out a step over them."""
    heads, epsilon, rows = model.heads, model.epsilon, limits.max_num_batched_tokens
    query_size, mlp_size = heads.count * heads.size, whole_pairs(model.mlp_size)

    def activations(width: int) -> NDArray[np.float32]:
        # An odd number of cache lines, or a tile's rows would crowd into a few of the cache's sets.
        return lazy_floats(rows, whole_pairs(width) + LANES)

    residual, delta, normed = (activations(model.hidden_size) for _ in range(3))
    qkv, attended, gate_up, gated = map(activations, (heads.row_width, query_size, 2 * mlp_size, mlp_size))
    rounded = records_for(rows, max(model.hidden_size, query_size, mlp_size))
    row_angles = lazy_floats(rows, heads.size)
    partials = lazy_floats(MAX_PARTIALS, *heads.partial_shape)
    logits = lazy_floats(limits.max_logit_rows, whole_pairs(model.vocab_size) + LANES)

    phases = [carry(), angles(model.rope_frequencies, model.rope_scale, row_angles)]
    if weights.embeddings is not None:
        phases.append(embed(weights.embeddings, residual))
    for index, layer in enumerate(weights.layers):
        window = model.windows[model.layers[index]]
        module = 7 * index
        phases += [
            add_and_norm(residual, delta if index else None, layer.attention_gain, epsilon, normed),
            *linear(normed, layer.qkv, qkv, threads, rounded),
            adapt(normed, module, [0, heads.key_offset, heads.value_offset], qkv),
            rotate_and_store(qkv, heads, row_angles, layer.qk_gains, epsilon, cache[:, index]),
            *attend(qkv, heads, cache[:, index], window, partials, attended),
            *linear(attended, layer.attention_out, delta, threads, rounded),
            adapt(attended, module + 3, [0], delta),
            add_and_norm(residual, delta, layer.mlp_gain, epsilon, normed),
            *linear(normed, layer.gate_up, gate_up, threads, rounded),
            adapt(normed, module + 4, [0, mlp_size], gate_up),
            swiglu(gate_up, mlp_size, gated),
            *linear(gated, layer.down, delta, threads, rounded),
            adapt(gated, module + 6, [0], delta),
        ]
    if weights.head is not None:
        phases += [
            add_and_norm(residual, delta, weights.final_gain, epsilon, normed, over=KEPT_ROWS),
            *linear(normed, weights.head, logits, threads, rounded, over=SAMPLES),
            sample(logits, model.vocab_size),
        ]
    width = model.hidden_size
    return Step(
        Program(phases), normed[:, :width], logits[:, : model.vocab_size], residual[:, :width], delta[:, :width]
    )
