"""Reading safetensors files a slab at a time.

The safetensors library maps whole files, which keeps a second copy of the model resident while it is packed,
and it cannot hand bfloat16 to NumPy. The format is a length, a JSON header, and then the raw tensors.
"""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import LoadError
from .files import ModelFiles

# NumPy has no bfloat16, so uint16 carries its bits.
DTYPES: dict[str, np.dtype[Any]] = {
    "bfloat16": np.dtype(np.uint16),
    "float16": np.dtype(np.float16),
    "float32": np.dtype(np.float32),
}
_DTYPE_NAMES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
_SLAB_BYTES = 2**20


def convert(values: NDArray[Any], dtype: str) -> NDArray[Any]:
    """Convert between the `DTYPES`, rounding to the nearest even."""
    if values.dtype == DTYPES[dtype]:
        return values
    wide = (values.astype(np.uint32) << 16).view(np.float32) if values.dtype == np.uint16 else values.astype(np.float32)
    if dtype != "bfloat16":
        return wide.astype(DTYPES[dtype])
    bits = wide.view(np.uint32)
    return np.where(np.isnan(wide), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def slabs(self, row_multiple: int) -> Iterator[tuple[int, NDArray[Any]]]:
        """Yield each slab's first row and its rows. All slabs but the last have a multiple of `row_multiple`."""
        dtype, rows, rest = DTYPES[self.dtype], self.shape[0], self.shape[1:]
        per_slab = row_multiple * max(1, _SLAB_BYTES // (row_multiple * dtype.itemsize * math.prod(rest)))
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for first in range(0, rows, per_slab):
                size = min(per_slab, rows - first) * math.prod(rest) * dtype.itemsize
                yield first, np.frombuffer(file.read(size), dtype).reshape(-1, *rest)

    def floats(self) -> NDArray[np.float32]:
        return np.concatenate([convert(slab, "float32") for _, slab in self.slabs(1)])


class Checkpoint:
    def __init__(self, files: ModelFiles) -> None:
        self._name = files.name
        self.tensors: dict[str, StoredTensor] = {}
        index = files.read_json("model.safetensors.index.json")
        # Saving a small model over a sharded one leaves the old index behind.
        sharded = index is not None and not (files.folder / "model.safetensors").is_file()
        for filename in sorted(set(index["weight_map"].values())) if index and sharded else ["model.safetensors"]:
            path = files.fetch(filename)
            if not path.is_file():
                raise LoadError(f"{files.name!r} lacks {filename}. The weights must be in safetensors files.")
            self.tensors |= _read_header(path)

    def fingerprint(self, description: list[Any]) -> str:
        """Tells models apart wherever their files lie, from a description and three samples of each tensor.

        Batch checkpoints store hashes of this, so the recipe must not change within their format version.
        """
        digest = hashlib.sha256(json.dumps(description, sort_keys=True).encode())
        for name, tensor in sorted(self.tensors.items()):
            if tensor.dtype in DTYPES:
                digest.update(name.encode())
                size = math.prod(tensor.shape) * DTYPES[tensor.dtype].itemsize
                length = min(size, 1024)
                with tensor.path.open("rb") as file:
                    for start in (0, (size - length) // 2, size - length):
                        file.seek(tensor.offset + start)
                        digest.update(file.read(length))
        return digest.hexdigest()

    def get(self, name: str, *shape: int) -> StoredTensor:
        tensor = self.tensors.get(name)
        if tensor is None:
            raise LoadError(f"The weights of {self._name!r} lack {name}, which its config.json calls for.")
        if tensor.shape != shape:
            raise LoadError(f"{name} in {tensor.path} has the shape {tensor.shape}, and config.json implies {shape}.")
        if tensor.dtype not in DTYPES:
            raise LoadError(f"{name} in {tensor.path} is {tensor.dtype}. Only {', '.join(DTYPES)} weights can be read.")
        return tensor


def _read_header(path: Path) -> dict[str, StoredTensor]:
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
            name: StoredTensor(
                path, start + e["data_offsets"][0], _DTYPE_NAMES.get(e["dtype"], e["dtype"]), tuple(e["shape"])
            )
            for name, e in header.items()
        }
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise LoadError(f"{path} is not a whole safetensors file ({error}). Download or copy it again.") from error
