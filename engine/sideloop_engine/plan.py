"""What passes between the engine and a runner, as plain data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from .request import Sampling

# Why a draw failed.
NOT_A_NUMBER = "the model's logits are NaN or infinite"
NO_TOKEN_ALLOWED = "the sampling settings rule out every token"


class Draw(NamedTuple):
    """Asks for a token to be chosen after a chunk's last one."""

    sampling: Sampling
    sample_index: int
    banned_token_ids: frozenset[int]
    history: Sequence[int]  # the prompt and the output so far; empty without penalties
    prompt_length: int


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence. Its block table covers them, and already holds all earlier ones."""

    token_ids: Sequence[int]
    first_position: int
    block_table: Sequence[int]
    draw: Draw | None
    sequence_id: int = 0

    @property
    def end_position(self) -> int:
        return self.first_position + len(self.token_ids)


Plan = Sequence[Chunk]


class Scored(NamedTuple):
    token_id: int
    logprob: float
    rank: int


class Drawn(NamedTuple):
    token_id: int
    logprobs: Sequence[Scored] | None = None  # this token's first, then the likeliest tokens'


class ChunkResult(NamedTuple):
    tokens: Sequence[Drawn] = ()
    error: Exception | None = None  # fails this chunk's request alone
