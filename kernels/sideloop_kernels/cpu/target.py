"""What a processor offers the tiles: how many sums fit its registers, and how it multiplies bytes."""

from __future__ import annotations

import platform
from dataclasses import dataclass
from typing import Literal, NamedTuple

from .jit import host_features


class Shape(NamedTuple):
    """The most rows that a tile can have with one, two, four and eight panels at once."""

    rows: int
    pair_rows: int
    quad_rows: int
    octet_rows: int = 0

    def most_rows(self, panels: int) -> int:
        return self[(panels - 1).bit_length()]

    def width(self, rows: int, panels: int) -> int:
        return next(width for width in (panels, 2, 1) if rows <= self.most_rows(width))


@dataclass(frozen=True)
class Target:
    machine: str
    features: frozenset[str]

    @classmethod
    def of(cls, machine: str, flags: str) -> Target:
        """`flags` are LLVM's, such as "+avx2,-avx512f"."""
        family = {"amd64": "x86_64", "arm64": "aarch64"}.get(machine.lower(), machine.lower())
        return cls(family, frozenset(flag[1:] for flag in flags.split(",") if flag.startswith("+")))

    @property
    def float_tile(self) -> Shape:
        """The sums take three quarters of the registers, which leaves the rest for operands."""
        if "avx512f" in self.features:
            return Shape(12, 12, 4, 2)
        if "avx" in self.features or self.machine == "aarch64":
            return Shape(6, 2, 1)
        return Shape(2, 1, 0)

    @property
    def byte_tile(self) -> Shape:
        """Smaller, since each output has an integer sum for its group and a float sum over the groups."""
        if self.byte_product == "avx512vnni":
            return Shape(6, 6, 3, 1)
        return {"plain": Shape(2, 1, 0), "avx2": Shape(4, 1, 0)}.get(self.byte_product, Shape(4, 2, 1))

    @property
    def byte_product(self) -> Literal["avx512vnni", "avxvnni", "avx2", "dotprod", "plain"]:
        for feature in ("avx512vnni", "avxvnni", "avx2", "dotprod"):
            if feature in self.features:
                return feature
        return "plain"

    @property
    def weight_offset(self) -> int:
        """Added to each 8-bit weight, since VNNI wants one side unsigned."""
        return 128 if self.byte_product.endswith("vnni") else 0

    @property
    def fuses_multiply_add(self) -> bool:
        return self.machine == "aarch64" or "fma" in self.features

    @property
    def widens_float16(self) -> bool:
        return self.machine == "aarch64" or "f16c" in self.features


def _host() -> Target:
    # LLVM lists no features on Apple silicon, all of which has the dot product.
    apple = ",+dotprod" if (platform.system(), platform.machine()) == ("Darwin", "arm64") else ""
    return Target.of(platform.machine(), host_features() + apple)


HOST = _host()
