"""An adapter's factors, from PEFT's files or from a live PEFT model."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..checkpoints.checkpoint import read_tensors
from ..checkpoints.embeddings import EMBEDDINGS
from ..checkpoints.files import ModelFiles
from ..checkpoints.nesting import is_in_tower, language_name, nested_name
from ..checkpoints.tensors import Readable
from ..errors import LoadError
from ..modules import live
from ..modules.peft_layers import active_factors, inseparable_layer, is_merged, peft_layers
from ..protocol.adapter import MAX_RANK, Factors
from .finding import CONFIG_FILE, STEMS, find_adapter, has_weights, weight_filenames
from .settings import AdapterSettings

_TENSOR_NAME = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")

Shapes = Mapping[str, tuple[int, int]]  # each module that can be adapted, with its inputs and outputs


def read_files(given: ModelFiles, shapes: Shapes, has_embeddings: Callable[[Readable], bool]) -> Factors:
    if (files := find_adapter(given)) is None:
        raise LoadError(f"{given.name!r} has no {CONFIG_FILE}, so it is not a PEFT adapter.")
    settings = AdapterSettings(files.name, files.read_json(CONFIG_FILE) or {})
    if not has_weights(files):
        raise LoadError(f"{files.name!r} lacks {STEMS[0]}.")
    path = f"The adapter {files.name!r}"
    halves: dict[str, dict[str, Tensor]] = {}
    for name, stored in read_tensors(files, weight_filenames(files)).items():
        if EMBEDDINGS.search(name):  # PEFT's `save_embedding_layers`
            if not has_embeddings(stored):
                raise LoadError(
                    f"{path} has a {name} that differs from the model's, and only LoRA is supported per request. "
                    "Merge it into its model, or pass the PeftModel itself to sideloop.load."
                )
        elif not (match := _TENSOR_NAME.fullmatch(name)) or len(stored.shape) != 2:
            raise LoadError(f"{path} has {name}. Only LoRA on the linear layers within a model's blocks is supported.")
        elif settings.targets(match[1]):
            halves.setdefault(match[1], {})[match[2]] = torch.from_numpy(stored.floats())
    factors: dict[str, tuple[Tensor, Tensor]] = {}
    for module, pair in halves.items():
        if len(pair) < 2 or {len(pair["A"]), pair["B"].shape[1]} != {settings.rank(module)}:
            raise LoadError(f"{path} lacks a lora_A and a lora_B of rank {settings.rank(module)} for {module}.")
        factors[module] = pair["A"], pair["B"] * settings.scale(module)
    checked = fitted(files.name, factors, shapes)
    if settings.names_targets:  # its patterns are for the names that it was trained under
        like = next(filter(language_name, factors), "")
        names = (nested_name(_plain(module), like) if language_name(module) else module for module in shapes)
        _check_covered(files.name, factors, list(filter(settings.targets, names)))
    return checked


def _plain(module: str) -> str:
    return language_name(module) or module


def read_live(model: nn.Module, shapes: Shapes) -> Factors:
    inner: Any = live.unwrap(model)
    active = {name for layer in peft_layers(inner).values() for name in layer.active_adapters}
    for name, config in getattr(inner, "peft_config", {}).items():
        if name in active:
            AdapterSettings(name, config.to_dict())
    if layer := inseparable_layer(inner) or is_merged(inner):
        raise LoadError(f"The model's adapter cannot be taken on its own: {layer}.")
    return fitted(type(model).__name__, active_factors(inner, {}), shapes)


def fitted(name: str, given: Factors, shapes: Shapes) -> dict[str, tuple[Tensor, Tensor]]:
    """Under the runner's names, and checked against it. Those of a vision tower pass, since text does without them."""
    own = {_plain(module): module for module in shapes}
    factors = {own.get(_plain(module), module): pair for module, pair in given.items()}
    if not factors:
        raise LoadError(f"The adapter {name!r} matches no module: it has no LoRA weights that are switched on.")
    for module, (down, up) in factors.items():
        if module not in shapes and is_in_tower(module):
            continue
        if module not in shapes and ".experts." in module:
            raise LoadError(
                f"The adapter {name!r} changes {module}, and experts take no adapter. Merge it into its model."
            )
        if module not in shapes:
            raise LoadError(
                f"The adapter {name!r} changes {module}, which is not a linear layer within this model's blocks. "
                "It may be for another model."
            )
        if (down.shape[1], len(up)) != shapes[module]:
            raise LoadError(
                f"The adapter {name!r} is for another model: its {module} maps {down.shape[1]} values to {len(up)}, "
                "and this model's maps {} to {}.".format(*shapes[module])
            )
        if len(down) > MAX_RANK:
            raise LoadError(f"The adapter {name!r} has rank {len(down)} at {module}, and the limit is {MAX_RANK}.")
    return factors


def _check_covered(name: str, factors: Factors, targeted: Collection[str]) -> None:
    if missing := [module for module in targeted if module not in factors]:
        raise LoadError(
            f"The adapter {name!r} targets {missing[0]} but has no weights for it. It may be for another model."
        )
