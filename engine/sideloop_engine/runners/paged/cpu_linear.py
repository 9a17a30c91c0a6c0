"""Linear layers that use every thread when there are only a few rows.

A CPU's BLAS shares out such a product badly, or not at all, and a decode step is little else.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ...modules.internals import hooks_before_forward, parameters_of

_FEW_ROWS = 64
_SMALLEST_SHARE = 2**17  # weights; below this, waking a thread takes longer than the work


class _SharedOut:
    """x @ weight + bias, as a batch of products with one for each thread."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._weight, self._bias = weight, bias
        self._views: dict[int, tuple[Tensor, Tensor]] = {}  # by the number of parts: the shares, and the remainder

    def __call__(self, x: Tensor) -> Tensor:
        parts = min(torch.get_num_threads(), self._weight.numel() // _SMALLEST_SHARE)
        if parts < 2 or x.ndim != 3 or len(x) != 1 or not 0 < x.shape[1] <= _FEW_ROWS:
            return nn.functional.linear(x, self._weight.T, self._bias)
        if parts not in self._views:
            even = self._weight.shape[1] // parts * parts
            self._views[parts] = (
                self._weight[:, :even].unflatten(1, (parts, -1)).transpose(0, 1),
                self._weight[:, even:],
            )
        shares, rest = self._views[parts]
        result = torch.bmm(x.expand(parts, -1, -1), shares)
        result = result.view(1, 1, -1) if x.shape[1] == 1 else result.transpose(0, 1).reshape(1, x.shape[1], -1)
        if rest.numel():
            result = torch.cat([result, x @ rest], -1)
        return result if self._bias is None else result.add_(self._bias)


def share_out_products(model: nn.Module) -> None:
    for module in model.modules():
        plain = type(module) in (nn.Linear, Conv1D) and "forward" not in vars(module)
        # A hook may compute the weight afresh for each call, as pruning does.
        weight = parameters_of(module).get("weight") if plain and not hooks_before_forward(module) else None
        if (
            weight is not None
            and weight.dtype == torch.float32
            and weight.is_cpu
            and weight.numel() >= 2 * _SMALLEST_SHARE
        ):
            module.forward = _SharedOut(
                weight.T if type(module) is nn.Linear else weight, parameters_of(module).get("bias")
            )
