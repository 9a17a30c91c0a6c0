"""Changing a model's precision on its way to a GPU, so that the host never holds the converted weights."""

from __future__ import annotations

import re
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from .internals import buffers_of, parameters_of

_SLAB_WEIGHTS = 2**24


def can_convert() -> bool:
    """Whether transformers shows which of a model's weights must stay in float32."""
    return hasattr(transformers.PreTrainedModel, "_keep_in_fp32_modules")


def move_converted(model: Any, stored: torch.dtype, dtype: torch.dtype, device: torch.device) -> None:
    """Make a model that was built in `stored` what transformers would have built in `dtype`."""
    kept_wide = (model._keep_in_fp32_modules or ()) if dtype == torch.float16 else ()
    moved: dict[Tensor, Tensor] = {}  # so that tied weights stay tied
    for prefix, owner in model.named_modules():
        for store in (parameters_of(owner), buffers_of(owner)):
            for name, old in store.items():
                if old is None or old.dtype != stored:
                    continue
                if old not in moved:
                    is_wide = any(re.search(glob.replace("*", ".*"), f"{prefix}.{name}") for glob in kept_wide)
                    new = _converted(old.detach(), torch.float32 if is_wide else dtype, device)
                    moved[old] = nn.Parameter(new, requires_grad=False) if isinstance(old, nn.Parameter) else new
                store[name] = moved[old]
        if getattr(config := vars(owner).get("config"), "dtype", None) == stored:
            config.dtype = dtype


def _converted(old: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A slab at a time, since torch converts on the host, and an embedding table can take gigabytes."""
    new = torch.empty(old.shape, dtype=dtype, device=device)
    for target, slab in zip(new.view(-1).split(_SLAB_WEIGHTS), old.reshape(-1).split(_SLAB_WEIGHTS), strict=True):
        target.copy_(slab)
    return new
