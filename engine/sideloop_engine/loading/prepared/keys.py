"""What an entry depends on besides the model: the installation names it, and the software is stamped on it."""

from __future__ import annotations

import functools
import hashlib
import sys
from pathlib import Path

import sideloop_kernels
from sideloop_kernels.cpu.target import HOST

from ...system.libraries import version_of
from .stamps import short_digest

_LIBRARIES = ("torch", "transformers", "tokenizers", "numpy", "gguf")


def installation() -> str:
    """Environments and machines that share a cache keep an entry each. The CPU decides the tiles' layout."""
    return short_digest(sys.prefix, __file__, HOST.machine, sorted(HOST.features))


@functools.cache
def software() -> str:
    """Our source, since an install from git leaves the version as it is."""
    source = hashlib.sha256()
    for package in (Path(__file__).parents[2], Path(sideloop_kernels.__file__).parent):
        for path in sorted(map(str, package.rglob("*.py"))):
            source.update(Path(path).read_bytes())
    return short_digest(source.hexdigest(), list(map(version_of, _LIBRARIES)))
