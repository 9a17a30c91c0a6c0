"""The fingerprint by which batch checkpoints of format version 1 know a model. Only their migration uses it.

It has three samples of each tensor, and so cannot tell some models apart. Nothing here may change.
"""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Callable
from typing import Any

import torch

from ..checkpoints.gguf.header import GgufFile
from ..checkpoints.gguf.tensors import read_rows
from ..checkpoints.gguf.vocabulary import stated_sampling
from ..checkpoints.tensors import DTYPES
from ..modules.gguf_source import GgufSource
from ..modules.snapshot import settings_of
from ..modules.source import FileSource
from .configs import sampling_defaults
from .loader import LoadedModel


def fingerprint(model: LoadedModel, check_cancelled: Callable[[], None]) -> str:
    """Raises LoadError if the model's files are no longer as they were loaded."""
    reopen = model.updater.reopen_files
    stored = reopen(check_cancelled) if reopen else None
    description = _description(model, stored)
    of_files = _of_files(stored, description) if stored else ""
    source = model.updater.source
    if not (tensors := source.users_tensors()):
        return of_files
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        check_cancelled()
        digest.update(name.encode())
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    base = of_files if source.model is None else [description, settings_of(source.model, portable=True)]
    return hashlib.sha256(json.dumps([base, digest.hexdigest()], sort_keys=True).encode()).hexdigest()


def _description(model: LoadedModel, stored: FileSource | None) -> list[Any]:
    identity, rules, options = model.profile.identity, model.profile.rules, model.options
    sampling = [rules.samples_by_default, rules.defaults.given()]
    if isinstance(stored, GgufSource):
        sampling = _gguf_sampling(stored.file)
    description = [
        identity.config,
        model.tokenizer.chat_template,
        model.tokenizer.backend.get_vocab_size(),
        [*sampling, sorted(rules.eos_token_ids)],
        options.dtype,
    ]
    if options.quantization:
        description.append(options.quantization)
    if options.kv_cache_dtype == "float16":
        description.append("a float16 cache")
    if model.profile.vision.required:
        description += identity.image_processor
    elif options.mm_processor_kwargs:
        description.append(options.mm_processor_kwargs)
    return description


def _gguf_sampling(file: GgufFile) -> list[Any]:
    """With only the settings that the file itself states."""
    stated = stated_sampling(file)
    samples = stated.get("temperature") != 0 and any(map(stated.get, ("temperature", "top_k", "top_p", "min_p")))
    return [samples, sampling_defaults(str(file.path), stated | {"do_sample": samples}).given()]


def _of_files(source: FileSource, description: list[Any]) -> str:
    digest = hashlib.sha256(json.dumps(description, sort_keys=True).encode())
    if isinstance(source, GgufSource):
        for name, entry in sorted(source.file.entries.items()):
            digest.update(f"{name} {entry.kind}".encode())
            for row in (0, entry.num_rows // 2, entry.num_rows - 1):
                digest.update(read_rows(entry, row, row + 1).tobytes())
        return digest.hexdigest()
    for name, tensor in sorted(source.stored.tensors.items()):
        if tensor.dtype in DTYPES:
            digest.update(name.encode())
            size = math.prod(tensor.shape) * DTYPES[tensor.dtype].itemsize
            length = min(size, 1024)
            for start in (0, (size - length) // 2, size - length):
                digest.update(bytes(tensor.read(start, length)))
    return digest.hexdigest()
