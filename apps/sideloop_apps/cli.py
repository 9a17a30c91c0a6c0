"""The `sideloop` command."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import io
import json
import math
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import sideloop

_Flags = dict[str, tuple[Any, str]]  # each with its type and its help


def _json(text: str) -> Any:
    try:
        return json.loads(text.removeprefix("\ufeff"))
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"not valid JSON: {error}") from None


_LOAD_FLAGS: _Flags = {name: (option.kind, option.help) for name, option in sideloop.LOAD_OPTIONS.items()}
_WORKER_FLAGS: _Flags = {
    "stage": (int, "which stage to be (default: by torchrun's rank, or the first that is free)"),
    "device": (str, "auto, cpu, cuda or cuda:N (default: the driver's kind, at torchrun's local rank)"),
    "num_threads": (int, "compute threads (default: the driver's, or this worker's share of the cores)"),
    "trust_remote_code": _LOAD_FLAGS["trust_remote_code"],
    "wait": (float, "seconds to keep trying to reach the driver (default: 600)"),
}
_NOT_FOR_ONE_TEXT = ("n", "logprobs", "prompt_logprobs", "logit_bias", "logits_processors")
_REQUEST_FLAGS: _Flags = {
    "system": (str, "a system prompt"),
    "timeout": (float, "seconds for the whole reply"),
    **{name: (f.kind, f.help) for name, f in sideloop.SAMPLING_FIELDS.items() if name not in _NOT_FOR_ONE_TEXT},
}
_MODEL_HELP = f"a Hugging Face Hub name, a folder, a GGUF file or org/repo:Q4_K_M (default: {sideloop.DEFAULT_MODEL})"


def _add_flags(parser: argparse.ArgumentParser, title: str, flags: _Flags) -> None:
    group = parser.add_argument_group(title)
    for name, (kind, description) in flags.items():
        form: dict[str, Any] = {"type": _json if getattr(kind, "__origin__", None) is dict else kind}
        if getattr(kind, "__origin__", None) is list:
            form = {"type": kind.__args__[0], "nargs": "+"}
            if name in _REQUEST_FLAGS:  # with nargs, a flag before the prompt would swallow it
                form = {"type": kind.__args__[0], "action": "append"}
                description += "; may be repeated"
        form["metavar"] = {int: "N", float: "X", _json: "JSON"}.get(form["type"], "TEXT")
        if kind is bool:
            form = {"action": argparse.BooleanOptionalAction}
        group.add_argument(f"--{name.replace('_', '-')}", default=None, help=description, **form)


def _values(arguments: argparse.Namespace, flags: _Flags) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in flags}


def _load(arguments: argparse.Namespace) -> sideloop.Handle:
    return sideloop.load(arguments.model, **_values(arguments, _LOAD_FLAGS))


def _run(arguments: argparse.Namespace) -> None:
    prompt = arguments.prompt
    if prompt == "-":
        prompt = _decode(sys.stdin.buffer.read())
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a legacy console cannot show every character
    with _load(arguments) as handle:
        stream = handle.stream(prompt, raw=arguments.raw, images=arguments.image, **_values(arguments, _REQUEST_FLAGS))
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


def _chat(arguments: argparse.Namespace) -> None:
    from .chat import serve

    with _load(arguments) as handle:
        serve(handle, arguments.host, arguments.port, arguments.auth)


def _service(module: str, extra: str, arguments: argparse.Namespace) -> None:
    try:
        service = importlib.import_module(f"{__package__}.services.{module}")
    except (ImportError, NotImplementedError) as error:  # grpcio raises the latter without grpcio-tools
        raise sideloop.SideloopError(f"{error}. Install sideloop with its [{extra}] extra.") from None
    with _load(arguments) as handle:
        service.serve(handle, arguments.host, arguments.port)


def _fastapi(arguments: argparse.Namespace) -> None:
    from .services.fastapi_app import serve

    serve(arguments.model, arguments.host, arguments.port, **_values(arguments, _LOAD_FLAGS))


def _serve(arguments: argparse.Namespace) -> None:
    from .server import serve

    with _load(arguments) as handle:
        for name, source in arguments.lora_modules:
            handle.load_lora(name, source)
        options = {"served_model_name": arguments.served_model_name, "api_key": arguments.api_key}
        serve(handle, arguments.host, arguments.port, **options)


def _bench(arguments: argparse.Namespace) -> None:
    from . import bench

    job = arguments.output_len, not arguments.no_ignore_eos, arguments.chat
    with contextlib.ExitStack() as stack:
        if arguments.url is None:
            arguments.model = arguments.model or sideloop.DEFAULT_MODEL
            send = bench.through_handle(stack.enter_context(_load(arguments)), *job)
        elif unused := [name for name, value in _values(arguments, _LOAD_FLAGS).items() if value is not None]:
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


def _lora_module(text: str) -> tuple[str, str]:
    name, _, source = text.partition("=")
    if text.startswith("{"):
        name, source = _json(text).get("name"), _json(text).get("path")
    if not name or not source:
        raise argparse.ArgumentTypeError("expected NAME=PATH")
    return name, source


def _add_serve(commands: Any) -> None:
    parser = _add_server(commands, "serve", "serve an OpenAI-compatible API", 8000, _serve)
    parser.add_argument("--served-model-name", nargs="+", metavar="NAME", help="what clients call the model")
    parser.add_argument(
        "--api-key", default=os.environ.get("SIDELOOP_API_KEY"), help="required of clients (or set SIDELOOP_API_KEY)"
    )
    parser.add_argument(
        "--lora-modules",
        nargs="+",
        type=_lora_module,
        default=[],
        metavar="NAME=PATH",
        help="adapters to serve as models",
    )
    for flag in ("--enable-lora", "--enforce-eager", "--enable-auto-tool-choice", "--disable-log-requests"):
        parser.add_argument(flag, action="store_true", help="accepted for vLLM's scripts, and not needed")


def _add_bench(commands: Any) -> None:
    parser = commands.add_parser("bench", help="measure throughput and latency, of a model or of a server")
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
    _add_flags(parser, "model options", _LOAD_FLAGS)
    parser.set_defaults(action=_bench)


def _worker(arguments: argparse.Namespace) -> None:
    given = {name: value for name, value in _values(arguments, _WORKER_FLAGS).items() if value is not None}
    sideloop.run_worker(arguments.address, **given)


def _port(text: str) -> int:
    if not text.isdigit() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)


def _login(text: str) -> tuple[str, str]:
    user, _, password = text.partition(":")
    if not user or not password:
        raise argparse.ArgumentTypeError("expected USER:PASSWORD")
    return user, password


def _add_server(
    commands: Any, name: str, summary: str, port: int | None, action: Callable[[argparse.Namespace], None]
) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(name, help=summary, description=summary)
    parser.add_argument("model", nargs="?", default=sideloop.DEFAULT_MODEL, help=_MODEL_HELP)
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=_port, default=port, help=f"default: {port or 'the first free one from 7860'}")
    _add_flags(parser, "model options", _LOAD_FLAGS)
    parser.set_defaults(action=action)
    return parser


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="sideloop", description="Run a language model on this machine.")
    parser.add_argument("--version", action="version", version=f"sideloop {sideloop.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    run = commands.add_parser("run", help="stream one reply to the terminal")
    run.add_argument("prompt", help="the prompt, or - to read it from standard input")
    run.add_argument("-m", "--model", default=sideloop.DEFAULT_MODEL, help=_MODEL_HELP)
    run.add_argument("--raw", action="store_true", help="continue the text, without the chat template")
    run.add_argument("--image", action="append", metavar="PATH", help="for a vision model; may be repeated")
    _add_flags(run, "reply options", _REQUEST_FLAGS)
    _add_flags(run, "model options", _LOAD_FLAGS)
    run.set_defaults(action=_run)

    chat = _add_server(commands, "chat", "serve a chat page", None, _chat)
    chat.add_argument(
        "--auth", type=_login, action="append", metavar="USER:PASSWORD", help="require a login; may be repeated"
    )
    _add_serve(commands)
    _add_bench(commands)
    _add_server(commands, "flask", "serve a threaded Flask app", 5000, partial(_service, "flask_app", "flask"))
    _add_server(commands, "fastapi", "serve a FastAPI app", 8000, _fastapi)
    _add_server(commands, "grpc", "serve a synchronous gRPC service", 50051, partial(_service, "grpc_server", "grpc"))

    worker = commands.add_parser("worker", help="be one stage of a pipeline whose driver is on another host")
    worker.add_argument("address", metavar="HOST:PORT", help="the driver's pipeline_address")
    _add_flags(worker, "worker options", _WORKER_FLAGS)
    worker.set_defaults(action=_worker)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        arguments.action(arguments)
    except BrokenPipeError:  # the reader has left, as `head` does; keep the flush at exit from failing too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (sideloop.SideloopError, OSError) as error:
        print(f"sideloop: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
