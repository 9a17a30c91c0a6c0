"""What is installed, found without importing it."""

from __future__ import annotations

import importlib.metadata


def version_of(library: str) -> str | None:
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        return None
