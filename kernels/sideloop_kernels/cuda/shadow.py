"""The kernels under their own names, each held to its reference as a model calls it.

Triton compiles a kernel anew for other sizes, strides and types, so a check on made-up shapes would pass on code that
the model never runs. References run on the host in float64, which no setting of torch's precision reaches.
"""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from .. import cuda, reference
from ..paging import AttentionLayer, Rows
from .experts import Choices
from .matrix import DeviceMatrix
from .products import tile_for

_CHECKED_OUTPUTS = 96  # of a product: its first, its last, and some between


class MismatchError(Exception):
    pass


def _kind(value: object) -> object:
    """All that decides which compiled code an argument gets."""
    if isinstance(value, Tensor):
        return value.dtype, value.shape[1:], value.stride(), value.data_ptr() % 16
    if isinstance(value, DeviceMatrix):
        return value.storage, value.width, value.inputs, *sorted(value.fields)
    if isinstance(value, Choices):
        return value.count, value.weights.shape[1]
    return (bool(value.num_decodes), bool(len(value.tiles))) if isinstance(value, Rows) else value


def _host(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", torch.float64, copy=True)


def _in_input_order(matrix: DeviceMatrix, outputs: Tensor, expert: int = 0) -> Tensor:
    weights = matrix.floats(outputs)[:, : matrix.inputs]
    return weights if matrix.order is None else weights[:, matrix.order[expert].argsort()]


class Shadow:
    """Raises MismatchError, or FloatingPointError if a result is too large for its type. Each kind is checked once."""

    def __init__(self, dtype: torch.dtype) -> None:
        # Several roundings wide, since a false alarm costs the user the kernels and a wrong kernel is far off.
        self._tolerance = 5e-2 if dtype == torch.bfloat16 else 1e-2
        self._seen: set[tuple[object, ...]] = set()

    def forget(self) -> None:
        """After a failure, so that what has failed does not count as checked."""
        self._seen.clear()

    def _is_new(self, *call: object) -> bool:
        is_new = (kind := tuple(map(_kind, call))) not in self._seen
        self._seen.add(kind)
        return is_new

    def _compare(self, name: str, actual: Tensor, expected: Tensor) -> None:
        expected = expected.double().flatten(1)
        if not expected.to(actual.dtype).isfinite().all():
            raise FloatingPointError(f"{name} gives values that {actual.dtype} cannot hold")
        spread = expected.square().mean(1, keepdim=True).sqrt()
        if not (
            (_host(actual).flatten(1) - expected).abs() <= self._tolerance * (expected.abs() + spread) + 1e-6
        ).all():
            raise MismatchError(f"{name} disagrees with its reference")

    def look_up(self, matrix: DeviceMatrix, tokens: Tensor, factor: float) -> Tensor:
        result = cuda.look_up(matrix, tokens, factor)
        if self._is_new("look_up", matrix, len(tokens)):
            self._compare("look_up", result, _in_input_order(matrix, tokens) * factor)
        return result

    def multiply(self, output: Tensor, x: Tensor, matrix: DeviceMatrix, choices: Choices | None = None) -> None:
        cuda.multiply(output, x, matrix, choices)
        if not self._is_new("multiply", output, x, matrix, choices, tile_for(x, matrix, choices)):
            return
        count, outputs = output.shape
        columns = torch.arange(_CHECKED_OUTPUTS, device="cpu") * (outputs - 1) // (_CHECKED_OUTPUTS - 1)
        experts = choices.experts.cpu() if choices else columns.new_zeros(count)
        inputs = _host(x).repeat_interleave(count // len(x), 0)
        expected = inputs.new_empty(count, len(columns))
        for expert in set(experts.tolist()):
            own, lines = experts == expert, expert * outputs + columns
            weights = _in_input_order(matrix, lines, expert)
            expected[own] = inputs[own] @ weights.double().T + torch.from_numpy(matrix.bias)[lines]
        self._compare("multiply", output[:, columns.to(output.device)], expected)

    def add_and_norm(
        self,
        residual: Tensor,
        delta: Tensor | None,
        gain: Tensor | None,
        epsilon: float,
        delta_scale: float = 1.0,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        before = _host(residual) if self._is_new("add_and_norm", residual, delta, gain, dtype) else None
        result = cuda.add_and_norm(residual, delta, gain, epsilon, delta_scale, dtype)
        if before is not None:
            total = before if delta is None else before + _host(delta) * delta_scale
            self._compare("add_and_norm", residual, total)
            normed = total if gain is None else reference.rms_norm(total, _host(gain), epsilon)
            self._compare("add_and_norm", result, normed)
        return result

    def swiglu(self, gate: Tensor, up: Tensor, *unit: float) -> Tensor:
        result = cuda.swiglu(gate, up, *unit)
        if self._is_new("swiglu", gate, up, unit):
            self._compare("swiglu", result, reference.activate(_host(gate), _host(up), *unit))
        return result

    def add_adapters(self, output: Tensor, x: Tensor, tables: Tensor, module: int) -> None:
        """Tables are only addresses, so an adapter of its own goes through the same launch first."""
        if self._is_new("add_adapters", output, x, tables):
            generator, kept = torch.Generator("cpu").manual_seed(0), output.clone()
            down, up = (
                torch.randn(3, size, generator=generator, dtype=torch.float32, device="cpu") / size
                for size in (x.shape[1], output.shape[1])
            )
            change = _host(x) @ down.double().T @ up.double()
            factor = float(_host(kept).abs().mean() / change.abs().mean().clamp(min=1e-20))  # for it to show
            pair = down.to(x.device), (up * factor).to(x.device)
            table = torch.tensor([pair[0].data_ptr(), pair[1].data_ptr(), 3], device=x.device)
            cuda.add_adapters(output, x, torch.full_like(tables, table.data_ptr()), 0)
            self._compare("add_adapters", output, _host(kept) + factor * change)
            output.copy_(kept)
        cuda.add_adapters(output, x, tables, module)

    def route(self, scores: Tensor, chosen: int, renormalised: bool, scales: Tensor | None = None) -> Choices:
        result = cuda.route(scores, chosen, renormalised, scales)
        if self._is_new("route", scores, chosen, renormalised, scales):
            # By their scores, since experts that tie may come in either order.
            experts, values = result.experts.cpu().view(-1, chosen), _host(scores)
            weights, _ = reference.route(values, chosen, renormalised=renormalised)
            if not (0 <= experts.min() <= experts.max() < result.count and experts.sort().values.diff().all()):
                raise MismatchError("route disagrees with its reference")
            self._compare("route", values.gather(1, experts), values.topk(chosen).values)
            self._compare("route", result.weights, weights if scales is None else weights * _host(scales)[experts])
        return result

    def combine(self, results: Tensor, choices: Choices) -> Tensor:
        result = cuda.combine(results, choices)
        if self._is_new("combine", results, choices):
            terms = _host(results).unflatten(0, choices.weights.shape) * _host(choices.weights)[..., None]
            self._compare("combine", result, terms.sum(1))
        return result

    def store(self, keys: Tensor, values: Tensor, cache: Tensor, rows: Rows) -> None:
        cuda.store(keys, values, cache, rows)
        if self._is_new("store", keys, values, cache):
            self._compare("store", cache[rows.slots], torch.cat([_host(keys), _host(values)], -1))

    def rotate_and_store(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        cos: Tensor,
        sin: Tensor,
        cache: Tensor,
        rows: Rows,
        query_gain: Tensor | None,
        key_gain: Tensor | None,
        epsilon: float,
    ) -> Tensor:
        def rotated(x: Tensor, gain: Tensor | None) -> Tensor:
            normed = _host(x) if gain is None else reference.rms_norm(_host(x), _host(gain), epsilon)
            return reference.rotate_by(normed, _host(cos), _host(sin))

        result = cuda.rotate_and_store(queries, keys, values, cos, sin, cache, rows, query_gain, key_gain, epsilon)
        if self._is_new("rotate_and_store", queries, keys, values, cos, cache, query_gain, key_gain):
            self._compare("rotate_and_store", result, rotated(queries, query_gain))
            if keys.numel():
                stored = torch.cat([rotated(keys, key_gain), _host(values)], -1)
                self._compare("rotate_and_store", cache[rows.slots], stored)
        return result

    def attend(
        self, queries: Tensor, cache: Tensor, rows: Rows, attention: AttentionLayer, sinks: Tensor | None
    ) -> Tensor:
        result = cuda.attend(queries, cache, rows, attention, sinks)
        if not self._is_new("attend", queries, cache, rows, attention, sinks):
            return result
        blocks, tables, expected = _host(cache).unflatten(0, (-1, rows.block_size)), rows.tables.cpu(), []
        asking = zip(_host(queries.to(cache.dtype)), rows.positions.tolist(), rows.table_starts.tolist(), strict=True)
        own_sinks = None if sinks is None else _host(sinks)
        attend = partial(reference.attend, scale=attention.scale, softcap=attention.softcap, sinks=own_sinks)
        for query, position, start in asking:
            history = blocks[tables[start : start + position // rows.block_size + 1]].flatten(0, 1)[: position + 1]
            keys, values = history.split([attention.key_size, attention.value_size], -1)
            expected.append(attend(query[None], keys, values, attention.window))
        self._compare("attend", result, torch.cat(expected))
        return result
