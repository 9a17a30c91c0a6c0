"""How long a context a config allows."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..errors import LoadError, UnsupportedError
from ..protocol.options import LoadOptions

_NAMES = ("max_position_embeddings", "max_target_positions", "max_seq_len", "seq_length", "n_positions")
_UNBOUNDED = 2**20  # for recurrent and ALiBi models, whose configs name no limit
_USUAL_IF_UNBOUNDED = 8192


class Lengths(NamedTuple):
    usual: int
    longest: int
    steady: int = _UNBOUNDED * 2**10
    """Up to here, what a token sees does not depend on how long its sequence has become."""

    def choose(self, options: LoadOptions) -> int:
        length = options.max_model_len or self.usual
        if length > self.longest:
            raise LoadError(f"max_model_len is {length:,}, and this model can take {self.longest:,} tokens at most.")
        return length

    def held_steady(self, runner: str, options: LoadOptions) -> Lengths:
        """For a runner that never computes a token again as its sequence grows."""
        if self.steady < (options.max_model_len or 0):
            raise UnsupportedError(runner, f"past {self.steady:,} tokens, a result depends on how the prompt is cut up")
        return self._replace(usual=min(self.usual, self.steady))


def read_lengths(config: Any) -> Lengths:
    named = next((n for name in _NAMES if isinstance(n := getattr(config, name, None), int) and n > 0), None)
    lengths = Lengths(named or _USUAL_IF_UNBOUNDED, named or _UNBOUNDED)
    given = getattr(config, "rope_parameters", None) or {}
    ropes = [rope for rope in given.values() if isinstance(rope, dict)] or [given]  # some have one per kind of layer
    for rope in ropes:
        trained = rope.get("original_max_position_embeddings") or lengths.usual
        if rope.get("rope_type") in ("linear", "yarn") and len(ropes) == 1:
            lengths = lengths._replace(longest=max(lengths.longest, int(trained * (rope.get("factor") or 0))))
        elif rope.get("rope_type") == "longrope" or "long_mscale" in rope:
            lengths = lengths._replace(steady=min(lengths.steady, trained))
    return lengths
