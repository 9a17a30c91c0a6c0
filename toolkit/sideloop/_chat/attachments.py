"""The files that a user attaches to a message."""

from __future__ import annotations

import base64
import mimetypes
import re
import threading
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from sideloop_engine.errors import InvalidRequestError
from sideloop_engine.text.messages import content_of
from sideloop_engine.vision.picture import Picture

from .._calls.starting import starter_of
from .._documents.reading import check_size, read_document
from .._handle import Handle
from .records import File, ScannedPage

_PICTURE_SUFFIXES = (".heic", ".heif", ".webp", ".avif")  # which some systems' tables lack
_readers = threading.BoundedSemaphore(4)  # a user may drop a whole folder, and each document takes a process


def read_file(handle: Handle, name: str, content: bytes, *, with_data: bool = False) -> tuple[File, list[Picture]]:
    """`with_data` puts scanned pages into the record, for a front end that will send them back."""
    kind = mimetypes.guess_type(name)[0] or ""
    is_picture = (kind.startswith("image/") and "xml" not in kind) or PurePath(name).suffix.lower() in _PICTURE_SUFFIXES
    if not is_picture:
        return _read_document(handle, name, content, with_data)
    check_size(name, content)
    if not handle.takes_images:
        raise InvalidRequestError(f"{name} is a picture, and this model reads only text.")
    picture = starter_of(handle).history_reader({}).read(name, content)
    return picture_file(name, picture), [picture]


def _read_document(handle: Handle, name: str, content: bytes, with_data: bool) -> tuple[File, list[Picture]]:
    with _readers:
        document = read_document(content, name, pictures=handle.takes_images).for_model(handle)
    file = File(name=name, text=document.text)
    if document.note:
        file["note"] = document.note
    pictures = starter_of(handle).history_reader({}).read_all(document.pictures)
    for number, jpeg, picture in zip(document.scanned_pages, document.pictures, pictures, strict=False):
        page = ScannedPage(name=f"{name}, page {number}", thumbnail=_thumbnail(picture))
        if with_data:
            page["data"] = base64.b64encode(jpeg).decode()
        file.setdefault("pages", []).append(page)
    return file, pictures


def picture_file(name: str, picture: Picture) -> File:
    return File(name=name, thumbnail=_thumbnail(picture))


def _thumbnail(picture: Picture) -> str:
    return f"data:image/jpeg;base64,{base64.b64encode(picture._repr_jpeg_()).decode()}"


def sent_pictures(files: Sequence[File]) -> list[File]:
    """Those whose bytes came with a message, in order, with each scanned page as a file of its own."""
    parts: list[File | ScannedPage] = [part for file in files for part in (file, *file.get("pages", ()))]
    return [File(name=part["name"], data=part["data"]) for part in parts if "data" in part]


def user_content(text: str, files: Sequence[File], pictures: Sequence[Picture]) -> Any:
    """Pictures first, then each document under its name, and last the question about them."""
    texts = [*(_shown(file) for file in files if "text" in file), *[text] * bool(text)]
    images = [{"type": "image", "image": picture} for picture in pictures]
    return content_of([*images, *[{"type": "text", "text": "\n\n".join(texts)}] * bool(texts)])


def _shown(file: File) -> str:
    if file.get("pages") and not file["text"]:
        return f"{file['name']} is scanned, and the pictures show its pages."
    return _fenced(file["name"], file["text"])


def _fenced(name: str, text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return "\n".join([f"{name}:", fence, text.removesuffix("\n"), fence])
