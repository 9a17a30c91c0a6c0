"""A spec's forward pass, as a list of kernel phases."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from sideloop_kernels.cpu.embedding import embed
from sideloop_kernels.cpu.matrix import Matrix, row_floats
from sideloop_kernels.cpu.memory import lazy_floats
from sideloop_kernels.cpu.program import KEPT_ROWS, SAMPLES, Program
from sideloop_kernels.cpu.rotary import angles
from sideloop_kernels.cpu.rowwise import Addend, cap_logits
from sideloop_kernels.cpu.sampling import carry, sample
from sideloop_kernels.cpu.taps import tap

from ...families.spec import LayerEmbeddings, ModelSpec
from ...scheduling.scheduler import SchedulerConfig
from .. import compiling
from ..packed.weights import PackedWeights
from .bodies import Bodies
from .cache import Cache
from .layout import Array, Layout, slices_of


class Step(NamedTuple):
    program: Program
    hidden: Array  # afterwards, the kept rows' final hidden states
    logits: Array  # and the sampled rows' logits
    residual: Array  # a stage's input, and afterwards its output


def build_step(
    spec: ModelSpec,
    weights: PackedWeights[Matrix],
    cache: Cache,
    limits: SchedulerConfig,
    threads: int,
    check_cancelled: Callable[[], None],
    num_choices: int | None = None,
) -> Step:
    """With `num_choices`, it samples among only so many first tokens."""
    layout, width = Layout(spec, weights, limits.max_num_batched_tokens, threads), spec.hidden_size
    residual, delta, normed = (layout.activations(use, width) for use in ("residual", "delta", "normed"))
    logits = lazy_floats(limits.max_logit_rows, row_floats(spec.vocab_size))
    layout.phases.append(carry())
    row_angles = {rope: lazy_floats(layout.rows, rope.size) for rope in spec.ropes}
    layout.phases += [angles(*weights.rope_tables[rope], out) for rope, out in row_angles.items()]
    embedded, scale = residual if spec.stage.is_first else normed, spec.embedding_scale
    if spec.looks_up_tokens:
        layout.phases.append(
            embed(weights.matrices[spec.embedding,][0], embedded, scale, scale if spec.scales_images else 1)
        )
    layer_inputs = _layer_inputs(layout, spec.layer_embeddings, embedded) if spec.layer_embeddings else []

    bodies = Bodies(layout, cache, residual, row_angles, layer_inputs)
    owed = None  # each norm first adds the branch before it
    for layer, block in enumerate(spec.blocks):
        for branch in block.branches:
            layout.norm(residual, branch.norm, normed, owed)
            bodies.branch(branch, normed, delta)
            owed = Addend(delta, branch.residual_scale)
        if block.scale and owed:
            owed = owed._replace(sum_scale=weights.parameters[block.scale].item())
        if owed and spec.stage.of == 1:
            layout.phases.append(tap(residual, owed, width, layer, is_last=block is spec.blocks[-1]))
    if spec.stage.is_last:
        layout.norm(residual, spec.final_norm, normed, owed, KEPT_ROWS)
        _head(layout, spec, residual, normed, logits)
        layout.phases.append(sample(logits, num_choices or spec.vocab_size))
    else:
        layout.norm(residual, None, residual, owed)
    compiling.compile_kernels(check_cancelled, (phase.kernel for phase in layout.phases))
    program = Program(layout.phases, ends_early=spec.stage.is_last)
    return Step(program, normed[:, :width], logits[:, : spec.vocab_size], residual[:, :width])


def _layer_inputs(layout: Layout, spec: LayerEmbeddings, embedded: Array) -> list[Array]:
    stack, looked_up = (spec.projection,), layout.activations("looked up", spec.table.inputs)
    layout.phases.append(embed(layout.weights.matrices[spec.table,][0], looked_up, spec.table_scale))
    # Scaling a norm's input is the same as scaling its epsilon the other way.
    norm = replace(spec.norm, epsilon=spec.norm.epsilon / spec.projection_scale**2)
    inputs = slices_of(stack, layout.project(embedded, stack, "layer inputs"))
    for index, own in enumerate(inputs):
        layout.norm(own, norm, own)
        layout.norm(own[:, : norm.size], None, own, Addend(looked_up[:, index * norm.size :], 1, spec.scale))
    return inputs


def _head(layout: Layout, spec: ModelSpec, residual: Array, normed: Array, logits: Array) -> None:
    if spec.logit_scale != 1:  # the head's inputs are far fewer than its outputs
        normed = layout.activations("scaled", spec.hidden_size)
        norm, scale = spec.final_norm, spec.logit_scale
        layout.norm(
            residual, replace(norm, offset=norm.offset * scale, factor=norm.factor * scale), normed, over=KEPT_ROWS
        )
    layout.multiply(normed, layout.weights.matrices[spec.head,], logits, SAMPLES)
    if spec.logit_cap:
        layout.phases.append(cap_logits(logits, spec.logit_cap))
