"""Where a prompt's images lie among its tokens, and what that means for each chunk of it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from ..errors import InvalidRequestError
from ..protocol.plan import ImageSpan, RopePosition
from .families import Expansion
from .picture import Picture

if TYPE_CHECKING:
    from numpy.typing import NDArray


@dataclass(frozen=True)
class PlacedImage:
    picture: Picture
    digest: bytes  # the picture's, taken here so that the caller's thread does the hashing
    runs: tuple[range, ...]  # the positions that take its embeddings, in order
    grid: tuple[int, int] | None
    axes: tuple[int, ...]
    two_way: bool = False

    @property
    def num_tokens(self) -> int:
        return sum(map(len, self.runs))


class ImageMarks(NamedTuple):
    """What a prompt needs to know of a `VisionFamily` before it has any image."""

    marker: str
    placeholder: str
    margin: str
    axes: tuple[int, ...]
    two_way: bool
    marker_id: int
    token_id: int  # of the positions that take embeddings


@dataclass(frozen=True)
class ImageExpander:
    marks: ImageMarks
    expansion: Callable[[int, int], Expansion]  # for a width and a height

    def expand(
        self, tokens: Sequence[int], pictures: Sequence[Picture], encode: Callable[[str], list[int]]
    ) -> tuple[list[int], tuple[PlacedImage, ...]]:
        """Expand each marker."""
        if (found := tokens.count(self.marks.marker_id)) != len(pictures):
            raise InvalidRequestError(
                f"There are {len(pictures)} images, and the prompt has {found} of {self.marks.marker}. Raw text "
                "and token ids need one for each image, and a chat template may show only a user's images."
            )
        expanded: list[int] = []
        placed: list[PlacedImage] = []
        for token in tokens:
            if token != self.marks.marker_id:
                expanded.append(token)
                continue
            picture = pictures[len(placed)]
            try:
                text, grid = self.expansion(*picture.size)
            except ValueError as error:
                raise InvalidRequestError(
                    "The model cannot take an image of {:,} by {:,}: {}.".format(*picture.size, error)
                ) from None
            runs = []
            for value, group in itertools.groupby(encode(text)):
                start = len(expanded)
                expanded += group
                runs += [range(start, len(expanded))] * (value == self.marks.token_id)
            placed.append(PlacedImage(picture, picture.digest, tuple(runs), grid, self.marks.axes, self.marks.two_way))
        return expanded, tuple(placed)


class ImageLayout:
    """A prompt's images with their embeddings."""

    def __init__(self, images: Sequence[PlacedImage], embeddings: Mapping[bytes, NDArray[Any]]) -> None:
        self._runs: list[tuple[range, NDArray[Any]]] = []
        self._rope_positions: list[RopePosition] = []  # up to the last image's end
        self._shift, self._axes, self._two_way = 0, images[0].axes, images[0].two_way
        for image in images:
            starts = itertools.accumulate(map(len, image.runs), initial=0)
            self._runs += [(run, embeddings[image.digest][n:]) for run, n in zip(image.runs, starts, strict=False)]
            if image.grid:
                self._add_grid(image.runs[0], *image.grid)

    def _add_grid(self, run: range, rows: int, columns: int) -> None:
        corner = run.start + self._shift
        self._rope_positions += [(n, n, n) for n in range(len(self._rope_positions) + self._shift, corner)]
        self._rope_positions += [
            (corner, corner + row, corner + column) for row in range(rows) for column in range(columns)
        ]
        self._shift = corner + max(rows, columns) - run.stop

    def image_span(self, start: int, end: int) -> ImageSpan:
        embeddings = [
            (low - start, rows[low - run.start : high - run.start])
            for run, rows in self._runs
            if (low := max(start, run.start)) < (high := min(end, run.stop))
        ]
        return ImageSpan(embeddings, self._shift, self._rope_positions[start:end], self._axes, self._two_way)
