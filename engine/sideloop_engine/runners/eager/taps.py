"""Steering and reading a transformers model's layers, with forward hooks that last for one step."""

from __future__ import annotations

import contextlib
from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...errors import UnsupportedError
from ...modules.staging import find_layers
from ...protocol.plan import Chunk, Interior, States

# Given how many rows a layer has put out: each tap among them, with its rows and the first one's position.
Locate = Callable[[int], Sequence[tuple["Tap", slice, int]]]


def interior_of(model: Any) -> Interior | None:
    try:
        return Interior(len(find_layers(model)[1]), int(model.config.get_text_config(decoder=True).hidden_size))
    except (UnsupportedError, AttributeError, TypeError):
        return None


class Tap:
    """One chunk's steering, and what has been read for it in this step."""

    def __init__(self, chunk: Chunk) -> None:
        self._steering, self._reading = chunk.steering, chunk.reading
        self._rows: dict[int, list[Tensor]] = {layer: [] for layer in (chunk.reading.layers if chunk.reading else ())}
        self._counts = dict.fromkeys(self._rows, 0)
        self.layers = {*chunk.steering, *self._rows}

    def visit(self, layer: int, rows: Tensor, first_position: int) -> None:
        """A model without a cache shows the same positions again, and they are read once."""
        if layer in self._steering:
            rows += torch.tensor(self._steering[layer]).to(rows)
        if self._reading and layer in self._rows:
            new = rows[max(0, self._reading.start + self._counts[layer] - first_position) :]
            self._counts[layer] += len(new)
            new = new.to("cpu", torch.float32, copy=True)
            self._rows[layer].append(new.sum(0, keepdim=True, dtype=torch.float64) if self._reading.sums else new)

    def states(self) -> States | None:
        if not self._reading or not (count := min(self._counts.values())):
            return None
        layers = [torch.cat(rows) for rows in self._rows.values()]
        if sums := self._reading.sums:
            layers = [new.sum(0) + torch.tensor(old, dtype=new.dtype) for new, old in zip(layers, sums, strict=True)]
        return States(count, [array("d" if sums else "f", rows.numpy().tobytes()) for rows in layers])


def _hidden_of(output: Any, model: Any) -> Tensor:
    hidden: Tensor = output[0] if isinstance(output, tuple | list) else output
    width = model.config.get_text_config(decoder=True).hidden_size
    if hidden.dim() != 3 or hidden.shape[-1] != width or 1 not in hidden.shape[:2]:
        raise ValueError(f"this model's layers put out {tuple(hidden.shape)}, which is not one row for each token")
    return hidden


def _in_place_of(output: Any, hidden: Tensor) -> Any:
    return type(output)([hidden, *output[1:]]) if isinstance(output, tuple | list) else hidden


@contextlib.contextmanager
def tapping(model: Any, taps: Sequence[Tap], locate: Locate) -> Iterator[None]:
    def visit(layer: int, module: Any, arguments: Any, output: Any) -> Any:
        hidden = _hidden_of(output, model).clone(memory_format=torch.contiguous_format)
        rows = hidden.flatten(0, 1)
        for tap, own, first_position in locate(len(rows)):
            tap.visit(layer, rows[own], first_position)
        return _in_place_of(output, hidden)

    with contextlib.ExitStack() as hooks:
        for layer in {layer for tap in taps for layer in tap.layers}:
            hooks.enter_context(find_layers(model)[1][layer].register_forward_hook(partial(visit, layer)))
        yield


def unembed(model: Any, final_states: array[float], device: torch.device) -> Tensor:
    """Their logits. The model runs on one token, so that whatever it does after its last layer is done to them."""

    def replace(module: Any, arguments: Any, output: Any) -> Any:
        hidden = _hidden_of(output, model)
        return _in_place_of(output, torch.tensor(final_states).to(hidden).view(1, -1, hidden.shape[-1]))

    with find_layers(model)[1][-1].register_forward_hook(replace):
        token = torch.zeros(1, 1, dtype=torch.int64, device=device)
        logits: Tensor = model(input_ids=token, use_cache=False, return_dict=True).logits
    return logits.flatten(0, -2).to(device)
