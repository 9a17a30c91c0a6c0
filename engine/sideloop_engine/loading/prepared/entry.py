"""One file of the cache: arrays, the JSON that refers to them, a label, a trailer, and a digest of all that.

The trailer has a checksum of its own for the JSON and the label, so that listing the cache reads no weights.
"""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import struct
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...system import digests
from .codec import Codec

_TRAILER = struct.Struct("<QQQI")  # the bytes of the arrays, the JSON and the label, and a checksum of the last two
_ALIGNMENT = 64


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
        self.size += digests.DIGEST_BYTES

    def _add(self, piece: NDArray[np.uint8]) -> None:
        self._pieces.append(piece)
        self.size += len(piece)

    def _place(self, array: NDArray[Any]) -> int:
        offset = self.size
        self._add(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
        self._add(np.zeros(-self.size % _ALIGNMENT, np.uint8))
        return offset

    def _stretches(self) -> Iterator[NDArray[np.uint8]]:
        """The content, cut where `Entry.is_sound` cuts it. Each stretch overwrites the one before.

        They are whole huge pages, so that the system can cache and map the file in those.
        """
        stretch = np.empty(digests.PIECE_BYTES, np.uint8)
        filled = 0
        for piece in self._pieces:
            while count := min(len(piece), len(stretch) - filled):
                stretch[filled : filled + count] = piece[:count]
                piece = piece[count:]
                filled += count
                if filled == len(stretch):
                    yield stretch
                    filled = 0
        if filled:
            yield stretch[:filled]

    def write(self, file: BinaryIO, check_cancelled: Callable[[], None]) -> None:
        written = []
        for stretch in self._stretches():
            check_cancelled()
            written.append(digests.of_piece(stretch))
            file.write(stretch.data)
        file.write(digests.joined(written))
        file.flush()
        os.fsync(file.fileno())  # a full disk may show only now


class Entry:
    """Mapped, so it stays whole if its file is removed or replaced. Raises OSError or ValueError if it is no entry."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self.num_bytes = len(self._map)
        if (end := self.num_bytes - digests.DIGEST_BYTES - _TRAILER.size) < 0:
            raise ValueError(f"{path} is cut short")
        start, text_length, label_length, checksum = _TRAILER.unpack_from(self._map, end)
        if start + text_length + label_length != end or zlib.crc32(tail := self._map[start:end]) != checksum:
            raise ValueError(f"{path} is cut short or damaged")
        self._text, self.label = tail[:text_length], Label(*json.loads(tail[text_length:]))

    def close(self) -> None:
        """For one that was never read. Windows removes no file that is mapped."""
        self._map.close()

    def read(self, codec: Codec) -> Any:
        return codec.decode(self._text, np.frombuffer(self._map, np.uint8))

    def is_sound(self, check_cancelled: Callable[[], None]) -> bool:
        """Whether every byte is as it was written. It brings in each page too, so no step waits for the disk."""
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                self._map.madvise(mmap.MADV_HUGEPAGE)
        content = memoryview(self._map)[: -digests.DIGEST_BYTES]
        return digests.of_buffers([content], check_cancelled) == [self._map[-digests.DIGEST_BYTES :]]
