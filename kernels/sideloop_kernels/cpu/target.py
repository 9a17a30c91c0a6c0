"""What a processor offers the tiles: how many sums fit its registers, and how it multiplies bytes."""

from __future__ import annotations

import platform
from dataclasses import dataclass
from typing import Literal, NamedTuple

import llvmlite.binding as llvm

from .codings import Coding
from .jit import host_cpu, host_features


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
            return Shape(12, 12, 5, 2)
        if "avx" in self.features or self.machine == "aarch64":
            return Shape(6, 2, 1)
        return Shape(2, 1, 0)

    def byte_tile(self, coding: Coding) -> Shape:
        """Smaller, since each output has an integer sum for its group and a float sum over the groups."""
        if self.byte_product == "avx512vnni":
            return Shape(6, 6, 3, 1)
        if self.splits_signs(coding):
            return Shape(2, 2, 1)
        return {"plain": Shape(2, 1, 0), "avx2": Shape(4, 2, 0)}.get(self.byte_product, Shape(4, 2, 1))

    @property
    def byte_product(self) -> Literal["avx512vnni", "avxvnni", "avx2", "dotprod", "plain"]:
        for feature in ("avx512vnni", "avxvnni", "avx2", "dotprod"):
            if feature in self.features:
                return feature
        return "plain"

    def zero(self, coding: Coding) -> int:
        """Added to each of a coding's values, since x86 wants one side unsigned. AVX2 has room only for small ones."""
        low, high = min(coding.values), max(coding.values)
        return -low if high - low < 128 else 128 if self.byte_product.endswith("vnni") else 0

    def splits_signs(self, coding: Coding) -> bool:
        """Whether the rows come as sizes and signs, since the weights have no room for a zero."""
        return self.byte_product == "avx2" and max(coding.values) - min(coding.values) >= 128

    @property
    def fuses_multiply_add(self) -> bool:
        return self.machine == "aarch64" or "fma" in self.features

    @property
    def widens_float16(self) -> bool:
        return self.machine == "aarch64" or "f16c" in self.features


_BYTE_DOT_PRODUCT = """
define i32 @dot(<16 x i8> %x, <16 x i8> %y) {
  %wide_x = sext <16 x i8> %x to <16 x i32>
  %wide_y = sext <16 x i8> %y to <16 x i32>
  %products = mul <16 x i32> %wide_x, %wide_y
  %sum = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %products)
  ret i32 %sum
}
declare i32 @llvm.vector.reduce.add.v16i32(<16 x i32>)
"""


def has_sdot(triple: str, cpu: str, flags: str) -> bool:
    """LLVM knows this from an Arm processor's name but does not list it among the features, so see what it emits."""
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu, flags, codemodel="small")
    return "sdot" in machine.emit_assembly(llvm.parse_assembly(_BYTE_DOT_PRODUCT))


def _host() -> Target:
    target = Target.of(platform.machine(), flags := host_features())
    if target.machine == "aarch64":
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        if has_sdot(llvm.get_process_triple(), host_cpu(), flags):
            return Target(target.machine, target.features | {"dotprod"})
    return target


HOST = _host()
