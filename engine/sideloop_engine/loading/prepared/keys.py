"""What an entry depends on. Some of it names the entry, and the rest is stamped on it, so a change replaces it."""

from __future__ import annotations

import functools
import hashlib
import os
import re
import sys
import time
from collections.abc import Iterable
from pathlib import Path

import sideloop_kernels
from sideloop_kernels.cpu.target import HOST

from ...checkpoints.checkpoint import find_weights, weight_files
from ...checkpoints.filenames import parts_of
from ...checkpoints.files import ModelFiles
from ...system.libraries import version_of

_LIBRARIES = ("torch", "transformers", "tokenizers", "numpy", "gguf")
_BESIDE_WEIGHTS = re.compile(r"token|vocab|merges|template|config|tekken|\.(model|jinja|py|bpe|codes|spm)$")
_COARSEST_CLOCK_SECONDS = 2  # FAT's

Stamps = dict[str, tuple[object, ...] | None]  # by path. None for a file that is yet to be downloaded


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]


def installation() -> str:
    """Environments and machines that share a cache keep an entry each. The CPU decides the tiles' layout."""
    return digest(sys.prefix, __file__, HOST.machine, sorted(HOST.features))


@functools.cache
def software() -> str:
    """Our source, since an install from git leaves the version as it is."""
    source = hashlib.sha256()
    for package in (Path(__file__).parents[2], Path(sideloop_kernels.__file__).parent):
        for path in sorted(map(str, package.rglob("*.py"))):
            source.update(Path(path).read_bytes())
    return digest(source.hexdigest(), list(map(version_of, _LIBRARIES)))


def weight_stamps(files: ModelFiles) -> Stamps:
    """Of all that the spec and the packed weights come from."""
    if not files.chosen:
        return _stamps(files, ["config.json", *weight_files(files), find_weights(files)[0].name])
    return _stamps(files, parts_of(files.chosen))


def text_stamps(files: ModelFiles) -> Stamps:
    """Of all that a tokenizer, a template or the defaults may come from. A training run's logs lie there too."""
    names = [] if files.chosen else filter(_BESIDE_WEIGHTS.search, files.filenames())
    return {name: stamp for name, stamp in _stamps(files, names).items() if stamp}


def _stamps(files: ModelFiles, names: Iterable[str]) -> Stamps:
    return {name: _stamp(files.folder / name, files.is_folder) for name in sorted(names)}


def _stamp(path: Path, is_users: bool) -> tuple[object, ...] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    if not is_users and path.is_symlink():  # a blob is named by its hash, but can be edited through the link
        return os.path.basename(os.path.realpath(path)), status.st_size, status.st_mtime_ns
    is_coarse = status.st_mtime_ns % 10**7 == 0
    if is_coarse and abs(time.time() - status.st_mtime) < _COARSEST_CLOCK_SECONDS:
        return (os.urandom(8),)  # another edit within this tick would not show
    return status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns
