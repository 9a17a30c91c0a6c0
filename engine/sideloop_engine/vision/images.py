"""Reading a prompt's images, in whichever form they come, within the limits. This runs on the caller's thread."""

from __future__ import annotations

import io
import os
import stat
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..errors import InvalidRequestError, PromptTooLongError
from ..protocol import limits
from ..protocol.checks import brief, check
from .fetching import fetch, read_data_url
from .picture import Picture

_FORMS = "a PIL image, a path, a file, bytes, an array or a data URL"


@dataclass(frozen=True)
class ImagePolicy:
    refusal: str | None = "this model reads only text"  # why it takes no images
    domains: tuple[str, ...] = ()

    def reader(self, allow_local_images: object = True, *, bounded: bool = True) -> ImageReader:
        """A history need not be `bounded` as a whole, since only what fits of it becomes a prompt."""
        return ImageReader(self, check.flag("allow_local_images", allow_local_images), bounded)


class ImageReader:
    """For one prompt, since it keeps count."""

    def __init__(self, policy: ImagePolicy, reads_paths: bool, bounded: bool) -> None:
        self._policy, self._reads_paths, self._bounded = policy, reads_paths, bounded
        self._count = self._pixels = 0

    def check_wanted(self, name: str) -> None:
        if self._policy.refusal:
            raise InvalidRequestError(f"{name} is an image, and {self._policy.refusal}.")

    def read_all(self, images: Any) -> list[Picture]:
        """The value of `images=`: a list, or one alone."""
        if images is None:
            return []
        listed = isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 4 or _is_column(images)
        self._check_count(len(images) if listed else 1)
        return [self.read(f"images[{i}]", image) for i, image in enumerate(images if listed else [images])]

    def read(self, name: str, source: Any, *, must_be_url: bool = False) -> Picture:
        self.check_wanted(name)
        self._check_count(1)
        self._count += 1
        from . import decoding  # imports Pillow

        check_size = partial(self._check_size, name)
        scheme = source[:8].partition(":")[0].lower() if isinstance(source, str) and ":" in source else None
        if scheme == "data":
            source = read_data_url(name, source)
        elif scheme in ("http", "https"):
            source = fetch(name, source, self._policy.domains)
        elif must_be_url or (isinstance(source, str | os.PathLike) and not self._reads_paths):
            check.refuse(name, source, "a data URL or an http(s) URL, since local files are not read here")
        if isinstance(source, Picture):
            check_size(*source.size)
            return source
        if isinstance(source, decoding.Image.Image):  # type: ignore[attr-defined]
            return decoding.from_pil(name, source, check_size)
        if isinstance(source, bytes | bytearray | memoryview):
            return decoding.from_file(name, io.BytesIO(source), check_size)
        if isinstance(source, str | os.PathLike):
            with _open(name, os.fspath(source)) as file:
                return decoding.from_file(f"{name} ({os.path.basename(source)})", file, check_size)
        if hasattr(source, "read"):
            return decoding.from_file(name, source, check_size)
        if hasattr(source, "shape"):
            return decoding.from_array(name, source, check_size)
        check.refuse(name, source, _FORMS)

    def _check_count(self, more: int) -> None:
        if self._count * self._bounded + more > limits.MAX_IMAGES:
            raise PromptTooLongError(f"The prompt has more than {limits.MAX_IMAGES} images, which is the limit.")

    def _check_size(self, name: str, width: int, height: int) -> None:
        if not 0 < width * height <= limits.MAX_IMAGE_PIXELS:
            raise InvalidRequestError(
                f"{name} is {width:,} by {height:,}, and an image must have from 1 to {limits.MAX_IMAGE_PIXELS:,} "
                "pixels. Resize it."
            )
        self._pixels += width * height
        if self._bounded and self._pixels > limits.MAX_PROMPT_PIXELS:
            raise PromptTooLongError(
                f"The prompt's images have over {limits.MAX_PROMPT_PIXELS:,} pixels together. Scale them down."
            )


def _is_column(images: Any) -> bool:
    """A Series, or the array of objects that pandas holds a list in."""
    return hasattr(images, "iloc") or getattr(getattr(images, "dtype", None), "kind", None) in ("O", "U")


def _open(name: str, path: str) -> io.BufferedReader:
    try:
        path = os.path.expanduser(path)
        if not stat.S_ISREG(os.stat(path).st_mode):  # opening a pipe could wait for ever
            raise OSError(0, "It is not a regular file")
        return open(path, "rb")
    except (OSError, ValueError) as error:
        shown = repr(path) if len(path) < 300 else brief(path)
        raise InvalidRequestError(f"{name}, {shown}, cannot be read: {getattr(error, 'strerror', error)}.") from None
