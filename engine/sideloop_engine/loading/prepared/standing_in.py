"""From transformers' objects to a summary, and back when a feature needs them."""

from __future__ import annotations

import copy
import dataclasses
import json
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer

from ...checkpoints.checkpoint import Checkpoint
from ...checkpoints.files import ModelFiles
from ...checkpoints.tensors import DTYPES, Readable, as_torch
from ...modules.snapshot import Snapshot
from ...modules.source import FileSource
from ...protocol.options import LoadOptions
from ..configs import chat_tokenizer, read_config
from ..summary import DEFINITION, Profile, Summary, TowerFiles
from ..towers import TowerLoader
from .codec import UnstorableError

if TYPE_CHECKING:
    from ...modules.language_source import LanguageSource
    from ...vision.tower import Tower

_TOWER_CONFIGS = ("config.json", "preprocessor_config.json", "processor_config.json")


def summarise(profile: Profile, source: FileSource, tokenizer: Any, vision: TowerLoader) -> Summary:
    chat = chat_tokenizer(tokenizer)
    classes = [type(tokenizer), *([type(vision.tower.processor)] if vision.tower else [])]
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
        chat.response_template,
        {name: np.frombuffer(content, np.uint8) for name, content in files.items()},
        str(tokenizer.name_or_path),
        source.config.to_dict(),
        {name: Readable(t.origin, t.dtype, tuple(t.shape)) for name, t in source.stored.tensors.items()},
        _tower_files(vision.language) if vision.tower and vision.language else None,
        "hip" if torch.version.hip else "cuda" if torch.version.cuda else None,
    )


def _saved(tokenizer: Any) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def _tower_files(source: LanguageSource) -> TowerFiles:
    configs = {name: content for name in _TOWER_CONFIGS if (content := source.read_json(name)) is not None}
    tensors = {}
    for name, tensor in source.tower_tensors().items():
        if (dtype := str(tensor.dtype).removeprefix("torch.")) not in DTYPES:
            tensor, dtype = tensor.float(), "float32"
        tensors[name] = dtype, (tensor.view(torch.uint16) if dtype == "bfloat16" else tensor).numpy()
    return TowerFiles(configs, tensors)


def tower_of(summary: Summary, name: str, options: LoadOptions) -> Tower:
    from ...modules.language_source import LanguageSource  # transformers' model code takes seconds to import
    from ...vision.tower import Tower

    assert summary.tower is not None
    with tempfile.TemporaryDirectory() as folder:
        for filename, content in summary.tower.configs.items():
            Path(folder, filename).write_text(json.dumps(content))
        files = ModelFiles(folder, None, False, lambda: None)
        files.name = name
        source = LanguageSource.of(files, read_config(files, False), False)
        tower = Tower(source, tokenizer_of(summary), dataclasses.replace(options, trust_remote_code=False))
    vars(source)["stored"] = Checkpoint(name, summary.tensors)
    tensors = {key: as_torch(values.copy(), dtype) for key, (dtype, values) in summary.tower.tensors.items()}
    tower.load(source, tensors, "fused", torch.device("cpu"))
    return tower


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
