"""`sideloop worker`."""

from __future__ import annotations

import argparse

import sideloop

from .command import Commands, add_command
from .flags import LOAD_FLAGS, Flags, add_flags, flag_values

_WORKER_FLAGS: Flags = {
    "stage": (int, "which stage to be (default: by torchrun's rank, or the first that is free)"),
    "device": (str, "auto, cpu, cuda or cuda:N (default: the driver's kind, at torchrun's local rank)"),
    "num_threads": (int, "compute threads (default: the driver's, or this worker's share of the cores)"),
    "trust_remote_code": LOAD_FLAGS["trust_remote_code"],
    "wait": (float, "seconds to keep trying to reach the driver (default: 600)"),
}


def _worker(arguments: argparse.Namespace) -> None:
    given = {name: value for name, value in flag_values(arguments, _WORKER_FLAGS).items() if value is not None}
    sideloop.run_worker(arguments.address, **given)


def add_commands(commands: Commands) -> None:
    summary = "be one stage of a pipeline whose driver is on another host"
    example = "SIDELOOP_PIPELINE_SECRET=<the secret that the driver prints> sideloop worker 10.0.0.5:29600 --stage 1"
    worker = add_command(commands, "worker", _worker, summary, example=example)
    worker.add_argument("address", metavar="HOST:PORT", help="the driver's pipeline_address")
    add_flags(worker, "worker options", _WORKER_FLAGS)
