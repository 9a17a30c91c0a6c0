"""Showing a step's images to stock modules."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ...protocol.plan import Sight


@contextlib.contextmanager
def showing(model: Any, sights: Sequence[tuple[int, Sight]]) -> Iterator[None]:
    """Each sight comes with its chunk's first row."""

    def replace_embeddings(module: Any, arguments: Any, embedded: Tensor) -> None:
        for first_row, sight in sights:
            for row, given in sight.embeddings:
                embedded[..., first_row + row : first_row + row + len(given), :] = torch.from_numpy(given)

    def replace_angles(module: Any, arguments: Any, angles: tuple[Tensor, ...]) -> None:
        for first_row, sight in sights:
            if sight.places:
                places = torch.tensor(sight.places, device=angles[0].device).T  # an axis for each row of a batch
                axes = torch.tensor([*sight.axes] * 2, device=places.device).expand(1, len(sight.places), -1)
                for target, by_axis in zip(angles, module.forward(angles[0], places), strict=True):
                    target[:, first_row : first_row + len(sight.places)] = by_axis.gather(0, axes)

    with contextlib.ExitStack() as hooks:
        if any(sight.embeddings for _, sight in sights):
            hooks.enter_context(model.get_input_embeddings().register_forward_hook(replace_embeddings))
        if any(sight.places for _, sight in sights):
            hooks.enter_context(model.model.rotary_emb.register_forward_hook(replace_angles))
        yield
