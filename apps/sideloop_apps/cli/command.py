"""How a module adds a command."""

from __future__ import annotations

import argparse
import textwrap
from collections.abc import Callable
from typing import TypeAlias

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"  # noqa: SLF001
Action = Callable[[argparse.Namespace], None]


def add_command(
    commands: Commands, name: str, action: Action, summary: str, *, example: str
) -> argparse.ArgumentParser:
    """Each line of `example` is a shell command. `action` may refuse its arguments with `arguments.usage_error`."""
    parser = commands.add_parser(
        name,
        help=summary,
        description=summary,
        epilog=f"example:\n{textwrap.indent(example, '  ')}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.set_defaults(action=action, usage_error=parser.error)
    return parser
