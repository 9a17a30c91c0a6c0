"""One description of a model, with no tensors."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from ..protocol.checks import brief
from ..protocol.plan import Routing
from ..protocol.stage import WHOLE, Stage
from .bodies import Attention, Branch, DeltaNet, Experts, Projected, ShortConv
from .layers import Linear, Norm, Parameter, Rope, Stack, count_weights
from .lengths import Lengths

Part = TypeVar("Part")


@dataclass(frozen=True)
class Block:
    name: str
    branches: tuple[Branch, ...]
    scale: Parameter | None = None  # of its whole output
    unused: tuple[str, ...] = ()  # modules that a checkpoint may have in vain


@dataclass(frozen=True)
class LayerEmbeddings:
    """A token's input to each layer: (norm(projection(embedding)) + table[token] * table_scale) * scale."""

    table: Linear
    projection: Linear  # with a slice for each layer
    norm: Norm
    projection_scale: float
    table_scale: float
    scale: float


@dataclass(frozen=True)
class ModelSpec:
    blocks: tuple[Block, ...]
    embedding: Linear  # shaped like the head, and read a row at a time
    final_norm: Norm
    head: Linear
    lengths: Lengths
    tied: bool = dataclasses.field(compare=False)  # the head is the embedding. That changes no kernel and no cache
    embedding_scale: float = 1.0
    scales_images: bool = True  # by `embedding_scale`, as if they were tokens
    logit_scale: float = 1.0
    logit_cap: float | None = None
    layer_embeddings: LayerEmbeddings | None = None
    renames: tuple[tuple[str, str], ...] = ()  # parts of tensors' names in files, and what the modules call them
    stage: Stage = WHOLE  # only the first runs the embedding, and only the last the head

    @property
    def vocab_size(self) -> int:
        return self.head.outputs

    @property
    def hidden_size(self) -> int:
        return self.head.inputs

    @property
    def looks_up_tokens(self) -> bool:
        """Whether this stage looks tokens up."""
        return self.stage.is_first or self.layer_embeddings is not None

    @property
    def branches(self) -> list[Branch]:
        return [branch for block in self.blocks for branch in block.branches]

    @cached_property
    def parts(self) -> list[Any]:
        """Every dataclass within it, at any depth."""
        return list(_walk(self))

    def find(self, kind: type[Part]) -> list[Part]:
        return [part for part in self.parts if isinstance(part, kind)]

    @property
    def attentions(self) -> list[Attention]:
        return self.find(Attention)

    @property
    def keeps_state(self) -> bool:
        """Besides keys and values."""
        return any(isinstance(part, DeltaNet | ShortConv) for part in self.parts)

    @property
    def ropes(self) -> list[Rope]:
        return list(dict.fromkeys(self.find(Rope)))

    @property
    def stacks(self) -> list[Stack]:
        """The linear layers that every token goes through, apart from the head."""
        within = [stack for body in self.find(Projected) for stack in body.stacks]
        routers = [experts.routing for experts in self.find(Experts)]
        return [*within, *routers, *((each.projection,) for each in self.find(LayerEmbeddings))]

    @property
    def linears(self) -> list[Linear]:
        return [linear for stack in self.stacks for linear in stack]

    @property
    def weights_per_token(self) -> int:
        """In the blocks."""
        return count_weights(self.linears) + self._expert_weights_per_token

    @property
    def num_weights(self) -> int:
        """In all the matrices that this stage holds."""
        ends = [self.embedding] * self.looks_up_tokens + [self.head] * (
            self.stage.is_last and not (self.tied and self.looks_up_tokens)
        )
        experts = sum(3 * each.count * each.size * self.hidden_size for each in self.find(Experts))
        return count_weights([*self.linears, *ends, *(each.table for each in self.find(LayerEmbeddings))]) + experts

    @property
    def _expert_weights_per_token(self) -> int:
        return sum(3 * experts.chosen * experts.size * self.hidden_size for experts in self.find(Experts))

    @property
    def routing(self) -> Routing:
        chosen_share = min((experts.chosen / experts.count for experts in self.find(Experts)), default=1.0)
        return Routing(
            chosen_share, self._expert_weights_per_token / (self.weights_per_token + count_weights([self.head]))
        )

    def cut(self, stage: Stage) -> ModelSpec:
        """With one stage's blocks alone."""
        own = stage.layers(len(self.blocks), count_weights([self.head]) * len(self.blocks) / self.weights_per_token)
        return dataclasses.replace(self, blocks=self.blocks[own.start : own.stop], stage=stage)


def _walk(part: Any) -> Iterator[Any]:
    if dataclasses.is_dataclass(part):
        yield part
        part = tuple(getattr(part, field.name) for field in dataclasses.fields(part))
    for inner in part if isinstance(part, tuple) else ():
        yield from _walk(inner)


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
