"""`sideloop run`."""

from __future__ import annotations

import argparse
import io
import sys

import sideloop

from .command import Commands, add_command
from .flags import LOAD_FLAGS, MODEL_HELP, Flags, add_flags, flag_values, load_model

_NOT_FOR_ONE_TEXT = ("n", "logprobs", "prompt_logprobs", "logit_bias", "logits_processors")
_REQUEST_FLAGS: Flags = {
    "system": (str, "a system prompt"),
    "timeout": (float, "seconds for the whole reply"),
    **{name: (f.kind, f.help) for name, f in sideloop.SAMPLING_FIELDS.items() if name not in _NOT_FOR_ONE_TEXT},
}


def _run(arguments: argparse.Namespace) -> None:
    prompt = arguments.prompt
    if prompt == "-":
        prompt = _decode(sys.stdin.buffer.read())
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a legacy console cannot show every character
    with load_model(arguments) as handle:
        stream = handle.stream(
            prompt, raw=arguments.raw, images=arguments.image, **flag_values(arguments, _REQUEST_FLAGS)
        )
        try:
            for text in stream:
                print(text, end="", flush=True)
        finally:
            print(flush=True)
        if stream.result().finish_reason == "length" and arguments.max_tokens is None:
            print("sideloop: the reply reached its length limit. See --max-tokens.", file=sys.stderr)


def _decode(content: bytes) -> str:
    """Read piped text as editors and shells on any system write it."""
    encoding = "utf-16" if content.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
    try:
        return content.decode(encoding).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise sideloop.InvalidRequestError(
            f"Standard input is not UTF-8 text: byte {error.start} is invalid. Convert it to UTF-8."
        ) from None


def add_commands(commands: Commands) -> None:
    run = add_command(
        commands, "run", _run, "stream one reply to the terminal", example='sideloop run "Why is the sky blue?"'
    )
    run.add_argument("prompt", help="the prompt, or - to read it from standard input")
    run.add_argument("-m", "--model", default=sideloop.DEFAULT_MODEL, help=MODEL_HELP)
    run.add_argument("--raw", action="store_true", help="continue the text, without the chat template")
    run.add_argument("--image", action="append", metavar="PATH", help="for a vision model; may be repeated")
    add_flags(run, "reply options", _REQUEST_FLAGS, repeat_lists=True)
    add_flags(run, "model options", LOAD_FLAGS)
