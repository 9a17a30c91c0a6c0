"""Building a transformers model from its files."""

from __future__ import annotations

import contextlib
import copy
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from ..checkpoints.checkpoint import Checkpoint, find_weights
from ..checkpoints.files import ModelFiles, starts_with_mark
from ..errors import LoadError
from ..protocol.stage import Stage
from .staging import staged_class, trim_ends

_locks: dict[int, threading.Lock] = {}  # by process id


def build_model(
    files: ModelFiles, config: Any, stored: Checkpoint, dtype: torch.dtype, trust_remote_code: bool, stage: Stage
) -> Any:
    """On the CPU. Its tensors may still be views of the files."""
    # Given the folder, transformers would put in its adapter, which we serve apart, or stumble on a byte-order mark.
    weights = find_weights(files)[0]
    from_tensors = "adapter_config.json" in files.filenames() or starts_with_mark(files.folder / weights.name)
    with _alone(files.check_cancelled), _naming_unknown_values(files.name, config):
        maker: Any = transformers.AutoModelForCausalLM
        config = copy.deepcopy(config)
        if stage.of > 1 or from_tensors:
            with torch.device("meta"):  # the one way to learn which class, and which part of the config, it would take
                whole = maker.from_config(config, trust_remote_code=trust_remote_code)
            maker, config = staged_class(type(whole), stage) if stage.of > 1 else type(whole), whole.config
        if from_tensors:
            maps: dict[str, Any] = {}
            tensors = {name: tensor.mapped(maps) for name, tensor in stored.tensors.items()}
            model = _load(maker, files, None, config=config, dtype=dtype, state_dict=tensors)
        else:
            chosen = {"trust_remote_code": trust_remote_code, "weights_only": True, "local_files_only": True}
            variant = weights.variant or None
            model = _load(maker, files, files.folder, config=config, dtype=dtype, variant=variant, **chosen)
    if stage.of > 1:
        trim_ends(model, stage)
    return model


def build_from_tensors(
    maker: Any, files: ModelFiles, config: Any, dtype: torch.dtype, tensors: dict[str, torch.Tensor]
) -> Any:
    """On the CPU. Its tensors may still be the given ones."""
    with _alone(files.check_cancelled), _naming_unknown_values(files.name, config):
        return _load(maker, files, None, config=config, dtype=dtype, state_dict=tensors)


def build_from_gguf(files: ModelFiles, path: Path, config: Any, dtype: torch.dtype) -> Any:
    with _alone(files.check_cancelled):
        options = {"gguf_file": str(path), "config": copy.deepcopy(config), "dtype": dtype}
        return _load(transformers.AutoModelForCausalLM, files, path.parent, **options)


def _load(maker: Any, files: ModelFiles, folder: object, **options: Any) -> Any:
    model, report = maker.from_pretrained(
        folder,
        **options,
        generation_config=transformers.GenerationConfig(),  # we read it ourselves, more leniently
        ignore_mismatched_sizes=True,  # so that we can name them
        output_loading_info=True,
    )
    if missing := report["missing_keys"]:
        raise LoadError(f"The weights of {files.name!r} lack {min(missing)}, which its config.json calls for.")
    if mismatched := report["mismatched_keys"]:
        name, stored, wanted = min(mismatched)
        raise LoadError(
            f"{name} of {files.name!r} has the shape {tuple(stored)}, and config.json implies {tuple(wanted)}."
        )
    # Whole modules that are left over are usual: a vision tower, a value head. Part of a layer is a lost feature.
    linear = {path for path, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    if strays := [name for name in report["unexpected_keys"] if name.rpartition(".")[0] in linear]:
        raise LoadError(f"The checkpoint has {min(strays)}, which its config.json does not account for.")
    return model


@contextlib.contextmanager
def _naming_unknown_values(name: str, config: Any) -> Iterator[None]:
    """transformers looks up an activation or a kind of RoPE in a table, and lets the bare KeyError out."""
    try:
        yield
    except KeyError as error:
        if not error.args or not (setting := _setting_with(error.args[0], config.to_dict())):
            raise
        raise LoadError(
            f"The config.json of {name!r} has {setting}={error.args[0]!r}, which transformers "
            f"{transformers.__version__} does not know. Check the spelling, or upgrade transformers."
        ) from error


def _setting_with(value: object, settings: dict[str, Any]) -> str | None:
    found = (_setting_with(value, v) if isinstance(v, dict) else str(k) * (v == value) for k, v in settings.items())
    return next(filter(None, found), None) if isinstance(value, str) else None


@contextlib.contextmanager
def _alone(check_cancelled: Callable[[], None]) -> Iterator[None]:
    """`from_pretrained` patches torch for the whole process, and two at once would restore each other's patches."""
    from transformers.utils import logging

    def cancellable(items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            check_cancelled()
            yield item

    def make_bar(factory: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if threading.get_ident() == our_thread and args:
            return cancellable(args[0])
        return users_hook(factory, args, kwargs) if users_hook else factory(*args, **kwargs)

    with _locks.setdefault(os.getpid(), threading.Lock()):
        our_thread, users_hook = threading.get_ident(), None
        users_hook = logging.set_tqdm_hook(make_bar)
        try:
            yield
        finally:
            logging.set_tqdm_hook(users_hook)
