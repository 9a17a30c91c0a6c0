"""The `sideloop` command."""

from __future__ import annotations

import argparse
import importlib
import io
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import sideloop

_Flags = dict[str, tuple[Callable[[str], Any], str]]

_LOAD_FLAGS: _Flags = {
    "revision": (str, "a branch, tag or commit of a Hub model"),
    "dtype": (str, "how weights are stored: auto, bfloat16, float16 or float32"),
    "device": (str, "auto, cpu, cuda, cuda:N or mps"),
    "runner": (str, "auto, fused, paged or native"),
    "trust_remote_code": (bool, "let the model run code from its own repository"),
    "num_threads": (int, "compute threads (default: the usable cores)"),
    "max_model_len": (int, "the context length, in tokens"),
    "max_num_seqs": (int, "the most completions in one step"),
    "kv_cache_memory_bytes": (int, "the size of the KV cache"),
    "pipeline_parallel_size": (int, "the number of processes that share the model's layers"),
    "pipeline_address": (str, "HOST:PORT, at which `sideloop worker` processes join"),
    "local_stages": (int, "with an address, how many stages to start on this host"),
}
_WORKER_FLAGS: _Flags = {
    "stage": (int, "which stage to be (default: by torchrun's rank, or the first that is free)"),
    **{name: _LOAD_FLAGS[name] for name in ("device", "num_threads", "trust_remote_code")},
    "wait": (float, "seconds to keep trying to reach the driver (default: 600)"),
}
_REQUEST_FLAGS: _Flags = {
    "system": (str, "a system prompt"),
    "max_tokens": (int, "the longest reply (default: up to 2048)"),
    "temperature": (float, "0 is greedy (default: the model's own setting)"),
    "top_p": (float, "sample from the likeliest tokens that make up this probability"),
    "top_k": (int, "sample from this many likeliest tokens"),
    "seed": (int, "makes sampling repeatable"),
    "timeout": (float, "seconds for the whole reply"),
}
_MODEL_HELP = f"a Hugging Face Hub name or a folder (default: {sideloop.DEFAULT_MODEL})"


def _add_flags(parser: argparse.ArgumentParser, title: str, flags: _Flags) -> None:
    group = parser.add_argument_group(title)
    for name, (kind, description) in flags.items():
        metavar = {int: "N", float: "X"}.get(kind, "TEXT")  # type: ignore[call-overload]
        form: dict[str, Any] = {"action": "store_true"} if kind is bool else {"type": kind, "metavar": metavar}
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
        stream = handle.stream(prompt, raw=arguments.raw, **_values(arguments, _REQUEST_FLAGS))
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


def _service(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(f"{__package__}.services.{module}")
    except (ImportError, NotImplementedError) as error:  # grpcio raises the latter without grpcio-tools
        raise sideloop.SideloopError(f"{error}. Install sideloop with its [{extra}] extra.") from None


def _flask(arguments: argparse.Namespace) -> None:
    service = _service("flask_app", extra="flask")
    with _load(arguments) as handle:
        service.serve(handle, arguments.host, arguments.port)


def _grpc(arguments: argparse.Namespace) -> None:
    service = _service("grpc_server", extra="grpc")
    with _load(arguments) as handle:
        service.serve(handle, arguments.host, arguments.port)


def _fastapi(arguments: argparse.Namespace) -> None:
    from .services.fastapi_app import serve

    serve(arguments.model, arguments.host, arguments.port, **_values(arguments, _LOAD_FLAGS))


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
    _add_flags(run, "reply options", _REQUEST_FLAGS)
    _add_flags(run, "model options", _LOAD_FLAGS)
    run.set_defaults(action=_run)

    chat = _add_server(commands, "chat", "serve a chat page", None, _chat)
    chat.add_argument(
        "--auth", type=_login, action="append", metavar="USER:PASSWORD", help="require a login; may be repeated"
    )
    _add_server(commands, "flask", "serve a threaded Flask app", 5000, _flask)
    _add_server(commands, "fastapi", "serve a FastAPI app", 8000, _fastapi)
    _add_server(commands, "grpc", "serve a synchronous gRPC service", 50051, _grpc)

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
