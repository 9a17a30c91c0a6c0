"""Plans, results and adapters in the types that a message may hold."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..errors import InvalidRequestError
from ..protocol.adapter import Adapter, Factors
from ..protocol.plan import Chunk, ChunkResult, Draw, Drawn, Plan, Sampling, Scored, Scoring

_ERRORS = {kind.__name__: kind for kind in (FloatingPointError, ValueError, InvalidRequestError, MemoryError)}


def _pack_array(array: NDArray[Any] | None) -> list[Any] | None:
    return None if array is None else [array.itemsize, array.shape, array.astype(f"<f{array.itemsize}").tobytes()]


def _unpack_array(packed: list[Any] | None) -> Any:
    return None if packed is None else np.frombuffer(packed[2], f"<f{int(packed[0])}").reshape(packed[1])


def pack_plan(plan: Plan) -> list[Any]:
    """What every stage needs."""
    return [
        [list(c.token_ids), c.first_position, c.block_table, c.adapter.identity.hex() if c.adapter else None]
        for c in plan
    ]


def count_rows(chunks: list[Any]) -> int:
    return sum(len(tokens) for tokens, *_ in chunks)


def pack_questions(plan: Plan) -> list[Any]:
    """What the last stage needs besides."""
    return [
        [
            c.draw and _pack_draw(c.draw),
            c.scoring and c.scoring._replace(targets=list(c.scoring.targets)),
            c.pooled_rows,
            [_pack_draw(check) for check in c.checks],
        ]
        for c in plan
    ]


def _pack_draw(draw: Draw) -> list[Any]:
    sampling = vars(draw.sampling) | {"logit_bias": list(draw.sampling.logit_bias.items())}
    return [sampling, draw.sample_index, list(draw.banned_token_ids), list(draw.history), *draw[4:]]


def _unpack_draw(packed: list[Any]) -> Draw:
    sampling, index, banned, history, prompt_length, mask, *rest = packed
    rules = Sampling(**sampling | {"logit_bias": dict(sampling["logit_bias"])})
    return Draw(rules, index, frozenset(banned), history, prompt_length, mask and bytes(mask), *rest)


def unpack_plan(chunks: list[Any], questions: list[Any] | None, adapters: Mapping[str, Adapter]) -> Plan:
    return [
        Chunk(
            tokens,
            first,
            table,
            draw and _unpack_draw(draw),
            0,
            name and adapters[name],
            scoring and Scoring(*scoring),
            pooled,
            [_unpack_draw(check) for check in checks],
        )
        for (tokens, first, table, name), (draw, scoring, pooled, checks) in zip(
            chunks, questions or [(None, None, 0, ())] * len(chunks), strict=True
        )
    ]


def pack_error(error: BaseException) -> list[str]:
    return [type(error).__name__, str(error)]


def unpack_error(packed: list[str], stage: str) -> Exception:
    name, message = packed
    return (
        _ERRORS[name](f"{message} (at {stage})") if name in _ERRORS else RuntimeError(f"{name} at {stage}: {message}")
    )


def pack_results(results: Sequence[ChunkResult]) -> list[Any]:
    def pack(all_drawn: Sequence[Drawn]) -> list[Any]:
        return [[drawn.token_id, drawn.logprobs, _pack_array(drawn.logits)] for drawn in all_drawn]

    return [[pack(r.tokens), r.error and pack_error(r.error), pack(r.scores), _pack_array(r.hidden)] for r in results]


def unpack_results(packed: list[Any], stage: str) -> list[ChunkResult]:
    def unpack(all_drawn: list[Any]) -> list[Drawn]:
        return [
            Drawn(t, scores and [Scored(*s) for s in scores], _unpack_array(logits)) for t, scores, logits in all_drawn
        ]

    return [
        ChunkResult(unpack(tokens), error and unpack_error(error, stage), unpack(scores), _unpack_array(hidden))
        for tokens, error, scores, hidden in packed
    ]


def pack_factors(factors: Factors) -> dict[str, Any]:
    return {module: [_pack_array(matrix.numpy()) for matrix in pair] for module, pair in factors.items()}


def unpack_factors(packed: dict[str, Any]) -> Factors:
    return {
        module: (torch.from_numpy(_unpack_array(down)), torch.from_numpy(_unpack_array(up)))
        for module, (down, up) in packed.items()
    }
