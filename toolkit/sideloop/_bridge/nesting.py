"""The one place that patches asyncio, and only when asked."""

from __future__ import annotations

import asyncio
import importlib
import sys

from sideloop_engine.errors import SideloopError

from .waiting import running_loop


def allow_nested_loops() -> None:
    """Let `asyncio.run` work where a loop is already running, as it is in a notebook cell.

    sideloop never needs this. It is for pasted scripts, and it patches asyncio for the whole process.
    """
    loop = running_loop()
    if loop is not None and not isinstance(loop, asyncio.BaseEventLoop):
        raise SideloopError(
            f"A {type(loop).__module__} loop cannot be nested. Replace asyncio.run(main()) with `await main()`."
        )
    # From Python 3.12, the original package breaks uvicorn and anyio.
    importlib.import_module("nest_asyncio" if sys.version_info < (3, 12) else "nest_asyncio2").apply()
