"""From tensors as files and models hold them to the names in a spec."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import torch

from ..checkpoints.experts import split_expert
from ..checkpoints.nesting import language_name
from ..checkpoints.tensors import Readable
from ..errors import LoadError
from .bodies import Experts
from .layers import Linear, Norm
from .spec import ModelSpec

_BASE = "model."


def by_spec_names(spec: ModelSpec, tensors: Mapping[str, Readable]) -> dict[str, Readable]:
    """A tensor that holds all of a layer's experts becomes one for each linear layer of each."""
    modules = {part.name.split(".")[1] for part in spec.find(Linear) + spec.find(Norm) if part.name.startswith(_BASE)}

    def spec_name(name: str) -> str:
        # As in transformers, weights that were saved from `model.model` fit too.
        whole = _BASE + name if name.partition(".")[0] in modules else language_name(name) or name
        return functools.reduce(lambda own, pair: own.replace(*pair), spec.renames, whole)

    named = {spec_name(name): tensor for name, tensor in tensors.items()}
    for experts in spec.find(Experts):
        for position, module in enumerate(("gate_up_proj", "down_proj")):
            for suffix, kind in (("", "weight"), ("_bias", "bias"))[: 1 + experts.bias]:
                if whole := named.pop(name := f"{experts.name}.{module}{suffix}", None):
                    named |= _split(experts, position, kind, name, whole)
    return named


def _split(experts: Experts, position: int, kind: str, name: str, whole: Readable) -> dict[str, Readable]:
    stacks = [experts.expert(index).stacks[position] for index in range(experts.count)]
    shape = (sum(linear.outputs for linear in stacks[0]), stacks[0][0].inputs)[: 1 + (kind == "weight")]
    if whole.shape != (wanted := (experts.count, *(reversed(shape) if experts.transposed else shape))):
        raise LoadError(f"{name} in {whole.origin} has the shape {whole.shape}, and config.json implies {wanted}.")
    return {
        f"{linear.name}.{kind}": part
        for index, stack in enumerate(stacks)
        for linear, part in zip(
            stack, split_expert(whole, index, len(stack), transposed=experts.transposed), strict=True
        )
    }


def stack_experts(spec: ModelSpec, tensors: dict[str, torch.Tensor]) -> None:
    """Undo the splitting, for a transformers model to take the tensors."""
    for experts in spec.find(Experts):
        for position, module in enumerate(("gate_up_proj", "down_proj")):
            stacks = [experts.expert(index).stacks[position] for index in range(experts.count)]
            for suffix, kind in (("", "weight"), ("_bias", "bias"))[: 1 + experts.bias]:
                parts = [[tensors.pop(f"{linear.name}.{kind}") for linear in stack] for stack in stacks]
                if experts.transposed:
                    each = [torch.stack([part.t() for part in own], -1).flatten(-2) for own in parts]
                else:
                    each = [torch.cat(own) for own in parts]
                tensors[f"{experts.name}.{module}{suffix}"] = torch.stack(each)
