"""Converting a document in a process of its own.

PDFium is not thread-safe, and the converters written in Python would keep the GIL from the engine. A small file can
also unpack to gigabytes, take for ever or crash its parser, and none of that may reach the user's process.
"""

from __future__ import annotations

import importlib
import os
import pickle
import subprocess
import sys
import threading
import time
from typing import Literal, NamedTuple

from sideloop_engine.errors import InvalidRequestError

Kind = Literal["pdf", "word", "html"]  # each is a module beside this one, with a `convert`

MAX_SECONDS = 120.0
MAX_MEMORY_BYTES = 1 << 30
MAX_TAGS = 1_000_000  # of HTML, or of a Word file's XML. This refuses at once what would run into the other two
_WATCH_SECONDS = 0.02
_START_SECONDS = 60.0  # the process stops itself, so this counts only if it cannot
_OUT_OF_TIME, _OUT_OF_MEMORY = 71, 72  # exit statuses
_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
_KIND_NAMES = {"pdf": "a PDF", "word": "a Word file", "html": "HTML"}


class Converted(NamedTuple):
    """The fields of a `Document`, but for its name."""

    text: str
    scanned_pages: tuple[int, ...] = ()
    pictures: tuple[bytes, ...] = ()
    note: str = ""


class Order(NamedTuple):
    kind: Kind
    name: str
    content: bytes
    wants_pictures: bool
    max_seconds: float
    max_memory_bytes: int


def convert(kind: Kind, name: str, content: bytes, wants_pictures: bool) -> Converted:
    """Any thread may call this. An interrupt ends the other process."""
    order = Order(kind, name, content, wants_pictures, MAX_SECONDS, MAX_MEMORY_BYTES)
    too_slow = InvalidRequestError(f"{name} takes over {MAX_SECONDS:g} seconds to read. Attach a part of it.")
    try:
        done = subprocess.run(
            [sys.executable, "-c", _PROGRAM, *map(str, sys.path)],
            input=pickle.dumps(order),
            capture_output=True,
            timeout=MAX_SECONDS + _START_SECONDS,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
    except subprocess.TimeoutExpired:
        raise too_slow from None
    if done.returncode == _OUT_OF_TIME:
        raise too_slow
    if done.returncode == _OUT_OF_MEMORY:
        raise too_large(name, f"over {MAX_MEMORY_BYTES >> 20:,} MB")
    if done.returncode:
        last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise InvalidRequestError(f"{name} could not be read: {last_words or 'its reader crashed'}.")
    outcome: Converted | InvalidRequestError = pickle.loads(done.stdout)
    if isinstance(outcome, InvalidRequestError):
        raise outcome
    return outcome


def too_large(name: str, size: str) -> InvalidRequestError:
    return InvalidRequestError(f"{name} is too large to read: it unpacks to {size}. Attach a part of it.")


def check_tags(name: str, count: int) -> None:
    if count > MAX_TAGS:
        raise too_large(name, f"{count:,} tags, and the limit is {MAX_TAGS:,}")


def serve() -> None:
    """The other process: it reads an order from its standard input, and writes the outcome to its output."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that nothing that a library prints gets into the answer
    order: Order = pickle.load(sys.stdin.buffer)
    converter = importlib.import_module(f"{__package__}.{order.kind}")
    threading.Thread(target=_exit_at_limits, args=(order,), daemon=True).start()
    outcome: Converted | InvalidRequestError
    try:
        outcome = converter.convert(order)
    except InvalidRequestError as error:
        outcome = error
    except MemoryError:
        os._exit(_OUT_OF_MEMORY)
    except RecursionError:
        outcome = InvalidRequestError(f"{order.name} is nested too deeply to read. Print it to a PDF.")
    except Exception as error:  # parsers raise all kinds for a broken file
        outcome = InvalidRequestError(
            f"{order.name} is damaged, or is not {_KIND_NAMES[order.kind]}: {str(error).rstrip('.')[:200]}."
        )
    with answers:
        pickle.dump(outcome, answers)


def _exit_at_limits(order: Order) -> None:
    import psutil

    process, deadline = psutil.Process(), time.monotonic() + order.max_seconds
    while time.monotonic() < deadline:
        if process.memory_info().rss > order.max_memory_bytes:
            os._exit(_OUT_OF_MEMORY)
        time.sleep(_WATCH_SECONDS)
    os._exit(_OUT_OF_TIME)
