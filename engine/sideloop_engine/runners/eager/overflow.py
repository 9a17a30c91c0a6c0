"""Naming the way out when a request overflows float16."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ...protocol.plan import NOT_A_NUMBER, ChunkResult

_OVERFLOW = f'{NOT_A_NUMBER}, probably because it overflows float16. Load it with dtype="bfloat16" or dtype="float32"'


def explain_overflow(results: Sequence[ChunkResult], dtype: torch.dtype) -> list[ChunkResult]:
    """`dtype` is the precision that the model computes in."""
    return [
        result._replace(error=FloatingPointError(_OVERFLOW))
        if dtype == torch.float16 and isinstance(result.error, FloatingPointError)
        else result
        for result in results
    ]
