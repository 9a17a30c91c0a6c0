"""A measured figure beside its target."""

from __future__ import annotations

from typing import NamedTuple


class Figure(NamedTuple):
    name: str
    target: float | None
    value: float
    at_most: bool = False

    @property
    def missed(self) -> bool:
        return self.target is not None and (self.value > self.target if self.at_most else self.value < self.target)

    def cell(self) -> str:
        return f"**{self.value:.2f}, missed**" if self.missed else f"{self.value:.2f}"
