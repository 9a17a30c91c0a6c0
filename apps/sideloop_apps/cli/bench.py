"""`sideloop bench`."""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import os
from collections.abc import Callable

import sideloop

from .command import Commands, add_command
from .flags import LOAD_FLAGS, add_flags, flag_values, load_model


def _bench(arguments: argparse.Namespace) -> None:
    from .. import bench

    job = arguments.output_len, not arguments.no_ignore_eos, arguments.chat
    with contextlib.ExitStack() as stack:
        if arguments.url is None:
            arguments.model = arguments.model or sideloop.DEFAULT_MODEL
            send = bench.through_handle(stack.enter_context(load_model(arguments)), *job)
        elif unused := [name for name, value in flag_values(arguments, LOAD_FLAGS).items() if value is not None]:
            raise sideloop.SideloopError(
                f"--{unused[0].replace('_', '-')} is for a model that is loaded here, not --url."
            )
        else:
            server = bench.Server(arguments.url, arguments.api_key)
            send = server.sender(arguments.model or server.first_model(), *job)
        seats = arguments.max_concurrency or (16 if arguments.request_rate == math.inf else arguments.num_prompts)
        result = bench.measure(
            send, arguments.num_prompts, arguments.input_len, arguments.request_rate, seats, arguments.seed
        )
    print(json.dumps(result) if arguments.json else bench.render(result))
    if result["failed"]:
        raise sideloop.SideloopError(f"{result['failed']} requests failed. The first: {result['first_error']}")


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def positive_number(text: str) -> float:
        if not kind(text) > 0:
            raise ValueError
        return kind(text)

    return positive_number


def add_commands(commands: Commands) -> None:
    parser = add_command(
        commands,
        "bench",
        _bench,
        "measure throughput and latency, of a model or of a server",
        example="sideloop bench --num-prompts 16\nsideloop bench --url http://127.0.0.1:8000/v1 --request-rate 2",
    )
    parser.add_argument("model", nargs="?", help="a model to load, or with --url its name there (default: the first)")
    parser.add_argument("--url", help="an OpenAI-style server, such as http://127.0.0.1:8000/v1")
    parser.add_argument(
        "--api-key", default=os.environ.get("SIDELOOP_API_KEY"), help="for --url (or set SIDELOOP_API_KEY)"
    )
    for flag, kind, default, description in [
        ("--num-prompts", int, 64, "requests in all (default: 64)"),
        ("--input-len", int, 32, "words in a prompt, each about one token (default: 32)"),
        ("--output-len", int, 64, "tokens in a reply (default: 64)"),
        ("--request-rate", float, math.inf, "requests a second, arriving at random (default: all at once)"),
        ("--max-concurrency", int, None, "the most requests at a time (default: 16, or no limit with a rate)"),
    ]:
        parser.add_argument(flag, type=_positive(kind), default=default, metavar="N", help=description)
    parser.add_argument("--seed", type=int, help="repeats the prompts and the arrivals")
    parser.add_argument("--chat", action="store_true", help="send chat messages, and not raw text")
    parser.add_argument(
        "--no-ignore-eos", action="store_true", help="let replies end early, for a server that lacks ignore_eos"
    )
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    add_flags(parser, "model options", LOAD_FLAGS)
