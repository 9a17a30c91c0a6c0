"""A worker process. It connects to its driver before the slow imports."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import time
from typing import NoReturn

from ..errors import LoadError
from . import handshake
from .connection import DriverConnection, leave

_LOCAL_WAIT_SECONDS = 10


def run(
    address: str,
    secret: str | None,
    stage: int | None,
    device: str,
    num_threads: int | None,
    trust_remote_code: bool,
    wait: float,
    *,
    is_local: bool = False,
) -> NoReturn:
    if (secret := handshake.given_secret(secret)) is None:
        raise LoadError(
            f"A worker needs the pipeline's secret. Set {handshake.SECRET_VARIABLE} as in the command that the "
            "driver prints, or to the same value for the driver and every worker."
        )
    rank = os.environ.get("RANK", "")
    hello = {"stage": stage, "rank": int(rank) if rank.isdecimal() else None, "is_local": is_local}
    driver = DriverConnection(handshake.connect(address, handshake.DRIVER, secret, wait, hello))
    try:
        _serve(driver, secret, device, num_threads, trust_remote_code)
    except BaseException:  # if the caller caught it and lived on, the connection would go on saying that we are alive
        leave(130, "The worker was interrupted.")
    leave(1)


def _serve(
    driver: DriverConnection, secret: str, device: str, num_threads: int | None, trust_remote_code: bool
) -> None:
    order = driver.next_order()
    try:
        from .orders import serve

        serve(driver, secret, order, device, num_threads, trust_remote_code)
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
    address, stage, device = sys.argv[1:]
    secret = os.fsdecode(sys.stdin.buffer.read())
    run(address, secret, int(stage), device, None, True, _LOCAL_WAIT_SECONDS, is_local=True)
