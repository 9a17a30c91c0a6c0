"""A decoded image."""

from __future__ import annotations

import hashlib
import io
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from PIL.Image import Image

_THUMBNAIL_SIDE = 240


@dataclass(frozen=True, repr=False)
class Picture:
    """Upright RGB pixels that cannot change. A conversation's messages hold their images in this form."""

    size: tuple[int, int]  # width and height
    pixels: bytes

    @cached_property
    def digest(self) -> bytes:
        digest = hashlib.sha256(str(self.size).encode())
        digest.update(self.pixels)
        return digest.digest()

    def to_pil(self) -> Image:
        from PIL import Image

        return Image.frombytes("RGB", self.size, self.pixels)

    @cached_property
    def _thumbnail(self) -> bytes:
        image, file = self.to_pil(), io.BytesIO()
        image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
        image.save(file, "JPEG", quality=85)
        return file.getvalue()

    def _repr_jpeg_(self) -> bytes:
        return self._thumbnail

    def __repr__(self) -> str:
        """Stored batches know a row's images by this, so it must not change within their format version."""
        return f"<sideloop.Picture {self.size[0]}x{self.size[1]} {self.digest[:16].hex()}>"
