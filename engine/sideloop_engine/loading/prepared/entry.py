"""One file of the cache: arrays, the JSON that refers to them, a label, and a trailer that vouches for the two."""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import struct
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .codec import Codec

_TRAILER = struct.Struct("<QQQI")  # the bytes of the arrays, the JSON and the label, and a checksum of the last two
_ALIGNMENT = 64
_STRIDE = 2**23  # whole huge pages, so that the system can cache and map the file in those


class Label(NamedTuple):
    model: str
    precision: str
    stamps: str  # a digest of the software's versions and the source files' identities


class Draft:
    """An entry that is yet to be written."""

    def __init__(self, codec: Codec, label: Label, value: Any) -> None:
        self._pieces: list[NDArray[np.uint8]] = []
        self.size = 0
        text = codec.encode(value, self._place)
        tail = text + (label_text := json.dumps(label).encode())
        trailer = _TRAILER.pack(self.size, len(text), len(label_text), zlib.crc32(tail))
        self._add(np.frombuffer(tail + trailer, np.uint8))

    def _add(self, piece: NDArray[np.uint8]) -> None:
        self._pieces.append(piece)
        self.size += len(piece)

    def _place(self, array: NDArray[Any]) -> int:
        offset = self.size
        self._add(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
        self._add(np.zeros(-self.size % _ALIGNMENT, np.uint8))
        return offset

    def write(self, file: BinaryIO, check_cancelled: Callable[[], None]) -> None:
        stretch, filled = np.empty(_STRIDE, np.uint8), 0
        for piece in self._pieces:
            while count := min(len(piece), _STRIDE - filled):
                stretch[filled : filled + count], piece = piece[:count], piece[count:]
                if not (filled := (filled + count) % _STRIDE):
                    check_cancelled()
                    file.write(stretch.data)
        file.write(stretch[:filled].data)
        file.flush()
        os.fsync(file.fileno())  # or a power cut could leave the trailer without the arrays


class Entry:
    """Mapped, so it stays whole if its file is removed or replaced. Raises OSError or ValueError if it is no entry."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self.num_bytes = len(self._map)
        end = self.num_bytes - _TRAILER.size
        start, text_length, label_length, checksum = _TRAILER.unpack(self._map[max(end, 0) :].rjust(_TRAILER.size))
        if start + text_length + label_length != end or zlib.crc32(tail := self._map[start:end]) != checksum:
            raise ValueError(f"{path} is cut short or damaged")
        self._text, self.label = tail[:text_length], Label(*json.loads(tail[text_length:]))

    def read(self, codec: Codec) -> Any:
        return codec.decode(self._text, np.frombuffer(self._map, np.uint8))

    def bring_in(self, check_cancelled: Callable[[], None]) -> None:
        """Touch every page, so that no step waits for the disk."""
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                self._map.madvise(mmap.MADV_HUGEPAGE)
        content = np.frombuffer(self._map, np.uint8)
        for start in range(0, len(content), 8 * _STRIDE):
            check_cancelled()
            content[start : start + 8 * _STRIDE : mmap.PAGESIZE].max()
