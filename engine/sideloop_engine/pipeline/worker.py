"""A worker process. It connects to its driver before the slow imports."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import time
from typing import NoReturn

from ..errors import LoadError
from . import wire
from .connection import DriverConnection, connect, leave


def run(
    address: str, stage: int | None, device: str, num_threads: int | None, trust_remote_code: bool, wait: float
) -> NoReturn:
    driver, rank = DriverConnection(connect(address, wait)), os.environ.get("RANK", "")
    hello = {"kind": "hello", "protocol": wire.PROTOCOL, "stage": stage, "token": os.environ.get(wire.TOKEN_VARIABLE)}
    try:
        driver.send(hello | {"rank": int(rank) if rank.isdecimal() else None})
        _serve(driver, device, num_threads, trust_remote_code)
    except BaseException:  # if the caller caught it and lived on, the connection would go on saying that we are alive
        leave(130, "The worker was interrupted.")
    leave(1)


def _serve(driver: DriverConnection, device: str, num_threads: int | None, trust_remote_code: bool) -> None:
    order = driver.next_order()
    try:
        from .orders import serve

        serve(driver, order, device, num_threads, trust_remote_code)
    except Exception as error:
        reason = str(error) if isinstance(error, LoadError) else f"{type(error).__name__}: {error}"
        with contextlib.suppress(OSError):
            print(f"sideloop: {reason}", file=sys.stderr, flush=True)
        driver.send({"kind": "broken", "reason": f"failed: {reason.rstrip('.')}"})
    time.sleep(10)  # the driver closes the connection first, once it knows which stage to blame


def run_local() -> NoReturn:
    # Ctrl-C, and Jupyter's interrupt, go to the driver's whole process group.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)  # the system also wakes and ends such a group if its parent dies while it is stopped
    run(sys.argv[1], int(sys.argv[2]), sys.argv[3], None, True, 0)
