"""The proxies through which a hosted notebook shows a server that runs in its kernel."""

from __future__ import annotations

import os
import sys

import psutil

from .caller import Caller

# The browser's names for a runtime, and those that Colab's proxy gives the server. Only Google can make such names.
_COLAB_SUFFIXES = (
    ".prod.colab.dev",
    ".colab.googleusercontent.com",
    "-colab.googleusercontent.com",
    ".colab-user-runtimes.internal",
    ".codatalab-user-runtimes.internal",
)


def is_colab_name(name: str) -> bool:
    in_colab = "google.colab" in sys.modules or "COLAB_RELEASE_TAG" in os.environ
    return in_colab and name.endswith(_COLAB_SUFFIXES)


def came_through_jupyter(caller: Caller) -> bool:
    """Whether the Jupyter server that started this kernel passed the request on, and so has checked its login.

    jupyter-server-proxy keeps the browser's Host, which the kernel has no way to know. Any page could send the proxy's
    header, so the proof is that the Jupyter server's process holds the other end of the connection.
    """
    if "x-proxycontextpath" not in caller.headers:
        return False
    try:
        jupyter = psutil.Process(int(os.environ["JPY_PARENT_PID"]))
        # Colab's kernel has already imported psutil 5.9, so asking for a later one would cost a restart there.
        connections = getattr(jupyter, "net_connections" if psutil.version_info >= (6,) else "connections")("tcp")
    except (KeyError, ValueError, psutil.Error):
        return False
    return any(connection.laddr == (caller.address, caller.port) for connection in connections)
