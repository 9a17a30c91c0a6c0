"""Rounding weights to a few bits, with a search for each group's scale and offset.

Each lane works on a row of its own, so no sum crosses lanes.
"""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .codings import GROUP, Coded, Coding
from .jit import Native, helper
from .pointers import Floats, read
from .program import ROWS, Phase, phase_arguments
from .vectors import LANES, ROUNDER, load, maximum, minimum, multiply_add, splat, store, store_low_bytes, where_below

_GROUP_FLOATS = GROUP * LANES
_MARGINS = (-0.25, 0.15, 0.55)  # how far beyond the end codes a group's extremes may lie, in steps
_REFITS = 2


class _Round(NamedTuple):
    weights: Floats  # [groups, GROUP, LANES]
    importance: Floats  # [inputs]
    groups_per_row: int
    top: float  # the highest code
    lines: Floats  # [groups, choices, 2, LANES]: a scale and an offset
    choices: int
    chosen: Floats  # [groups, LANES]
    codes: Floats  # [groups, GROUP, LANES] bytes


@helper
def _code(x: Any, inverse: Any, shift: Any, top: Any) -> Any:
    rounded = multiply_add(x, inverse, shift) + splat(ROUNDER) - splat(ROUNDER)
    return minimum(maximum(rounded, splat(0.0)), top)


@helper
def _inverted(scale: Any, offset: Any) -> tuple[Any, Any]:
    inverse = where_below(splat(1e-30), scale, splat(1.0) / scale, splat(0.0))
    return inverse, (splat(0.0) - offset) * inverse


@helper
def _refit(x: Floats, importance: Floats, top: Any, line: Any, totals: Any, best: Any) -> Any:
    """Take the codes that a line gives, and fit a line to them by least squares. Returns the better (line, loss)."""
    (inverse, shift), (total, sum_x) = _inverted(line[0], line[1]), totals
    sum_q = sum_qq = sum_qx = splat(0.0)
    for i in range(GROUP):
        value = load(x + i * LANES)
        code = _code(value, inverse, shift, top)
        weighted = code * splat(importance[i])
        sum_q, sum_qq, sum_qx = (
            sum_q + weighted,
            multiply_add(weighted, code, sum_qq),
            multiply_add(weighted, value, sum_qx),
        )
    offset = minimum((sum_qq * sum_x - sum_q * sum_qx) / (total * sum_qq - sum_q * sum_q), splat(0.0))
    scale = (sum_qx - offset * sum_q) / sum_qq
    loss = splat(0.0) - scale * sum_qx - offset * sum_x  # less what no line changes
    limit = best[2]
    return where_below(loss, limit, scale, best[0]), where_below(loss, limit, offset, best[1]), minimum(loss, limit)


@Native
def search_kernel(arguments: int, forward: int, first: int, end: int, part: int, scratch: int) -> None:
    a = read(_Round, arguments, 0)
    for group in range(first, end):
        x, importance = a.weights + group * _GROUP_FLOATS, a.importance + group % a.groups_per_row * GROUP
        low = high = total = sum_x = splat(0.0)
        for i in range(GROUP):
            value, weight = load(x + i * LANES), splat(importance[i])
            low, high = minimum(low, value), maximum(high, value)
            total, sum_x = total + weight, multiply_add(weight, value, sum_x)
        best = ((high - low) / splat(a.top), low, splat(0.0))
        for below in _MARGINS:
            for above in _MARGINS:
                scale = (high - low) / splat(a.top + below + above)
                best = _refit(x, importance, splat(a.top), (scale, low + scale * splat(below)), (total, sum_x), best)
        for _ in range(_REFITS):
            best = _refit(x, importance, splat(a.top), (best[0], best[1]), (total, sum_x), best)
        store(a.lines + group * 2 * LANES, best[0])
        store(a.lines + (group * 2 + 1) * LANES, best[1])


