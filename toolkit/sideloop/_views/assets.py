"""The scripts and style sheets in `web/`. They travel inside a page, so that nothing is fetched."""

from __future__ import annotations

import base64
import functools
import re
from importlib import resources

_RELATIVE_IMPORT = re.compile(r'(?<=from ")\./([\w-]+\.js)(?=")')


def read(name: str) -> str:
    return (resources.files(__package__) / "web" / name).read_text(encoding="utf-8")


def link(source: str) -> str:
    """Such a module has no address to be relative to, so those that it imports travel inside it."""
    return _RELATIVE_IMPORT.sub(lambda match: module_url(match[1]), source)


@functools.cache
def module_url(name: str) -> str:
    return "data:text/javascript;base64," + base64.b64encode(link(read(name)).encode()).decode()
