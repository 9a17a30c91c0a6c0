"""Flags made from tables of settings, and the model that they describe."""

from __future__ import annotations

import argparse
import json
from typing import Any

import sideloop

Flags = dict[str, tuple[Any, str]]  # each with its type and its help


def json_value(text: str) -> Any:
    try:
        return json.loads(text.removeprefix("\ufeff"))
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"not valid JSON: {error}") from None


LOAD_FLAGS: Flags = {name: (option.kind, option.help) for name, option in sideloop.LOAD_OPTIONS.items()}
MODEL_HELP = f"a Hugging Face Hub name, a folder, a GGUF file or org/repo:Q4_K_M (default: {sideloop.DEFAULT_MODEL})"


def add_flags(parser: argparse.ArgumentParser, title: str, flags: Flags, *, repeat_lists: bool = False) -> None:
    group = parser.add_argument_group(title)
    for name, (kind, description) in flags.items():
        form: dict[str, Any] = {"type": json_value if getattr(kind, "__origin__", None) is dict else kind}
        if getattr(kind, "__origin__", None) is list:
            form = {"type": kind.__args__[0], "nargs": "+"}
            if repeat_lists:  # with nargs, a flag before the prompt would swallow it
                form = {"type": kind.__args__[0], "action": "append"}
                description += "; may be repeated"
        form["metavar"] = {int: "N", float: "X", json_value: "JSON"}.get(form["type"], "TEXT")
        if kind is bool:
            form = {"action": argparse.BooleanOptionalAction}
        group.add_argument(f"--{name.replace('_', '-')}", default=None, help=description, **form)


def flag_values(arguments: argparse.Namespace, flags: Flags) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in flags}


def load_model(arguments: argparse.Namespace) -> sideloop.Handle:
    return sideloop.load(arguments.model, **flag_values(arguments, LOAD_FLAGS))