@Native
def choose_kernel(arguments: int, forward: int, first: int, end: int, part: int, scratch: int) -> None:
    a = read(_Round, arguments, 0)
    for group in range(first, end):
        x, importance = a.weights + group * _GROUP_FLOATS, a.importance + group % a.groups_per_row * GROUP
        least, chosen, best_inverse, best_shift = splat(np.inf), splat(0.0), splat(0.0), splat(0.0)
        for choice in range(a.choices):
            line, loss = a.lines + (group * a.choices + choice) * 2 * LANES, splat(0.0)
            scale, offset = load(line), load(line + LANES)
            inverse, shift = _inverted(scale, offset)
            for i in range(GROUP):
                value = load(x + i * LANES)
                error = multiply_add(_code(value, inverse, shift, splat(a.top)), scale, offset) - value
                loss = multiply_add(error * splat(importance[i]), error, loss)
            chosen, best_inverse = (
                where_below(loss, least, splat(choice), chosen),
                where_below(loss, least, inverse, best_inverse),
            )
            best_shift, least = where_below(loss, least, shift, best_shift), minimum(loss, least)
        store(a.chosen + group * LANES, chosen)
        for i in range(GROUP):
            code = _code(load(x + i * LANES), best_inverse, best_shift, splat(a.top))
            store_low_bytes(a.codes + (group * GROUP + i) * (LANES // 4), code + splat(ROUNDER))


KERNELS = (search_kernel, choose_kernel)


def round_to(coding: Coding, rows: NDArray[np.float32], importance: NDArray[np.float32]) -> Coded:
    """For a coding with float16 offsets, whose values start at 0. `importance` weighs each input's squared error."""
    count, missing = len(rows), (-len(rows) % LANES, -rows.shape[1] % coding.span)
    if any(missing):
        rows, importance = np.pad(rows, [(0, n) for n in missing]), np.pad(importance, (0, missing[1]))
    panels, per_span = len(rows) // LANES, coding.span // GROUP
    weights = np.ascontiguousarray(rows.reshape(panels, LANES, -1).transpose(0, 2, 1))
    groups, codes = weights.size // _GROUP_FLOATS, np.empty(weights.shape, np.uint8)
    chosen = np.empty((groups, LANES), np.float32)

    def run(kernel: Native, lines: NDArray[np.float32]) -> None:
        arguments = phase_arguments(
            _Round,
            weights=weights,
            importance=importance,
            groups_per_row=groups // panels,
            top=coding.values[-1],
            lines=lines,
            choices=lines.shape[2],
            chosen=chosen,
            codes=codes,
        )
        Phase(kernel, arguments, ROWS, groups).run_now(groups)

    def in_rows(field: NDArray[Any]) -> NDArray[Any]:
        return field.reshape(panels, -1, LANES).transpose(0, 2, 1).reshape(panels * LANES, -1)[:count]

    run(search_kernel, best := np.empty((groups // per_span, per_span, 1, 2, LANES), np.float32))
    most = coding.multipliers[-1] if coding.multipliers else 1
    signs = np.array([[1], [-1]], np.float32)
    units = (np.abs(best).max(axis=1, keepdims=True) * signs / most).astype(np.float16)
    fields, exact = [units[..., 0, :], units[..., 1, :]], units.astype(np.float32)
    if coding.multipliers is None:
        run(choose_kernel, exact)
    else:  # each multiplier may round either way
        below = np.floor(np.divide(best, exact, out=np.zeros_like(best), where=exact != 0))
        steps = np.array(list(itertools.product((0, 1), repeat=2)), np.float32)
        run(choose_kernel, np.clip(below + steps[..., None], 0, most) * exact)
        taken = steps[chosen.astype(np.intp)].transpose(0, 2, 1).reshape(below.shape)
        multipliers = np.nan_to_num(np.clip(below + taken, 0, most)).astype(np.uint8)
        fields += [multipliers[..., 0, :], multipliers[..., 1, :]]
    return Coded(coding, in_rows(codes), *map(in_rows, fields))
