"""A file's content, as a model is to read it."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from sideloop_engine.errors import InvalidRequestError, PromptTooLongError

from .._calls import requests
from .._calls.starting import starter_of
from .._handle import Handle

_MOST_RANGES_NAMED = 8


@dataclass(frozen=True)
class Document:
    """What `sideloop.read_document` gives."""

    name: str
    text: str = dataclasses.field(repr=False)
    """A Word or HTML file's is Markdown. A PDF's has a line such as `[Page 2]` before each page, if it has several."""
    scanned_pages: tuple[int, ...] = ()
    """The pages of a PDF that are pictures, counted from 1."""
    pictures: tuple[bytes, ...] = dataclasses.field(default=(), repr=False)
    """Those pages as JPEG files, for `images=`. Empty if they were not asked for, or are more than a prompt takes."""
    note: str = ""
    """What the user should know of how it was read. Empty if there is nothing to say."""

    def for_model(self, handle: Handle) -> Document:
        """This document as `handle`'s model can take it.

        Returns a copy without `pictures` if the model reads only text. Its `note` says what becomes of scanned pages.
        Raises InvalidRequestError if nothing is left to read, or if the document does not fit the model's context.
        """
        document = self._with_scans_for(handle) if self.scanned_pages else self
        if document.text.strip() or document.pictures:
            document._check_fit(handle)  # noqa: SLF001
        return document

    def _with_scans_for(self, handle: Handle) -> Document:
        pages = _name_pages(self.scanned_pages)
        if handle.takes_images and self.pictures:
            pictures = "pictures" if len(self.pictures) > 1 else "a picture"
            return dataclasses.replace(self, note=f"The model gets scanned {pages} as {pictures}.")
        reason = "they are too many for one prompt" if handle.takes_images else "this model reads only text"
        if not self.text:
            advice = "Attach fewer pages" if handle.takes_images else "Use a vision model"
            raise InvalidRequestError(
                f"{self.name} has no text: its pages are scanned, and {reason}. {advice}, or run OCR on it."
            )
        return dataclasses.replace(self, pictures=(), note=f"The model cannot see scanned {pages}, since {reason}.")

    def _check_fit(self, handle: Handle) -> None:
        prompt = [{"role": "user", "content": self.text}] if starter_of(handle).model().prompts.has_template else None
        try:
            requests.encode(starter_of(handle).model(), prompt or self.text, {"images": self.pictures or None})
        except PromptTooLongError as error:
            if not error.size:
                raise
            raise InvalidRequestError(
                f"{self.name} does not fit: it takes {error.size}, and the model reads {handle.max_model_len:,} "
                "tokens at most. Attach a part of it, or use a longer context."
            ) from None
        except InvalidRequestError:
            pass  # the fault is not the document's size, and the request that has it will name it


def _name_pages(numbers: Sequence[int]) -> str:
    """Such as "page 2", or "pages 1-3, 7"."""
    groups = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    runs = [[number for _, number in group] for _, group in groups]
    named = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:_MOST_RANGES_NAMED])
    num_unnamed = sum(map(len, runs[_MOST_RANGES_NAMED:]))
    return f"page{'s' * (len(numbers) > 1)} {named}" + f" and {num_unnamed} more" * bool(num_unnamed)
