"""An adapter by slots: one for each slice of each linear layer."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

from ...checkpoints.nesting import language_name, nested_name
from ...families.spec import ModelSpec
from ...protocol.adapter import Factors

if TYPE_CHECKING:
    from torch import Tensor


def adaptable_of(spec: ModelSpec, *, nested: bool) -> dict[str, tuple[int, int]]:
    """Within a `nested` model, adapters have the names that they have on any runner, since those identify them."""
    return {nested_name(each.name) if nested else each.name: (each.inputs, each.outputs) for each in spec.linears}


def first_slots(spec: ModelSpec) -> dict[str, int]:
    starts = itertools.accumulate((len(linear.slices) for linear in spec.linears), initial=0)
    return {linear.name: start for linear, start in zip(spec.linears, starts, strict=False)}


def by_spec_name(factors: Factors) -> Factors:
    return {language_name(module) or module: pair for module, pair in factors.items()}


def by_slot(spec: ModelSpec, factors: Factors) -> list[tuple[Tensor, Tensor] | None]:
    named = by_spec_name(factors)
    pairs = [(named.get(linear.name), rows) for linear in spec.linears for rows in linear.rows]
    return [(pair[0], pair[1][rows.start : rows.stop]) if pair else None for pair, rows in pairs]
