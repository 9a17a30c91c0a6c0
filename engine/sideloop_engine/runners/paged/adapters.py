"""Applying each row's adapter within stock modules, by a hook on every linear layer."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ...modules.bnb_layers import bits_of
from ...modules.peft_layers import lies_in_one_block
from .packing import Inputs

DecodeKernel = Callable[[Tensor, Tensor, Tensor, int], None]  # the signature of `cuda.add_adapters`


def linear_modules(model: nn.Module) -> dict[str, tuple[int, int]]:
    """The inputs and outputs of each linear layer within a block."""
    shapes = {}
    for path, module in model.named_modules():
        if isinstance(module, nn.Linear | Conv1D) and lies_in_one_block(path) and module.weight.ndim == 2:
            rows, columns = module.weight.shape
            if isinstance(module, nn.Linear) and bits_of(module):  # whose weight may be one column of codes
                rows, columns = module.out_features, module.in_features
            shapes[path] = (rows, columns) if isinstance(module, Conv1D) else (columns, rows)
    return shapes


class _Current(threading.local):
    step: AdapterStep | None = None


_current = _Current()


class AdapterStep:
    def __init__(self, inputs: Inputs, kernel: DecodeKernel | None) -> None:
        self._kernel, self._num_rows = kernel, len(inputs.tokens)
        self._tables = inputs.adapter_tables if kernel else inputs.adapter_tables[:0]
        self._runs: list[tuple[slice, list[tuple[Tensor, Tensor] | None]]] = []
        rest = list(zip(inputs.spans, inputs.adapters, strict=True))[len(self._tables) :]
        for adapter, group in itertools.groupby(rest, lambda entry: entry[1]):
            if adapter is not None:
                spans = [span for span, _ in group]
                self._runs.append(
                    (slice(spans[0].first_row, spans[-1].first_row + spans[-1].num_rows), adapter.placed()[0])
                )

    def add(self, index: int, x: Tensor, output: Tensor) -> Tensor:
        x, rows = x.reshape(self._num_rows, -1), output.reshape(self._num_rows, -1)
        if len(self._tables):
            x, rows = x.contiguous(), rows.contiguous()
        self.add_in_place(index, x, rows)
        return rows.view(output.shape)

    def add_in_place(self, index: int, x: Tensor, rows: Tensor) -> None:
        if self._kernel is not None and len(self._tables):
            self._kernel(rows, x, self._tables, index)
        for members, pairs in self._runs:
            if (pair := pairs[index]) is None:
                continue
            if rows.dtype == torch.float32 and len(self._runs) == 1 and members == slice(0, self._num_rows):
                rows.addmm_(nn.functional.linear(x, pair[0]), pair[1])
            else:
                rows[members] += nn.functional.linear(x[members].float(), pair[0]) @ pair[1]


def _hook(index: int, module: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor | None:
    return None if _current.step is None else _current.step.add(index, args[0], output)


class AdapterHooks:
    """They go on at the first adapted step, so that a model without adapters pays nothing."""

    def __init__(self, model: nn.Module) -> None:
        self.modules = linear_modules(model)
        self._unhooked: nn.Module | None = model

    @contextlib.contextmanager
    def leaving_out_partial_views(self, num_rows: int) -> Iterator[None]:
        """Drop the modules that a step gives something other than one row for each token."""
        assert self._unhooked is not None

        def check(path: str, module: nn.Module, args: tuple[Any, ...]) -> None:
            if not args or args[0].shape[:-1] not in ((num_rows,), (1, num_rows)):
                self.modules.pop(path, None)

        hooks = [self._unhooked.get_submodule(p).register_forward_pre_hook(partial(check, p)) for p in self.modules]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()

    @contextlib.contextmanager
    def applying(self, inputs: Inputs, kernel: DecodeKernel | None) -> Iterator[None]:
        if not inputs.adapted:
            yield
            return
        if (model := self._unhooked) is not None:
            self._unhooked = None
            for index, path in enumerate(self.modules):
                model.get_submodule(path).register_forward_hook(partial(_hook, index), prepend=True)
        _current.step = AdapterStep(inputs, kernel)
        try:
            yield
        finally:
            _current.step = None
