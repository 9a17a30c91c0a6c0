"""A runner's place in a pipeline."""

from __future__ import annotations

from typing import NamedTuple

from ..errors import LoadError


class Stage(NamedTuple):
    number: int = 0
    of: int = 1

    @property
    def is_first(self) -> bool:
        return self.number == 0

    @property
    def is_last(self) -> bool:
        return self.number == self.of - 1

    def layers(self, num_layers: int, head_cost: float) -> range:
        """Its share, such that the stages take equally long. The output head costs as much as `head_cost` layers."""
        if self.of > num_layers:
            raise LoadError(f"pipeline_parallel_size is {self.of}, and the model has only {num_layers} layers.")
        share = (num_layers + head_cost) / self.of

        def start(number: int) -> int:
            return min(max(round(number * share), number), num_layers - (self.of - number))

        return range(start(self.number), num_layers if self.is_last else start(self.number + 1))


WHOLE = Stage()
