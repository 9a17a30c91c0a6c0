"""A GGUF file's settings and its table of tensors.

The `gguf` package's reader takes seconds over a large vocabulary, and trusts every count.
"""

from __future__ import annotations

import itertools
import math
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...errors import LoadError
from ..filenames import PART
from ..files import ModelFiles

_MAGIC = b"GGUF"
_MOST_HEADER_BYTES, _MOST_ITEMS, _MOST_ENTRIES = 2**27, 2**22, 2**17
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_FLOAT32, _STRING, _ARRAY = 6, 8, 9
_LENGTH = struct.Struct("<Q")
_NOT_MODELS = {
    "clip": "an image projector (mmproj)",
    "mmproj": "an image projector (mmproj)",
    "adapter": "a LoRA adapter",
    "imatrix": "an importance matrix",
}


class Entry(NamedTuple):
    """Of a tensor."""

    path: Path
    kind: str  # such as Q4_K
    shape: tuple[int, ...]  # in torch's order
    offset: int
    row_bytes: int

    @property
    def num_rows(self) -> int:
        return math.prod(self.shape[:-1])


@dataclass(frozen=True)
class GgufFile:
    """With all its parts."""

    path: Path
    settings: dict[str, Any]
    entries: dict[str, Entry]

    @property
    def architecture(self) -> str:
        return str(self.settings.get("general.architecture"))


def is_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


class _Parser:
    def __init__(self, path: Path, content: mmap.mmap) -> None:
        self._path, self._content, self._at = path, content, len(_MAGIC)
        self._end = min(len(content), _MOST_HEADER_BYTES)

    def _take(self, size: int) -> int:
        """Where they start."""
        if self._at + size > self._end:
            limit = "its end" if self._at + size > len(self._content) else f"{_MOST_HEADER_BYTES >> 20} MiB"
            raise ValueError(f"its header runs past {limit}")
        self._at += size
        return self._at - size

    def _number(self, code: str) -> Any:
        return struct.unpack_from(f"<{code}", self._content, self._take(struct.calcsize(f"<{code}")))[0]

    def _count(self, things: str, most: int, code: str = "Q") -> int:
        if (count := int(self._number(code))) > most:
            raise ValueError(f"its header counts {count:,} {things}, and the limit is {most:,}")
        return count

    def _text(self) -> str:
        start = self._take(_LENGTH.unpack_from(self._content, self._take(_LENGTH.size))[0])
        return self._content[start : self._at].decode(errors="replace")

    def _value(self, key: str) -> Any:
        kind, count = self._number("I"), None
        if kind == _ARRAY:
            kind, count = self._number("I"), self._count(f"items in {key}", _MOST_ITEMS)
        if kind == _STRING:
            return self._text() if count is None else [self._text() for _ in range(count)]
        if kind not in _NUMBERS:
            raise ValueError(f"its setting {key!r} has the unknown type {kind}")
        if count is None:  # the shortest decimal is what the model's config had
            return float(str(np.float32(self._number("f")))) if kind == _FLOAT32 else self._number(_NUMBERS[kind])
        layout = struct.Struct(f"<{count}{_NUMBERS[kind]}")
        return list(layout.unpack_from(self._content, self._take(layout.size)))

    def _entry(self, name: str) -> Entry:
        import gguf

        sizes = [self._number("Q") for _ in range(self._count(f"dimensions in {name}", 4, "I"))] or [1]
        number, offset = self._number("I"), self._number("Q")
        if number not in gguf.GGML_QUANT_SIZES:
            raise LoadError(
                f"{name} in {self._path} has the unknown type {number}. "
                "Upgrade the gguf package, or choose another file, such as Q4_K_M."
            )
        kind, (block, block_bytes) = gguf.GGMLQuantizationType(number).name, gguf.GGML_QUANT_SIZES[number]
        if sizes[0] % block or 0 in sizes:
            raise ValueError(f"{name} has the sizes {sizes}, which {kind} cannot hold")
        return Entry(self._path, kind, tuple(reversed(sizes)), offset, sizes[0] // block * block_bytes)

    def parse(self) -> GgufFile:
        if (version := self._number("I")) not in (2, 3):
            raise ValueError(
                "it is big-endian" if version in (2 << 24, 3 << 24) else f"it says version {version}, not 2 or 3"
            )
        num_tensors, num_settings = self._count("tensors", _MOST_ENTRIES), self._count("settings", _MOST_ENTRIES)
        settings = {(key := self._text()): self._value(key[:80]) for _ in range(num_settings)}
        entries = {(name := self._text()): self._entry(name[:80]) for _ in range(num_tensors)}
        if len(entries) < num_tensors:
            raise ValueError("two tensors have the same name")
        alignment = settings.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1 or any(e.offset % alignment for e in entries.values()):
            raise ValueError("its tensors are not aligned as it says")
        start = -(-self._at // alignment) * alignment
        entries = {name: entry._replace(offset=start + entry.offset) for name, entry in entries.items()}
        places = sorted((e.offset, e.offset + e.num_rows * e.row_bytes, name) for name, e in entries.items())
        if (end := max((place[1] for place in places), default=0)) > len(self._content):
            raise ValueError(f"it is cut short, with {len(self._content):,} of {end:,} bytes")
        for earlier, later in itertools.pairwise(places):
            if earlier[1] > later[0]:
                raise ValueError(f"{earlier[2]} overlaps {later[2]}")
        return GgufFile(self._path, settings, entries)


def read_part(path: Path) -> GgufFile:
    try:
        if not is_gguf(path):
            raise ValueError("it does not start with GGUF")
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return _Parser(path, content).parse()
    except ValueError as error:
        raise LoadError(f"{path} is not a whole GGUF file: {error}. Download or copy it again.") from error


def read_gguf(files: ModelFiles, filename: str) -> GgufFile:
    """`filename` may be any of its parts. They are downloaded if need be."""

    def part(number: int) -> GgufFile:
        name = PART.sub(rf"-{number:05}-of-\2", filename)
        if not (path := files.fetch(name)).is_file():
            raise LoadError(f"{files.name!r} lacks the {'part' if named else 'file'} {name}.")
        return read_part(path)

    named = PART.search(filename)
    first = part(1)
    if kind := _NOT_MODELS.get(str(first.settings.get("general.type"))) or _NOT_MODELS.get(first.architecture):
        raise LoadError(f"{first.path} is {kind}, not a language model. Choose the model's own GGUF file.")
    count = first.settings.get("split.count") or 1
    if count != 1 and not (named and isinstance(count, int) and int(named[2]) == count):
        raise LoadError(
            f"{first.path} is one of {count} parts. Keep them together, with names that end like -00001-of-00002.gguf."
        )
    entries = dict(first.entries)
    for number in range(2, count + 1):
        entries |= part(number).entries
    if len(entries) != (wanted := first.settings.get("split.tensors.count", len(entries))):
        raise LoadError(f"The parts of {first.path} have {len(entries)} tensors, not {wanted}. Download them again.")
    return GgufFile(first.path, first.settings, entries)
