"""Digests of gigabytes, at about the speed of memory. They reveal damage and edits, but not forgery.

Content is cut into pieces, which threads digest side by side, and its digest is that of the pieces' digests.
Batch checkpoints depend on the results, so the recipe must not change within their format version.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import xxhash

from . import hardware

DIGEST_BYTES = 16
PIECE_BYTES = 2**25
_READ_BYTES = 2**20


def of_piece(content: Any) -> bytes:
    return xxhash.xxh3_128(content).digest()  # this form gives up the GIL


def joined(digests: Iterable[bytes]) -> bytes:
    return of_piece(b"".join(digests))


def of_buffers(buffers: Sequence[memoryview], check_cancelled: Callable[[], None] = lambda: None) -> list[bytes]:
    """The digest of each. They must be buffers of bytes, in one dimension."""
    return _of_contents([(len(each), partial(_of_slice, each)) for each in buffers], check_cancelled)


def of_files(paths: Sequence[Path], check_cancelled: Callable[[], None]) -> list[bytes]:
    """The digest of each. They are read and not mapped, since a mapped file that shrinks would kill the process."""
    return _of_contents([(path.stat().st_size, partial(_of_stretch, path)) for path in paths], check_cancelled)


def _of_slice(buffer: memoryview, start: int) -> bytes:
    return of_piece(buffer[start : start + PIECE_BYTES])


def _of_stretch(path: Path, start: int) -> bytes:
    digest = xxhash.xxh3_128()
    buffer = memoryview(bytearray(_READ_BYTES))
    with path.open("rb") as file:
        file.seek(start)
        for _ in range(PIECE_BYTES // _READ_BYTES):
            digest.update(buffer[: file.readinto(buffer)])
    return digest.digest()


def _of_contents(
    contents: Sequence[tuple[int, Callable[[int], bytes]]], check_cancelled: Callable[[], None]
) -> list[bytes]:
    """Each content is its size, and a function from an offset to the digest of the piece that starts there."""
    pieces = [[partial(digest, start) for start in range(0, size, PIECE_BYTES)] for size, digest in contents]
    num_helpers = sum(size for size, _ in contents) // PIECE_BYTES
    done = _call_side_by_side([piece for own in pieces for piece in own], num_helpers, check_cancelled)
    return [joined(done[piece] for piece in own) for own in pieces]


def _call_side_by_side(
    calls: Sequence[Callable[[], bytes]], most_helpers: int, check_cancelled: Callable[[], None]
) -> dict[Callable[[], bytes], bytes]:
    """The helpers are plain threads, since an executor refuses work once the main thread has ended."""
    results: dict[Callable[[], bytes], bytes] = {}
    waiting = iter(calls)  # each thread takes the next that nobody has

    def assist() -> None:
        with contextlib.suppress(Exception):  # the caller tries a failed call again, and gets its error
            for call in waiting:
                results[call] = call()

    num_helpers = most_helpers and min(most_helpers, hardware.default_threads() - 1)
    helpers = [threading.Thread(target=assist, name="sideloop-digest", daemon=True) for _ in range(num_helpers)]
    try:
        for helper in helpers:
            helper.start()
        for call in waiting:
            check_cancelled()
            results[call] = call()
    finally:
        for _ in waiting:  # after a cancel, this leaves the helpers nothing more to take
            pass
    for helper in helpers:
        helper.join()
    return {call: results.get(call) or call() for call in calls}
