"""One description of a model, with no tensors. A `name` is a module's path, which its tensors' names begin with."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ..protocol.checks import brief
from ..protocol.stage import WHOLE, Stage
from .lengths import Lengths


@dataclass(frozen=True)
class Linear:
    """Its name is also its LoRA target."""

    name: str
    inputs: int
    slices: tuple[int, ...]  # of its outputs: several where one tensor holds, say, both gate and up
    bias: bool = False

    @property
    def outputs(self) -> int:
        return sum(self.slices)

    @property
    def rows(self) -> list[range]:
        """Each slice's, in the tensor."""
        return list(itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(self.slices)])))


@dataclass(frozen=True)
class Norm:
    """An RMS norm."""

    name: str
    size: int
    epsilon: float


@dataclass(frozen=True)
class Rope:
    name: str
    size: int
    kind: str
    settings: tuple[tuple[str, Any], ...]  # the rest of transformers' `rope_parameters`


@dataclass(frozen=True)
class Attention:
    name: str
    projections: tuple[Linear, ...]  # their slices are the queries, the keys and the values
    output: Linear
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int | None
    rope: Rope | None
    qk_norms: tuple[Norm, ...]  # none, or one for each head's queries and one for its keys


@dataclass(frozen=True)
class MLP:
    """output(silu(gate) * up)"""

    projections: tuple[Linear, ...]  # their slices are the gate and up
    output: Linear


@dataclass(frozen=True)
class Branch:
    """x += residual_scale * body(norm(x))"""

    norm: Norm
    body: Attention | MLP
    residual_scale: float = 1.0


@dataclass(frozen=True)
class Block:
    name: str
    branches: tuple[Branch, ...]


@dataclass(frozen=True)
class ModelSpec:
    blocks: tuple[Block, ...]
    embedding: Linear  # shaped like the head, and read a row at a time
    final_norm: Norm
    head: Linear
    lengths: Lengths
    tied: bool = dataclasses.field(compare=False)  # the head is the embedding. That changes no kernel and no cache
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    stage: Stage = WHOLE  # only the first runs the embedding, and only the last the head

    @property
    def vocab_size(self) -> int:
        return self.head.outputs

    @property
    def hidden_size(self) -> int:
        return self.head.inputs

    @property
    def branches(self) -> list[Branch]:
        return [branch for block in self.blocks for branch in block.branches]

    @property
    def attentions(self) -> list[Attention]:
        return [branch.body for branch in self.branches if isinstance(branch.body, Attention)]

    @property
    def linears(self) -> list[Linear]:
        """Those within the blocks, in the order that they run."""
        return [linear for branch in self.branches for linear in (*branch.body.projections, branch.body.output)]

    @property
    def norms(self) -> list[Norm]:
        within = [norm for attention in self.attentions for norm in attention.qk_norms]
        return [*(branch.norm for branch in self.branches), *within, self.final_norm]

    @property
    def cached_values_per_token(self) -> int:
        return sum(2 * attention.kv_heads * attention.head_size for attention in self.attentions)

    def cut(self, stage: Stage) -> ModelSpec:
        """With one stage's blocks alone."""
        own = stage.layers(
            len(self.blocks), count_weights([self.head]) * len(self.blocks) / count_weights(self.linears)
        )
        return dataclasses.replace(self, blocks=self.blocks[own.start : own.stop], stage=stage)


def count_weights(linears: Iterable[Linear]) -> int:
    return sum(linear.inputs * linear.outputs for linear in linears)


def difference(old: Any, new: Any, name: str = "the model") -> str:
    """The first place at which two unequal specs, or parts of them, differ."""
    if dataclasses.is_dataclass(old) and type(old) is type(new):
        changed = [f.name for f in dataclasses.fields(old) if f.compare and vars(old)[f.name] != vars(new)[f.name]]
        field = min(changed, key=lambda name: not isinstance(vars(old)[name], int))  # a count explains the shapes
        return difference(vars(old)[field], vars(new)[field], f"the {field} of {getattr(old, 'name', name)}")
    if isinstance(old, tuple) and old and dataclasses.is_dataclass(old[0]):
        if len(old) != len(new):
            return f"{name} number {len(new)}, and numbered {len(old)}"
        return next(difference(a, b, name) for a, b in zip(old, new, strict=True) if a != b)
    return f"{name} is {brief(new)}, and was {brief(old)}"
