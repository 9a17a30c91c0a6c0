"""A PDF's text, and its scanned pages as pictures."""

from __future__ import annotations

import contextlib
import io
import re
from functools import partial
from typing import NamedTuple

import pypdfium2 as pdfium

from sideloop_engine.errors import InvalidRequestError
from sideloop_engine.protocol import limits

from .conversion import Converted, Order

_PICTURE_SIDE, _GLANCE_SIDE = 1600, 200  # pixels, of a page's longer side
_STAMP_CHARACTERS = 100  # a scanner's app may add this much text to a page: its own name, a date, a number
_SCAN_SHARE = 0.5  # of a page that images cover
_JOINT = re.compile(r"(?<=\S)(\r\n(?=\S)|(?=[-\u2212]?[0-9]))")  # a line's end, or the place before a digit
_SMALLER, _NEAR = 0.9, 0.2  # as shares of a character's height
_LOCKED = (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY)
# PDFium marks a hyphen that ends a line with U+FFFE, and joins the two lines.
_CLEANED = str.maketrans({"\ufffe": "-", "\r": None, "\0": None})


class _Box(NamedTuple):
    left: float
    bottom: float
    right: float
    top: float


def convert(order: Order) -> Converted:
    try:
        pdf = pdfium.PdfDocument(order.content)
    except pdfium.PdfiumError as error:
        if error.err_code in _LOCKED:
            raise InvalidRequestError(f"{order.name} is locked with a password. Save a copy without one.") from None
        raise
    pdf.init_forms()
    sections, scanned, has_text = [], [], False
    for number in range(1, len(pdf) + 1):
        text = _text(pdf, number)
        has_text = has_text or bool(text)
        with contextlib.closing(pdf[number - 1]) as page:
            if _is_scanned(page, text):
                scanned.append(number)
                sections.append(f"[Page {number}, which is scanned]\n{text}".strip())
            elif text:
                sections.append(f"[Page {number}]\n{text}" if len(pdf) > 1 else text)
    if not sections:
        raise InvalidRequestError(f"{order.name} has no text: its pages are blank.")
    drawn = scanned if order.wants_pictures and len(scanned) <= limits.MAX_IMAGES else []
    pictures = tuple(_jpeg(pdf, number) for number in drawn)
    return Converted("\n\n".join(sections) if has_text else "", tuple(scanned), pictures)


def _text(pdf: pdfium.PdfDocument, number: int) -> str:
    """With what was filled into its forms, which flattening makes a part of the page from its next load on."""
    with contextlib.closing(pdf[number - 1]) as page:
        pdfium.raw.FPDFPage_Flatten(page, pdfium.raw.FLAT_NORMALDISPLAY)
    with contextlib.closing(pdf[number - 1]) as page:
        characters = page.get_textpage()
        text = _JOINT.sub(partial(_mend_joint, characters), characters.get_text_range())
    return text.translate(_CLEANED).strip()


def _mend_joint(characters: pdfium.PdfTextPage, joint: re.Match[str]) -> str:
    """PDFium may break a line where text is raised or lowered, and otherwise gives ten squared as 102."""
    offset = len(joint.string[: joint.start()].encode("utf-16-le")) // 2
    offsets = offset - 1, offset + len(joint[0])
    indices = [pdfium.raw.FPDFText_GetCharIndexFromTextIndex(characters, each) for each in offsets]
    if min(indices) < 0:
        return joint[0]
    before, after = (_Box(*characters.get_charbox(index, loose=True)) for index in indices)
    height = before.top - before.bottom
    if abs(after.left - before.right) > _NEAR * height or after.bottom >= before.top or after.top <= before.bottom:
        return joint[0]
    is_smaller = after.top - after.bottom < _SMALLER * height
    return "^" if is_smaller and after.bottom - before.bottom > _NEAR * height else ""


def _is_scanned(page: pdfium.PdfPage, text: str) -> bool:
    """Without text, any page that is not blank counts, since letters may also be drawn as outlines."""
    if not text:
        darkest, lightest = _drawn(page, _GLANCE_SIDE).to_pil().convert("L").getextrema()
        return bool(darkest != lightest)
    if len(text) > _STAMP_CHARACTERS:
        return False
    covered = sum(map(_area, page.get_objects([pdfium.raw.FPDF_PAGEOBJ_IMAGE])))
    return bool(covered >= _SCAN_SHARE * page.get_width() * page.get_height())


def _area(image: pdfium.PdfObject) -> float:
    """On the page. An image is a unit square, which its own matrix and those of the forms around it scale."""
    area, placed = 1.0, image
    while placed is not None:
        matrix = placed.get_matrix()
        area *= abs(matrix.a * matrix.d - matrix.b * matrix.c)
        placed = placed.container
    return area


def _drawn(page: pdfium.PdfPage, longer_side: int) -> pdfium.PdfBitmap:
    return page.render(scale=longer_side / max(page.get_size()))


def _jpeg(pdf: pdfium.PdfDocument, number: int) -> bytes:
    with contextlib.closing(pdf[number - 1]) as page:
        _drawn(page, _PICTURE_SIDE).to_pil().convert("RGB").save(file := io.BytesIO(), "JPEG", quality=85)
    return file.getvalue()
