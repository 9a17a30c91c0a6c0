"""Telling what kind of file something is, and reading it."""

from __future__ import annotations

import os
from pathlib import PurePath

from sideloop_engine.errors import InvalidRequestError
from sideloop_engine.protocol.checks import check

from .conversion import Kind, convert
from .document import Document
from .plain_text import decode

MAX_FILE_BYTES = 32 << 20
_HTML_SUFFIXES = (".html", ".htm", ".xhtml")
_PDF_START, _ZIP_START = b"%PDF-", b"PK\x03\x04"
_OLD_OFFICE_START = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"  # also that of a .docx with a password
_ENCRYPTED_PART = "EncryptedPackage".encode("utf-16-le")


def read_document(
    source: str | os.PathLike[str] | bytes, name: str | None = None, *, as_source: bool = False, pictures: bool = True
) -> Document:
    """Read a text, PDF, Word (.docx) or HTML file. Nothing is fetched, and no script runs.

    `source` is a path, or the file's bytes. `name` is what messages call it, by default its path. HTML is known by
    the end of that name, and the other kinds by their content. With `as_source` the file is taken as plain text,
    whatever its name. With `pictures=False`, a PDF's scanned pages are listed but not drawn.

    Returns a `Document`. Raises OSError if the path cannot be read, and InvalidRequestError for a file that is
    locked, damaged, too large, without any content or of another kind.
    """
    if isinstance(source, bytes):
        content, name = source, name or "The file"
    elif isinstance(source, str | os.PathLike):
        with open(source, "rb") as file:
            content, name = file.read(MAX_FILE_BYTES + 1), name or os.fspath(source)
    else:
        check.refuse("source", source, "a path or bytes")
    check_size(name, content)
    if as_source or (kind := _kind(name, content)) is None:
        return Document(name, decode(name, content))
    converted = convert(kind, name, content, pictures)
    return Document(name, converted.text, converted.scanned_pages, converted.pictures, converted.note)


def check_size(name: str, content: bytes) -> None:
    if len(content) > MAX_FILE_BYTES:
        raise InvalidRequestError(f"{name} is too large. The limit is {MAX_FILE_BYTES >> 20} MB.")


def _kind(name: str, content: bytes) -> Kind | None:
    """None for plain text."""
    suffix = PurePath(name).suffix.lower()
    if content.startswith(_OLD_OFFICE_START):
        if _ENCRYPTED_PART in content:
            raise InvalidRequestError(f"{name} is locked with a password. Save a copy without one.")
        raise InvalidRequestError(f"{name} is in an old Office format, such as .doc. Save it as .docx or PDF.")
    if content.startswith(_PDF_START):
        return "pdf"
    if suffix == ".docx" or (content.startswith(_ZIP_START) and b"word/document" in content):
        return "word"
    if suffix == ".pdf":
        return "pdf"
    return "html" if suffix in _HTML_SUFFIXES else None
