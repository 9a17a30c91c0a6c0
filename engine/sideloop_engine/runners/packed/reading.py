"""From a source to its packed weights."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from sideloop_kernels.cpu import rounding

from ...checkpoints.checkpoint import Checkpoint
from ...checkpoints.nesting import quantization_of
from ...checkpoints.tensors import Readable
from ...errors import LoadError, UnsupportedError
from ...families.bodies import Experts
from ...families.layers import Parameter, Stack
from ...families.spec import LayerEmbeddings, ModelSpec
from ...families.wrappers import unwrapped
from ...modules.source import FileSource, Source
from ...protocol.options import LoadOptions
from ...system.progress import cancellable_bar
from .. import compiling
from . import int4
from .packing import Packer
from .ropes import rope_table
from .weights import M, Matrices, PackedRows, PackedWeights, Pieces, gain_of


def _vocabulary_matrices(packer: Packer[M], spec: ModelSpec) -> dict[Stack, Pieces[M]]:
    """The embedding and the head, where this stage runs them."""
    stored, is_stored_twice = [spec.embedding, spec.head], False
    if spec.tied:
        # Like transformers: a tied pair may be stored under either name, and two that differ stay untied.
        stored = [linear for linear in stored if f"{linear.name}.weight" in packer.unread] or stored[:1]
        tensors = [packer.tensor(f"{linear.name}.weight", linear.outputs, linear.inputs) for linear in stored]
        if is_stored_twice := len(tensors) == 2 and _equal(*tensors):
            stored.pop()
    packer.unread -= {f"{linear.name}.weight" for linear in stored}
    wanted = [(spec.embedding, stored[0])] * spec.looks_up_tokens + [(spec.head, stored[-1])] * spec.stage.is_last
    matrices = {linear: packer.matrices([(linear,)]) for linear in dict.fromkeys(linear for _, linear in wanted)}
    if is_stored_twice and matrices:
        packer.packed[f"{spec.head.name}.weight"] = packer.packed[f"{spec.embedding.name}.weight"]
    return {(role,): matrices[linear] for role, linear in wanted}


def _equal(first: Readable, second: Readable) -> bool:
    if isinstance(first, PackedRows):
        return first is second
    pairs = zip(first.slabs(1), second.slabs(1), strict=False)
    return first.dtype == second.dtype and all(np.array_equal(a, b) for (_, a), (_, b) in pairs)


def _expert_matrices(packer: Packer[M], experts: Experts) -> tuple[Pieces[M], ...]:
    return tuple(map(packer.matrices, zip(*(experts.expert(i).stacks for i in range(experts.count)), strict=True)))


@contextlib.contextmanager
def _progress(
    spec: ModelSpec, searches: bool, check_cancelled: Callable[[], None]
) -> Iterator[Callable[[int], object]]:
    if not searches:
        yield lambda _: check_cancelled()
        return
    compiling.compile_kernels(check_cancelled, rounding.KERNELS)
    bar = cancellable_bar(check_cancelled)
    with bar(desc="Rounding to int4", total=spec.num_weights, unit=" weights", unit_scale=True) as shown:
        yield shown.update


def _outdated_roundings(
    spec: ModelSpec, checkpoint: Checkpoint, earlier: PackedWeights[M], parameters: dict[Parameter, NDArray[np.float32]]
) -> list[str]:
    """The int4 matrices that an update leaves alone, although it changes the norm whose gains guided their rounding."""
    before = int4.importances(spec, earlier.gain)
    after = int4.importances(spec, partial(gain_of, parameters))
    names = [f"{layer}.weight" for layer in after if not np.array_equal(after[layer], before[layer])]
    return [name for name in names if name in earlier.tensors and checkpoint.tensors.get(name) is earlier.tensors[name]]


def _unrounded(
    source: FileSource, spec: ModelSpec, names: list[str], check_cancelled: Callable[[], None]
) -> dict[str, Readable]:
    """Only the files still have these tensors as they were."""
    if not names:
        return {}
    assert source.reopen is not None
    try:
        stored = source.reopen(check_cancelled).checkpoint(spec, {}).tensors
    except LoadError as error:
        raise LoadError(
            f"The state dict changes a norm, so int4 must round the layers after it again, such as {names[0]}. {error} "
            "Add those layers' weights to the state dict, or pass the whole model."
        ) from None
    return {name: stored[name] for name in names}


def read_weights(
    source: Source,
    spec: ModelSpec,
    options: LoadOptions,
    check_cancelled: Callable[[], None],
    maker: Matrices[M],
    earlier: PackedWeights[M] | None = None,
) -> PackedWeights[M]:
    try:
        checkpoint = source.checkpoint(spec, earlier.tensors if earlier else {})
        with _progress(spec, options.quantization == "int4" and not earlier, check_cancelled) as advance:
            packer = Packer(checkpoint, spec, options, advance, maker)
            if earlier and options.quantization == "int4" and isinstance(source, FileSource):
                outdated = _outdated_roundings(spec, checkpoint, earlier, packer.parameters)
                checkpoint.tensors.update(_unrounded(source, spec, outdated, check_cancelled))
            routers = {each.routing for each in spec.find(Experts)}  # small, and a close call changes a whole expert
            stacks = [*spec.stacks, *((each.table,) for each in spec.find(LayerEmbeddings))]
            matrices = {stack: packer.matrices([stack], exact=stack in routers) for stack in stacks}
            matrices |= _vocabulary_matrices(packer, spec)
            experts = {each: _expert_matrices(packer, each) for each in spec.find(Experts)}
    except LoadError as error:
        if source.model is None:
            raise
        raise UnsupportedError(
            maker.runner, f"its modules are not those that its config describes ({error})"
        ) from error
    # A tensor inside a block that we did not read is a feature that we would silently leave out.
    prefixes = (f"{spec.head.name}.", *(f"{block.name}." for block in spec.blocks))
    unused = tuple(f"{module}." for block in spec.blocks for module in block.unused)
    strays = [name for name in packer.unread if name.startswith(prefixes) and not name.startswith(unused)]
    if quantization_of(source.config):  # AutoGPTQ gave every layer a bias, if only of zeros
        strays = [name for name in strays if not name.endswith(".bias") or checkpoint.tensors[name].floats().any()]
    if strays := [name for name in strays if "rotary_emb" not in name]:
        raise UnsupportedError(maker.runner, f"the checkpoint has {min(strays)}, which its config does not account for")
    tables = {rope: rope_table(rope, unwrapped(source.config)) for rope in spec.ropes}
    ropes = {rope: (frequencies.numpy(), scale) for rope, (frequencies, scale) in tables.items()}
    return PackedWeights(matrices, experts, packer.parameters, ropes, packer.packed)
