"""Telling a model's files from any other's, by all of their weights."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable
from typing import Any

from ..checkpoints import embeddings
from ..checkpoints.files import ModelFiles
from ..errors import LoadError
from ..modules.source import FileSource, Source, describe_config
from ..protocol.options import LoadOptions
from ..system import digests
from .prepared.stamps import FileStamps
from .prepared.weight_digests import digest_of_weights
from .summary import Identity
from .towers import open_files


def identify(
    source: Source, stamps: FileStamps | None, options: LoadOptions, check_cancelled: Callable[[], None]
) -> Identity:
    """`stamps` are from before the files were read. A live model has none."""
    config = describe_config(source)
    if stamps is None or not isinstance(source, FileSource):
        return Identity(config, weights="", code="", image_processor=[], embeddings={})
    runs_own_code = options.trust_remote_code and "auto_map" in config
    code = sorted(source.files.folder.glob("*.py")) if runs_own_code else []
    processor = [_read_if_sound(source, f"{kind}_config.json") for kind in ("preprocessor", "processor")]
    return Identity(
        config,
        weights=digest_of_weights(stamps, check_cancelled, use_cache=options.cache),
        code=digests.joined(digests.of_files(code, check_cancelled)).hex(),
        image_processor=[*processor, options.mm_processor_kwargs],
        embeddings=embeddings.sketch_all(source.stored.tensors),
    )


def _read_if_sound(source: FileSource, filename: str) -> dict[str, Any] | None:
    """A model whose image processor is damaged may still read text."""
    with contextlib.suppress(LoadError):
        return source.read_json(filename)
    return None


def describe_copy(source: FileSource, options: LoadOptions, check_cancelled: Callable[[], None]) -> str:
    """The same on each host that has the same model."""
    weights = digest_of_weights(FileStamps(source.files), check_cancelled, use_cache=options.cache)
    config = json.dumps(source.read_json("config.json"), sort_keys=True)
    return weights + digests.of_piece(config.encode()).hex()


def reopen_files(
    files: ModelFiles, trust_remote_code: bool, digest: str, check_cancelled: Callable[[], None]
) -> FileSource:
    """The files of a model that is loaded. Raises LoadError unless their weights still have this digest."""
    try:
        is_same = digest_of_weights(FileStamps(files), check_cancelled, use_cache=False) == digest
    except (LoadError, OSError):
        is_same = False
    if not is_same:
        raise LoadError(f"The files of {files.name!r} have changed or gone since they were loaded.")
    return open_files(files, trust_remote_code)
