"""Cutting a tower's largest operations into slices. On a CPU, one attention over a large image takes a minute."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_MULTIPLICATIONS = 2**33  # in a slice: about 0.1 s on two cores


class Slicing(TorchFunctionMode):
    """Calls `between` before each slice. Every operation here treats its rows, or its queries, independently."""

    def __init__(self, between: Callable[[], None]) -> None:
        super().__init__()
        self._between = between

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.linear and len(args) >= 2 and args[0].ndim >= 2:
            axis, cost = -2, args[1].numel()
        elif func is functional.conv3d and len(args) >= 2:  # Qwen's patches, as a batch
            axis, cost = 0, args[1].numel()
        elif func is functional.scaled_dot_product_attention and len(args) == 3 and _is_unmasked(kwargs):
            axis, cost = -2, 2 * args[1].numel()
        else:
            return func(*args, **kwargs)
        results = []
        for rows in args[0].split(max(64, _MULTIPLICATIONS // cost), axis):
            self._between()
            results.append(func(rows, *args[1:], **kwargs))
        return results[0] if len(results) == 1 else torch.cat(results, axis)


def _is_unmasked(keywords: dict[str, Any]) -> bool:
    return keywords.get("attn_mask") is None and not keywords.get("is_causal")
