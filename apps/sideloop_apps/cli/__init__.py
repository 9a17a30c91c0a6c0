"""The `sideloop` command. Each group of commands is a module with an `add_commands`."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

import sideloop

from ..terminal.text import printable
from . import batch, bench, models, run, servers, worker


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="sideloop", description="Run a language model on this machine.")
    parser.add_argument("--version", action="version", version=f"sideloop {sideloop.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for group in (run, batch, models, servers, bench, worker):
        group.add_commands(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        arguments.action(arguments)
    except BrokenPipeError:  # the reader has left, as `head` does; keep the flush at exit from failing too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (sideloop.SideloopError, OSError) as error:
        print(f"sideloop: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
