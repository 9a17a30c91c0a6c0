"""Plans, results and adapters in the types that a message may hold."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..errors import InvalidRequestError
from ..protocol.adapter import Adapter, Factors
from ..protocol.plan import Chunk, ChunkResult, Plan, Sample, Sampled, Sampling, Scored, Scoring

_ERRORS = {kind.__name__: kind for kind in (FloatingPointError, ValueError, InvalidRequestError, MemoryError)}


def _pack_array(array: NDArray[Any] | None) -> list[Any] | None:
    return None if array is None else [array.itemsize, array.shape, array.astype(f"<f{array.itemsize}").tobytes()]


def _unpack_array(packed: list[Any] | None) -> Any:
    return None if packed is None else np.frombuffer(packed[2], f"<f{int(packed[0])}").reshape(packed[1])


def pack_plan(plan: Plan) -> list[Any]:
    """What every stage needs."""
    return [
        [
            list(c.token_ids),
            c.first_position,
            [c.block_table, c.window_table, list(c.slots.items())],
            c.adapter.identity.hex() if c.adapter else None,
        ]
        for c in plan
    ]


def count_rows(chunks: list[Any]) -> int:
    return sum(len(tokens) for tokens, *_ in chunks)


def pack_samples(plan: Plan) -> list[Any]:
    """What the last stage needs besides."""
    return [
        [
            c.sample and _pack_sample(c.sample),
            c.scoring and c.scoring._replace(targets=list(c.scoring.targets)),
            c.pooled_rows,
            [_pack_sample(each) for each in c.verifications],
        ]
        for c in plan
    ]


def _pack_sample(sample: Sample) -> list[Any]:
    sampling = vars(sample.sampling) | {"logit_bias": list(sample.sampling.logit_bias.items())}
    return [sampling, sample.completion_index, list(sample.banned_token_ids), list(sample.history), *sample[4:]]


def _unpack_sample(packed: list[Any]) -> Sample:
    sampling, index, banned, history, prompt_length, mask, *rest = packed
    rules = Sampling(**sampling | {"logit_bias": dict(sampling["logit_bias"])})
    return Sample(rules, index, frozenset(banned), history, prompt_length, mask and bytes(mask), *rest)


def unpack_plan(chunks: list[Any], samples: list[Any] | None, adapters: Mapping[str, Adapter]) -> Plan:
    return [
        Chunk(
            tokens,
            first,
            table,
            sample and _unpack_sample(sample),
            0,
            name and adapters[name],
            scoring and Scoring(*scoring),
            pooled,
            [_unpack_sample(each) for each in verifications],
            window_table=window_table,
            slots=dict(slots),
        )
        for (tokens, first, (table, window_table, slots), name), (sample, scoring, pooled, verifications) in zip(
            chunks, samples or [(None, None, 0, ())] * len(chunks), strict=True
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
    def pack(all_sampled: Sequence[Sampled]) -> list[Any]:
        return [[sampled.token_id, sampled.logprobs, _pack_array(sampled.logits)] for sampled in all_sampled]

    return [[pack(r.tokens), r.error and pack_error(r.error), pack(r.scores), _pack_array(r.hidden)] for r in results]


def unpack_results(packed: list[Any], stage: str) -> list[ChunkResult]:
    def unpack(all_sampled: list[Any]) -> list[Sampled]:
        return [
            Sampled(t, scores and [Scored(*s) for s in scores], _unpack_array(logits))
            for t, scores, logits in all_sampled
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
