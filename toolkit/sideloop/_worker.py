"""Serving one stage of a pipeline whose driver is elsewhere."""

from __future__ import annotations

from typing import NoReturn

from sideloop_engine.errors import LoadError
from sideloop_engine.protocol.checks import Checker
from sideloop_engine.protocol.options import parse_options


def run_worker(
    address: str,
    *,
    stage: int | None = None,
    device: str = "auto",
    num_threads: int | None = None,
    trust_remote_code: bool = False,
    wait: float = 600,
) -> NoReturn:
    """Join the driver at "HOST:PORT", trying for `wait` seconds.

    Once it has joined, this process ends when the driver's handle does, or at an interrupt.
    """
    from sideloop_engine.pipeline.worker import run

    check = Checker(LoadError)
    options = parse_options({"device": device, "num_threads": num_threads, "trust_remote_code": trust_remote_code})
    stage = None if stage is None else check.integer("stage", stage, 0)
    wait = check.number("wait", wait, lambda seconds: seconds >= 0, "of seconds, at least 0")
    run(address, stage, options.device, options.num_threads, options.trust_remote_code, wait)
