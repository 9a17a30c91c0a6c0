"""Sending rows to their experts, and adding up what comes back.

A choice is one row's use of one expert. Choices are sorted by expert, so that the linear kernel reads each chosen
expert once. A row adds its results in the order of its own scores, whatever the other rows chose.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .jit import Native
from .pointers import Floats, Ints, address_of, as_ints, read
from .program import CHOICES, GROUPS, ROWS, Group, Phase, phase_arguments, stride_of
from .vectors import LANES, load, multiply_add, splat, store, times_sigmoid

_ROWS_PER_TASK = 4
_GROUP_WORDS = len(Group._fields)


class Choices(NamedTuple):
    """Each array but the last is [rows, chosen]."""

    experts: NDArray[np.int64]
    weights: NDArray[np.float32]
    places: NDArray[np.int64]  # among the sorted choices
    groups: NDArray[np.int64]

    @classmethod
    def allocate(cls, rows: int, chosen: int, experts: int) -> Choices:
        ints = np.zeros((2, rows, chosen), np.int64)
        return cls(ints[0], np.zeros((rows, chosen), np.float32), ints[1], np.zeros((experts, _GROUP_WORDS), np.int64))


class _Route(NamedTuple):
    scores: Floats
    scores_stride: int
    num_experts: int
    chosen: int
    renormalised: int
    scales: Floats  # [num_experts] or none
    experts: Ints
    weights: Floats
    places: Ints
    groups: Ints


@Native
def choose_kernel(arguments: int, forward: int, first: int, end: int, part: int, scratch: int) -> None:
    a = read(_Route, arguments, 0)
    for row in range(first, end):
        scores, best, weights = a.scores + row * a.scores_stride, a.experts + row * a.chosen, a.weights + row * a.chosen
        for expert in range(a.num_experts):  # of equal scores, or NaNs, the earlier expert wins
            if expert < a.chosen or scores[expert] > scores[best[a.chosen - 1]]:
                place = min(expert, a.chosen - 1)
                while place > 0 and scores[expert] > scores[best[place - 1]]:
                    best[place] = best[place - 1]
                    place -= 1
                best[place] = expert
        peak, total = np.float64(scores[best[0]]), 0.0
        for i in range(a.chosen if a.renormalised else a.num_experts):
            total += math.exp(scores[best[i] if a.renormalised else i] - peak)
        for i in range(a.chosen):
            scale = a.scales[best[i]] if address_of(a.scales) else 1.0
            weights[i] = math.exp(scores[best[i]] - peak) / total * scale


@Native
def sort_kernel(arguments: int, forward: int, first: int, end: int, part: int, scratch: int) -> None:
    a, cursors = read(_Route, arguments, 0), as_ints(scratch)
    num_choices = end * a.chosen
    for expert in range(a.num_experts):
        cursors[expert] = 0
    for choice in range(num_choices):
        cursors[a.experts[choice]] += 1
    start, num_groups = 0, 0
    for expert in range(a.num_experts):
        size = cursors[expert]
        cursors[expert] = start
        if size:
            group = a.groups + num_groups * _GROUP_WORDS
            group[0], group[1], group[2] = expert, start, start + size
            start += size
            num_groups += 1
    for choice in range(num_choices):
        a.places[choice] = cursors[a.experts[choice]]
        cursors[a.experts[choice]] += 1
    as_ints(forward)[CHOICES], as_ints(forward)[GROUPS] = num_choices, num_groups


def route(
    scores: NDArray[np.float32], choices: Choices, *, renormalised: bool, scales: NDArray[np.float32] | None = None
) -> list[Phase]:
    """Choose each row's experts as `reference.route` does, and sort the choices."""
    (rows, chosen), count = choices.experts.shape, len(choices.groups)
    arguments = phase_arguments(
        _Route,
        scores=scores,
        scores_stride=stride_of(scores),
        num_experts=count,
        chosen=chosen,
        renormalised=renormalised,
        scales=0 if scales is None else scales,
        **choices._asdict(),
    )
    return [
        Phase(choose_kernel, arguments, ROWS, _ROWS_PER_TASK),
        Phase(sort_kernel, arguments, ROWS, rows, 1, 2 * count),
    ]


class _Move(NamedTuple):
    rows: Floats
    sorted_rows: Floats
    stride: int  # of both
    chosen: int
    weights: Floats
    places: Ints
    gates: Floats  # or none
    gates_stride: int


@Native
def scatter_kernel(arguments: int, forward: int, first: int, end: int, part: int, scratch: int) -> None:
    a = read(_Move, arguments, 0)
    for choice in range(first * a.chosen, end * a.chosen):
        source, target = a.rows + choice // a.chosen * a.stride, a.sorted_rows + a.places[choice] * a.stride
        for i in range(0, a.stride, LANES):
            store(target + i, load(source + i))


@Native
def combine_kernel(arguments: int, forward: int, first: int, end: int, part: int, scratch: int) -> None:
    a = read(_Move, arguments, 0)
    for row in range(first, end):
        out = a.rows + row * a.stride
        for i in range(0, a.stride, LANES):
            shared = (
                times_sigmoid(load(out + i), splat(a.gates[row * a.gates_stride]))
                if address_of(a.gates)
                else splat(0.0)
            )
            store(out + i, shared)
        for choice in range(row * a.chosen, (row + 1) * a.chosen):
            result, weight = a.sorted_rows + a.places[choice] * a.stride, splat(a.weights[choice])
            for i in range(0, a.stride, LANES):
                store(out + i, multiply_add(load(result + i), weight, load(out + i)))


def _move(
    kernel: Native,
    rows: NDArray[np.float32],
    sorted_rows: NDArray[np.float32],
    choices: Choices,
    gates: NDArray[np.float32] | None = None,
) -> Phase:
    arguments = phase_arguments(
        _Move,
        rows=rows,
        sorted_rows=sorted_rows,
        stride=stride_of(rows),
        chosen=choices.places.shape[1],
        weights=choices.weights,
        places=choices.places,
        gates=0 if gates is None else gates,
        gates_stride=0 if gates is None else stride_of(gates),
    )
    return Phase(kernel, arguments, ROWS, _ROWS_PER_TASK)


def scatter(x: NDArray[np.float32], choices: Choices, out: NDArray[np.float32]) -> Phase:
    """Copy each row to the place of each of its choices. Both arrays are equally wide."""
    return _move(scatter_kernel, x, out, choices)


def combine(
    results: NDArray[np.float32], choices: Choices, gates: NDArray[np.float32] | None, out: NDArray[np.float32]
) -> Phase:
    """out = the weighted sum of each row's results. With `gates`, out * sigmoid(gates[:, 0]) is added to that."""
    return _move(combine_kernel, out, results, choices, gates)
