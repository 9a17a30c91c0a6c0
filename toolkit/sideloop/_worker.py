"""Serving one stage of a pipeline whose driver is elsewhere."""

from __future__ import annotations

from typing import NoReturn

from sideloop_engine.errors import LoadError
from sideloop_engine.protocol.checks import Checker
from sideloop_engine.protocol.options import parse_options


def run_worker(
    address: str,
    *,
    secret: str | None = None,
    stage: int | None = None,
    device: str = "auto",
    num_threads: int | None = None,
    trust_remote_code: bool = False,
    wait: float = 600,
) -> NoReturn:
    """Be one stage of a pipeline. It never returns: the process ends when the driver's handle does, or at an interrupt.

    Args:
        address: the driver's `pipeline_address`, as "HOST:PORT".
        secret: the one that the driver printed or was given. By default, the variable SIDELOOP_PIPELINE_SECRET.
        stage: which stage to be. By default that goes by torchrun's rank, or is the first that is free.
        device: "auto", "cpu", "cuda" or "cuda:N".
        num_threads: compute threads. By default the driver's, or this worker's share of the cores.
        trust_remote_code: let the model run its own code, if the driver asks for that too.
        wait: seconds to keep trying to reach the driver.

    Raises:
        LoadError: the secret is missing or wrong, an argument is invalid, or no driver answered in time.
    """
    from sideloop_engine.pipeline.worker import run

    check = Checker(LoadError)
    options = parse_options({"device": device, "num_threads": num_threads, "trust_remote_code": trust_remote_code})
    stage = None if stage is None else check.integer("stage", stage, 0)
    wait = check.number("wait", wait, lambda seconds: seconds >= 0, "of seconds, at least 0")
    run(address, secret, stage, options.device, options.num_threads, options.trust_remote_code, wait)
