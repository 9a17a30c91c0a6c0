"""A tower as transformers' own modules, on any device."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray

from ..modules.copies import make_copy
from ..modules.mps import give_way
from ..runners.base import Spawn
from ..runners.eager.context import DeviceContext, hook_layers
from .families import Inputs, VisionFamily
from .slicing import Slicing


class EagerEncoder:
    def __init__(self, model: Any, family: VisionFamily, device: torch.device, dtype: torch.dtype) -> None:
        self._model = make_copy(model, {}, (), device, None, cast_to=dtype, private=True).module
        hook_layers(self._model)
        self._family, self._context, self._dtype = family, DeviceContext(device), dtype
        if self._context.stream is not None:
            self._context.stream.wait_stream(torch.cuda.current_stream(device))

    def started(self, spawn: Spawn) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def encode(self, inputs: Inputs, between_layers: Callable[[], None]) -> NDArray[Any]:
        def pause() -> None:
            between_layers()
            give_way(device)

        rows, device = [], self._context.device
        with self._context.running(pause), Slicing(pause) if device.type == "cpu" else contextlib.nullcontext():
            tensors = {
                name: value.to(device, self._dtype if value.is_floating_point() else None)
                for name, value in inputs.items()
                if name.startswith(("pixel_", "image_grid"))
            }
            for piece in self._family.pieces(tensors):
                features = self._model.get_image_features(**piece, return_dict=True).pooler_output
                rows += [part.reshape(-1, part.shape[-1]).float().cpu() for part in features]
            embeddings: NDArray[Any] = torch.cat(rows).numpy()
            return embeddings
