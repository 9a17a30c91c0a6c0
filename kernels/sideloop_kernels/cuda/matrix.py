"""Weight matrices on a GPU: floats as they are, or codes that stay packed.

Each field is a tensor with a row for each output. Codes lie in order along a row, from the low end of each 32-bit word.
Codes of 5 or 6 bits keep their low 4 in `weights`, and the rest in `high`.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..cpu.codings import Coded, Coding, widen

# int16 carries a bfloat16's bits, since the kernels must also read them on a GPU that lacks the type.
_TYPES = {"float16": torch.float16, "float32": torch.float32, "zero": torch.int8}
_TYPES |= dict.fromkeys(("bfloat16", "exponent"), torch.int16)
_BY_OUTPUT = ("weights", "high", "scales", "offsets", "multipliers", "offset_multipliers")


class DeviceMatrix:
    """A linear layer [width, inputs], or every expert's in turn. `form` is a coding, or the name of a type of float."""

    def __init__(self, width: int, inputs: int, form: Coding | str, device: torch.device) -> None:
        self.width, self.inputs, self.depth, self.storage = width, inputs, inputs, form
        self.coding = form if isinstance(form, Coding) else None
        self.bias = np.zeros(width, np.float32)
        self.order: NDArray[np.int64] | None = None  # [experts, depth]: the input that each depth of codes is for
        if isinstance(form, str):
            columns = {"weights": (inputs, _TYPES[form])}
        else:
            self.depth = depth = -(-inputs // form.span) * form.span
            low, groups = _low_bits(form), depth // form.group if form.multipliers else 0
            columns = {
                "weights": (depth * low // 32, torch.int32),
                "high": (depth * (form.bits - low) // 32, torch.int32),
                "scales": (depth // form.span, _TYPES[form.scale]),
                "multipliers": (groups, torch.int8),
            }
            if form.offset:
                columns["offsets"] = depth // form.span, _TYPES[form.offset]
                columns["offset_multipliers"] = groups, torch.int8
        self.fields = {name: torch.zeros(width, n, dtype=t, device=device) for name, (n, t) in columns.items() if n}

    @property
    def device(self) -> torch.device:
        return self.fields["weights"].device

    @property
    def num_bytes(self) -> int:
        return sum(field.nbytes for field in self.fields.values())

    @property
    def plain(self) -> Tensor | None:
        """The weights, if they are floats."""
        return self.fields["weights"].view(getattr(torch, self.storage)) if isinstance(self.storage, str) else None

    def fill(self, first: int, rows: NDArray[Any] | Coded) -> None:
        """Floats may be of any type, and are converted on the device."""
        if isinstance(rows, Coded):
            for name, values in self._fields_of(rows).items():
                self.fields[name][first : first + len(values)] = values
        elif (plain := self.plain) is not None:
            values = self._upload(rows)
            plain[first : first + len(rows)] = values.view(torch.bfloat16) if values.dtype == torch.int16 else values

    def _upload(self, values: NDArray[Any]) -> Tensor:
        return torch.from_numpy(np.array(values.view(np.int16) if values.dtype == np.uint16 else values)).to(
            self.device
        )

    def _fields_of(self, rows: Coded) -> dict[str, Tensor]:
        coding, codes, scales = rows.coding, self._upload(rows.codes), rows.scales
        if coding.scale == "exponent":  # every one of which a bfloat16 holds
            scales = (widen(scales, "exponent").view(np.uint32) >> 16).astype(np.uint16)
        low = _low_bits(coding)
        fields = {"weights": _fold(codes & 2**low - 1, low), "scales": self._upload(scales)}
        if coding.bits > low:
            fields["high"] = _fold(codes >> low, coding.bits - low)
        if rows.offsets is not None:
            fields["offsets"] = self._upload(rows.offsets)
        for name in ("multipliers", "offset_multipliers"):
            if coding.multipliers and (places := getattr(rows, name)) is not None:
                fields[name] = self._upload((places.astype(np.int16) + coding.multipliers.start).astype(np.int8))
        return fields

    def copy(self, first: int, source: DeviceMatrix, source_first: int, count: int) -> None:
        """Take `count` outputs from a matrix of the same storage and inputs."""
        for name in self.fields.keys() & _BY_OUTPUT:
            self.fields[name][first : first + count] = source.fields[name][source_first : source_first + count]

    def finish(self) -> None:
        """Once it is filled, and has its bias and its order."""
        if self.bias.any():
            self.fields["bias"] = self._upload(self.bias)
        if self.order is not None:
            self.fields["order"] = self._upload(self.order.astype(np.int32))
        if self.coding and isinstance(self.coding.values, tuple):
            self.fields["table"] = self._upload(np.array(self.coding.values, np.float32))

    def move(self, device: torch.device) -> None:
        self.fields = {name: field.to(device) for name, field in self.fields.items()}

    def rows(self, first: int, end: int) -> NDArray[Any]:
        """Undo `fill`, for floats."""
        return _download(self.fields["weights"][first:end])

    def floats(self, outputs: Tensor) -> Tensor:
        """These outputs' weights [outputs, depth] on the host, worked out with no kernel."""
        if (coding := self.coding) is None:
            assert self.plain is not None
            return self.plain[outputs.to(self.device)].cpu().float()
        own = {name: self.fields[name][outputs.to(self.device)].cpu() for name in self.fields.keys() & _BY_OUTPUT}
        low = _low_bits(coding)
        codes = _unfold(own["weights"], low) | (_unfold(own["high"], coding.bits - low) << low if "high" in own else 0)
        small = {name: _download(own[name]) for name in own.keys() - {"weights", "high"}}
        for name in small.keys() & {"multipliers", "offset_multipliers"}:
            assert coding.multipliers
            small[name] = (small[name].astype(np.int16) - coding.multipliers.start).astype(np.uint8)
        widened = coding._replace(scale=coding.scale.replace("exponent", "bfloat16"))
        return torch.from_numpy(Coded(widened, codes.numpy(), **small).floats())


def _low_bits(coding: Coding) -> int:
    return 8 if coding.bits == 8 else 4


def _shifts(bits: int, device: torch.device) -> Tensor:
    return torch.arange(0, 8, bits, dtype=torch.uint8, device=device)


def _fold(codes: Tensor, bits: int) -> Tensor:
    shifted: Tensor = codes.unflatten(1, (-1, 8 // bits)) << _shifts(bits, codes.device)
    return shifted.sum(2, dtype=torch.uint8).contiguous().view(torch.int32)


def _unfold(words: Tensor, bits: int) -> Tensor:
    codes: Tensor = words.view(torch.uint8)[..., None] >> _shifts(bits, words.device) & 2**bits - 1
    return codes.flatten(1)


def _download(field: Tensor) -> NDArray[Any]:
    values: NDArray[Any] = field.cpu().numpy()
    return values.view(np.uint16) if values.dtype == np.int16 else values
