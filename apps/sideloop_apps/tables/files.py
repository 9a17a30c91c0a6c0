"""Choosing a format by a file's name, and writing a file whole or not at all."""

from __future__ import annotations

import contextlib
import glob
import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import sideloop

from . import delimited, excel, json_lines, parquet
from .table import Reading, Table, TableError

_OPTIONS = ("encoding", "delimiter", "quote", "sheet")


@dataclass(frozen=True)
class _Format:
    read: Callable[[Path, Reading], Table]
    write: Callable[[Path, Table], None] | None
    options: tuple[str, ...] = ()  # the fields of a Reading that it honours


_DELIMITED = ("encoding", "delimiter", "quote")
_FORMATS = {
    ".csv": _Format(delimited.read, delimited.write, _DELIMITED),
    ".tsv": _Format(partial(delimited.read, delimiter="\t"), partial(delimited.write, delimiter="\t"), _DELIMITED),
    # Excel's name for its tab-separated files
    ".txt": _Format(partial(delimited.read, usual_delimiter="\t"), None, _DELIMITED),
    ".jsonl": _Format(json_lines.read, json_lines.write, ("encoding",)),
    ".ndjson": _Format(json_lines.read, json_lines.write, ("encoding",)),
    ".parquet": _Format(parquet.read, parquet.write),
    ".xlsx": _Format(excel.read, excel.write, ("sheet",)),
    ".xlsm": _Format(excel.read, None, ("sheet",)),
}


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except (TableError, OSError, OverflowError) as error:  # Arrow has dates that Python has not
        reason = f"{error.strerror}." if isinstance(error, OSError) and error.strerror else error
        raise sideloop.InvalidRequestError(f"{path}: {reason}") from None


def read_table(path: Path, reading: Reading) -> Table:
    """The table has each of the wanted columns, once."""
    with _naming(path):
        if (kind := _FORMATS.get(path.suffix.lower())) is None:
            raise TableError(f"its name tells no format that can be read. Save it as one of {', '.join(_FORMATS)}.")
        for option in _OPTIONS:
            if getattr(reading, option) is not None and option not in kind.options:
                raise TableError(f"--{option} has no meaning for a {path.suffix} file.")
        if not (table := kind.read(path, reading)).columns:
            raise TableError("it is empty.")
        for name in reading.wanted:
            table.column(name)
        return table


class Output:
    """A file to be written. If `path` is a link, that stays, and its target is replaced.

    An earlier file keeps its permissions. A new one gives others no more access than they have to `source`.
    """

    def __init__(self, path: Path, source: Path | None = None) -> None:
        self._path, self._target = path, Path(os.path.realpath(path))
        self._source = source
        with _naming(path):
            if (kind := _FORMATS.get(path.suffix.lower())) is None or kind.write is None:
                endings = ", ".join(ending for ending, kind in _FORMATS.items() if kind.write)
                raise TableError(f"the output's name must end in one of {endings}.")
            if not self._target.parent.is_dir():
                raise TableError(f"there is no folder {self._target.parent}.")
            if self._target.exists() and not (self._target.is_file() and os.access(self._target, os.W_OK)):
                raise TableError("it exists, and is not a file that may be written.")
            if kind.write is excel.write:
                excel.check_replaceable(self._target)
        self._write = kind.write

    def rehearse(self, table: Table) -> None:
        """Raise now what `write` would raise after hours of work, and leave nothing behind."""
        with self._draft(table):
            pass

    def write(self, table: Table) -> None:
        with self._draft(table) as draft:
            with open(draft, "r+b") as file:
                os.fsync(file.fileno())
            os.replace(draft, self._target)

    @contextlib.contextmanager
    def _draft(self, table: Table) -> Iterator[Path]:
        folder, name = self._target.parent, self._target.name
        draft = folder / f".{name}.{os.getpid()}.draft"
        with _naming(self._path):
            for killed in folder.glob(f".{glob.escape(name)}.[0-9]*.draft"):
                killed.unlink(missing_ok=True)
            source_mode = 0o666 if self._source is None else self._source.stat().st_mode
            draft.touch(mode=0o600 | (source_mode & 0o066), exist_ok=False)
            try:
                with contextlib.suppress(OSError):  # there is no earlier output, or the disk has no modes
                    shutil.copymode(self._target, draft)
                self._write(draft, table)
                yield draft
            finally:
                draft.unlink(missing_ok=True)
