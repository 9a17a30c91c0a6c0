"""`sideloop run`: one reply, or a chat."""

from __future__ import annotations

import argparse
import io
import os
import re
import sys
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, TextIO

import sideloop

from ..terminal.settings import REPLY_SETTINGS, is_constrained
from ..terminal.text import decode, one_line
from .command import Commands, add_command
from .flags import LOAD_FLAGS, MODEL_HELP, Flags, add_flags, flag_values, load_model
from .model_names import HUB_NAME, names_a_model

_REQUEST_FLAGS: Flags = {"system": (str, "a system prompt"), **REPLY_SETTINGS}
_STANDARD_INPUT = "Standard input"
_OLLAMA_NAME = re.compile(r"[a-z][\w.-]*:[\w.-]+")
_EXAMPLE = f"""\
sideloop run
sideloop run {sideloop.DEFAULT_MODEL}
sideloop run "Why is the sky blue?"
sideloop run {sideloop.DEFAULT_MODEL} "Sum this up." --file report.pdf
echo "Name a colour." | sideloop run > reply.txt"""


def _hint(message: str) -> None:
    print(f"sideloop: {one_line(message)}", file=sys.stderr)


def _is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty()


def _can_chat() -> bool:
    return _is_terminal(sys.stdin) and _is_terminal(sys.stdout)


def _standard_input() -> str:
    return decode(sys.stdin.buffer.read(), _STANDARD_INPUT) if sys.stdin else ""


def _piped() -> str:
    return "" if _is_terminal(sys.stdin) else _standard_input()


def _prompt(argument: str) -> str:
    return _standard_input() if argument == "-" else argument


class _File(NamedTuple):
    path: str
    as_source: bool = False

    def read(self) -> sideloop.Document:
        if self.path != "-":
            return sideloop.read_document(self.path, as_source=self.as_source)
        content = sys.stdin.buffer.read() if sys.stdin else b""
        return sideloop.read_document(content, _STANDARD_INPUT, as_source=self.as_source)


def _attach(
    arguments: argparse.Namespace, handle: sideloop.Handle, documents: Sequence[sideloop.Document]
) -> tuple[list[str], list[str | bytes]]:
    """The texts that go before the prompt, and the images."""
    texts: list[str] = []
    images: list[str | bytes] = list(arguments.image or ())
    for file, document in zip(arguments.file, (document.for_model(handle) for document in documents), strict=True):
        if document.note:
            advice = "" if document.scanned_pages else " --source sends a file as it is."
            _hint(f"{document.name}: {document.note}{advice}")
        texts.append(document.text if file.path == "-" else f"{document.name}:\n{document.text.rstrip()}")
        images += document.pictures
    return texts, images


def _model_and_prompt(arguments: argparse.Namespace) -> tuple[str | None, str | None]:
    """Standard input is left unread where there is a prompt, since it may belong to a shell's loop."""
    model, first, second = arguments.model, arguments.first, arguments.second
    if second is not None:
        if model is not None:
            arguments.usage_error("with --model, give only the prompt, in quotes")
        if _can_chat() and "/" not in first and not os.path.exists(first):
            _hint(f"{first} is taken as the model. A prompt of several words needs quotes.")
        return first, _prompt(second)
    if first is None:
        return model, _piped() or None
    if model is None and names_a_model(first):
        if _can_chat():
            return first, None
        if (piped := _piped()) or arguments.file:
            return first, piped or None
        _hint(f"{first} is taken as the prompt, since there is no other and a chat needs a terminal.")
    elif model is None and _can_chat() and (HUB_NAME.fullmatch(first) or _OLLAMA_NAME.fullmatch(first)):
        _hint(f"{first} is taken as the prompt. For a model, give -m and its name on the Hugging Face Hub.")
    return model, _prompt(first)


def _run(arguments: argparse.Namespace) -> None:
    documents = [file.read() for file in arguments.file]
    model, prompt = _model_and_prompt(arguments)
    arguments.model = sideloop.DEFAULT_MODEL if model is None else model
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a legacy console cannot show every character
    if prompt is None and _can_chat():
        _chat(arguments, documents)
    elif prompt is None and not documents:
        arguments.usage_error("give a prompt, or pipe one in. A chat needs a terminal for both input and output")
    else:
        _reply(arguments, documents, prompt)


def _chat(arguments: argparse.Namespace, documents: Sequence[sideloop.Document]) -> None:
    from ..terminal.chat import Chat

    if arguments.raw:
        arguments.usage_error("--raw needs a prompt to continue")
    with load_model(arguments) as handle:
        texts, images = _attach(arguments, handle, documents)
        Chat(handle, arguments.system, flag_values(arguments, REPLY_SETTINGS), texts, images).run()


def _reply(arguments: argparse.Namespace, documents: Sequence[sideloop.Document], prompt: str | None) -> None:
    settings = flag_values(arguments, _REQUEST_FLAGS)
    with load_model(arguments) as handle:
        texts, images = _attach(arguments, handle, documents)
        message = "\n\n".join(filter(None, [*texts, prompt]))
        stream = handle.stream(message, raw=arguments.raw, images=images or None, **settings)
        if _is_terminal(sys.stdout):
            from ..terminal.reply import open_console, show_reply

            show_reply(open_console(), stream, verbatim=arguments.raw or is_constrained(settings))
        else:
            if _is_terminal(sys.stderr):
                from ..terminal.reply import open_console, show_prompt_progress

                show_prompt_progress(open_console(stderr=True), stream)
            try:
                for text in stream:
                    print(text, end="", flush=True)
            finally:
                print(flush=True)
        (completion,) = stream.result().outputs
    if completion.finish_reason == "abort":
        raise KeyboardInterrupt  # which show_reply has held back
    _ = completion.parsed  # raises for JSON that was cut short or breaks its schema, which a pipe must not take as good
    if completion.finish_reason == "length" and arguments.max_tokens is None:
        print("sideloop: the reply was cut short, since the context is full. See --max-model-len.", file=sys.stderr)


def add_commands(commands: Commands) -> None:
    run = add_command(commands, "run", _run, "chat in the terminal, or stream one reply", example=_EXAMPLE)
    run.usage = "%(prog)s [options] [MODEL] [PROMPT]"
    for name, metavar, description in [
        ("first", "MODEL", MODEL_HELP),
        ("second", "PROMPT", "the prompt, or - for standard input (default: what is piped in, or else a chat)"),
    ]:
        # Not nargs="?", with which argparse takes no flag between the two.
        run.add_argument(name, metavar=metavar, help=description).required = False
    run.add_argument("-m", "--model", help="the model, where MODEL could be taken for a prompt")
    run.add_argument("--raw", action="store_true", help="continue the text, without the chat template")
    add_file_flag = partial(run.add_argument, action="append", dest="file", default=[], metavar="PATH")
    add_file_flag("--file", type=_File, help="a text, PDF, Word or HTML file to add, or -; may be repeated")
    add_file_flag("--source", type=partial(_File, as_source=True), help="as --file, but HTML keeps its markup")
    run.add_argument("--image", action="append", metavar="PATH", help="for a vision model; may be repeated")
    add_flags(run, "reply options", _REQUEST_FLAGS, repeat_lists=True)
    add_flags(run, "model options", LOAD_FLAGS)
