"""Showing a step's images to stock modules."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ...protocol.plan import ImageSpan


@contextlib.contextmanager
def showing(model: Any, image_spans: Sequence[tuple[int, ImageSpan]]) -> Iterator[None]:
    """Each image span comes with its chunk's first row."""

    def replace_embeddings(module: Any, arguments: Any, embedded: Tensor) -> None:
        for first_row, image_span in image_spans:
            for row, given in image_span.embeddings:
                embedded[..., first_row + row : first_row + row + len(given), :] = torch.from_numpy(given)

    def replace_angles(module: Any, arguments: Any, angles: tuple[Tensor, ...]) -> None:
        for first_row, image_span in image_spans:
            if image_span.rope_positions:
                count, device = len(image_span.rope_positions), angles[0].device
                positions = torch.tensor(image_span.rope_positions, device=device).T  # an axis for each row of a batch
                axes = torch.tensor([*image_span.axes] * 2, device=device).expand(1, count, -1)
                for target, by_axis in zip(angles, module.forward(angles[0], positions), strict=True):
                    target[:, first_row : first_row + count] = by_axis.gather(0, axes)

    with contextlib.ExitStack() as hooks:
        if any(image_span.embeddings for _, image_span in image_spans):
            hooks.enter_context(model.get_input_embeddings().register_forward_hook(replace_embeddings))
        if any(image_span.rope_positions for _, image_span in image_spans):
            hooks.enter_context(model.model.rotary_emb.register_forward_hook(replace_angles))
        yield
