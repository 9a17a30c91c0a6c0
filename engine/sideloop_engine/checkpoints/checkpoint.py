"""Finding and checking a model's weight files.

The safetensors library maps whole files, which keeps a second copy of the model resident while it is packed,
and it cannot hand bfloat16 to NumPy. The format is a length, a JSON header, and then the raw tensors.
"""

from __future__ import annotations

import json
import math
import pickle
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..errors import LoadError
from .filenames import parts_of
from .files import ModelFiles
from .tensors import DTYPES, HeldTensor, Readable, StoredDoubles, StoredTensor

_DTYPE_NAMES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float32"}
_STEMS = ("model.safetensors", "pytorch_model.bin")
_SHARD = re.compile(r"-\d{5}-of-\d{5}\.")


@dataclass(frozen=True)
class Checkpoint:
    name: str
    tensors: dict[str, Readable]

    def get(self, name: str, *shape: int) -> Readable:
        tensor = self.tensors.get(name)
        if tensor is None:
            raise LoadError(f"The weights of {self.name!r} lack {name}, which its config.json calls for.")
        if tensor.shape != shape:
            raise LoadError(f"{name} in {tensor.origin} has the shape {tensor.shape}, and config.json implies {shape}.")
        if tensor.dtype not in DTYPES:
            raise LoadError(f"{name} in {tensor.origin} is {tensor.dtype}. Only {', '.join(DTYPES)} can be read.")
        return tensor

    def main_dtype(self) -> str:
        """The precision of most of the weights."""
        sizes = dict.fromkeys(DTYPES, 0)
        for tensor in self.tensors.values():
            if tensor.dtype in sizes:
                sizes[tensor.dtype] += math.prod(tensor.shape)
        return max(sizes, key=sizes.__getitem__)


def read_checkpoint(files: ModelFiles) -> Checkpoint:
    return Checkpoint(files.name, read_tensors(files, weight_files(files)))


def read_tensors(files: ModelFiles, filenames: list[str]) -> dict[str, Readable]:
    tensors: dict[str, Readable] = {}
    for filename in filenames:
        path = files.fetch(filename)
        if not path.is_file():
            raise LoadError(f"{files.name!r} lacks {filename}, which its index of weights lists.")
        tensors |= _read_header(path) if path.suffix == ".safetensors" else _read_pickle(path)
    return tensors


class WeightFile(NamedTuple):
    name: str
    variant: str  # as in `save_pretrained(variant="fp16")`, or empty


def find_weights(files: ModelFiles, stems: tuple[str, ...] = _STEMS) -> list[WeightFile]:
    """Each file that holds all the weights or lists their shards, the likeliest first."""
    # Saving a small model over a sharded one leaves the old index behind, so a whole file goes first.
    forms = [
        form
        for stem, _, suffix in (stem.partition(".") for stem in stems)
        for form in (rf"{stem}(?:\.(.+))?\.{suffix}", rf"{stem}\.{suffix}\.index(?:\.(.+))?\.json")
    ]
    names = [name for name in files.filenames() if not _SHARD.search(name)]
    found = [WeightFile(n, match[1] or "") for form in forms for n in names if (match := re.fullmatch(form, n))]
    return sorted(found, key=lambda file: file.variant != "")


def weight_files(files: ModelFiles, stems: tuple[str, ...] = _STEMS) -> list[str]:
    if files.chosen:
        return parts_of(files.chosen)
    if not (found := find_weights(files, stems)) and files.is_offline:
        raise LoadError(f"The weights of {files.name!r} are not downloaded, and the Hub is out of reach.")
    if not found:
        raise LoadError(f"{files.name!r} has no weights: it lacks {' and '.join(stems)}, and an index of shards.")
    if found[0].variant and len(variants := sorted({file.variant for file in found})) > 1:
        raise LoadError(f"{files.name!r} has weights in the variants {variants}, and none without. Keep only one.")
    if not (name := found[0].name).endswith(".json"):
        return [name]
    files.fetch(name)
    shards = (files.read_json(name) or {}).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
        raise LoadError(f"{files.folder / name} must have a weight_map from tensors to files.")
    return sorted(set(shards.values()))


def _read_header(path: Path) -> dict[str, Readable]:
    file_size = path.stat().st_size
    try:
        with path.open("rb") as file:
            start = 8 + int.from_bytes(file.read(8), "little")
            if start > file_size:
                raise ValueError("its header runs past its end")
            header = json.loads(file.read(start - 8))
        header.pop("__metadata__", None)
        if any(start + entry["data_offsets"][1] > file_size for entry in header.values()):
            raise ValueError("it is cut short")
        return {
            name: (StoredDoubles if e["dtype"] == "F64" else StoredTensor)(
                str(path), _DTYPE_NAMES.get(e["dtype"], e["dtype"]), tuple(e["shape"]), start + e["data_offsets"][0]
            )
            for name, e in header.items()
        }
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise LoadError(f"{path} is not a whole safetensors file ({error}). Download or copy it again.") from error


def _read_pickle(path: Path) -> dict[str, Readable]:
    import torch

    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return {name: HeldTensor.of(str(path), tensor) for name, tensor in content.items()}
    except pickle.UnpicklingError as error:
        # torch's own message advises running the file's code.
        raise LoadError(
            f"{path} is damaged, or holds more than tensors. It is not unpickled, since that could run code."
        ) from error
    except Exception as error:
        raise LoadError(f"{path} is not a whole PyTorch state dict ({error}). Download or copy it again.") from error
