"""What the installed libraries are, and what they have."""

from __future__ import annotations

import importlib.metadata
import pkgutil
from typing import Any


def version_of(library: str) -> str | None:
    """Found without importing it."""
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        return None


def private_member(path: str) -> Any:
    """The member at "module:name.name", or None if this release lacks it. The caller then does without a feature."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return None
