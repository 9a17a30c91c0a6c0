"""From transformers' objects to a summary, and back when a feature needs them."""

from __future__ import annotations

import copy
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer

from ...checkpoints.checkpoint import Checkpoint
from ...checkpoints.files import ModelFiles
from ...checkpoints.tensors import Readable
from ...modules.snapshot import Snapshot
from ...modules.source import FileSource
from ..configs import chat_tokenizer
from ..summary import DEFINITION, Profile, Summary
from .codec import UnstorableError


def summarise(profile: Profile, source: FileSource, tokenizer: Any) -> Summary:
    chat = chat_tokenizer(tokenizer)
    classes = [type(tokenizer), type(source.config)]
    if chat.own_rendering or not all(each.__module__.startswith("transformers.") for each in classes):
        raise UnstorableError("it has code of its own")
    try:
        files = _saved(tokenizer) | {DEFINITION: (definition := chat.backend.to_str()).encode()}
    except Exception as error:
        raise UnstorableError(f"its tokenizer cannot be saved: {error}") from error
    if Tokenizer.from_str(definition).to_str() != definition:
        raise UnstorableError("its tokenizer changes when it is saved")
    return Summary(
        profile,
        chat.chat_template,
        chat.special_tokens,
        {name: np.frombuffer(content, np.uint8) for name, content in files.items()},
        str(tokenizer.name_or_path),
        source.config.to_dict(),
        {name: Readable(t.origin, t.dtype, tuple(t.shape)) for name, t in source.stored.tensors.items()},
        "hip" if torch.version.hip else "cuda" if torch.version.cuda else None,
    )


def _saved(tokenizer: Any) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def tokenizer_of(summary: Summary) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in summary.tokenizer_files.items():
            Path(folder, name).write_bytes(content.data)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    tokenizer.chat_template, tokenizer.name_or_path = copy.copy(summary.chat_template), summary.tokenizer_name
    return tokenizer


def snapshot_of(summary: Summary, files: ModelFiles, trust_remote_code: bool) -> Snapshot:
    """An update takes what it leaves alone from the packed weights, so no file is read."""
    source = FileSource(files, transformers.AutoConfig.for_model(**copy.deepcopy(summary.config)), trust_remote_code)
    vars(source)["stored"] = Checkpoint(files.name, summary.tensors)
    return Snapshot(source)
