"""The commands that listen on a port."""

from __future__ import annotations

import argparse
import importlib
import os
from functools import partial
from typing import Any

import sideloop

from .command import Action, Commands, add_command
from .flags import LOAD_FLAGS, MODEL_HELP, add_flags, flag_values, json_value, load_model

_NEEDLESS_FLAGS = (
    *("--enable-lora", "--enforce-eager", "--enable-auto-tool-choice"),
    *("--disable-log-requests", "--enable-tokenizer-info-endpoint"),
)


def _access_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Those that this command has. A slip in one shows here, before the model is loaded."""
    from sideloop.hosting import Access

    options = {"share_prefix_cache": arguments.share_prefix_cache}
    for name in ("allowed_hosts", "allowed_origins"):
        if lists := getattr(arguments, name, None):
            options[name] = [entry for listed in lists for entry in listed]
    Access(**options)
    return options


def _api_keys(arguments: argparse.Namespace) -> list[str] | None:
    """Flags go over the environment. SIDELOOP_API_KEY is one key, whatever characters it has."""
    if arguments.api_key:
        return list(arguments.api_key)
    keys = [os.environ["SIDELOOP_API_KEY"]] if "SIDELOOP_API_KEY" in os.environ else []
    if "SIDELOOP_API_KEYS" in os.environ:
        keys += [key.strip() for key in os.environ["SIDELOOP_API_KEYS"].split(",")]
    return keys or None


def _chat(arguments: argparse.Namespace) -> None:
    from sideloop.gradio import Loading

    from ..chat import serve

    loading = Loading(arguments.model, **flag_values(arguments, LOAD_FLAGS))
    options = _access_options(arguments)
    serve(loading, arguments.host, arguments.port, arguments.auth, open_browser=not arguments.no_browser, **options)


def _service(module: str, extra: str, arguments: argparse.Namespace) -> None:
    try:
        service = importlib.import_module(f"..services.{module}", __package__)
    except (ImportError, NotImplementedError) as error:  # grpcio raises the latter without grpcio-tools
        raise sideloop.SideloopError(f"{error}. Install sideloop with its [{extra}] extra.") from None
    options = _access_options(arguments)
    with load_model(arguments) as handle:
        service.serve(handle, arguments.host, arguments.port, **options)


def _fastapi(arguments: argparse.Namespace) -> None:
    from ..services.fastapi_app import serve

    serve(
        arguments.model,
        arguments.host,
        arguments.port,
        **_access_options(arguments),
        **flag_values(arguments, LOAD_FLAGS),
    )


def _serve(arguments: argparse.Namespace) -> None:
    from ..server import serve

    options = _access_options(arguments) | {"api_key": _api_keys(arguments)}
    with load_model(arguments) as handle:
        for name, source in arguments.lora_modules:
            handle.load_lora(name, source)
        serve(handle, arguments.host, arguments.port, served_model_name=arguments.served_model_name, **options)


def _entries(text: str) -> list[str]:
    """With commas between them, or as vLLM takes them, in a JSON list."""
    return list(json_value(text)) if text.startswith("[") else text.split(",")


def _lora_module(text: str) -> tuple[str, str]:
    name, _, source = text.partition("=")
    if text.startswith("{"):
        name, source = json_value(text).get("name"), json_value(text).get("path")
    if not name or not source:
        raise argparse.ArgumentTypeError("expected NAME=PATH")
    return name, source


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
    commands: Commands, name: str, action: Action, summary: str, port: int | None, *, example: str
) -> argparse.ArgumentParser:
    parser = add_command(commands, name, action, summary, example=example)
    parser.add_argument("model", nargs="?", default=sideloop.DEFAULT_MODEL, help=MODEL_HELP)
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=_port, default=port, help=f"default: {port or 'the first free one from 7860'}")
    if name != "grpc":  # which no browser speaks
        _add_web_flags(parser)
    parser.add_argument(
        "--share-prefix-cache",
        action="store_true",
        help="let different callers reuse each other's prompts, so that one can confirm a guess at another's",
    )
    add_flags(parser, "model options", LOAD_FLAGS)
    return parser


def _add_web_flags(parser: argparse.ArgumentParser) -> None:
    lists: dict[str, Any] = {"nargs": "+", "action": "extend", "type": _entries}
    parser.add_argument(
        "--allowed-hosts",
        metavar="NAME",
        help="names to answer besides the local ones, such as a proxy's, or '*' (or set SIDELOOP_ALLOWED_HOSTS)",
        **lists,
    )
    parser.add_argument(
        "--allowed-origins",
        metavar="ORIGIN",
        help="web pages that may call the server, such as http://localhost:3000, or '*' (default: none)",
        **lists,
    )


def _add_serve(commands: Commands) -> None:
    example = f"sideloop serve {sideloop.DEFAULT_MODEL} --port 8001 --api-key secret"
    parser = _add_server(commands, "serve", _serve, "serve OpenAI's and Anthropic's APIs", 8000, example=example)
    parser.add_argument("--served-model-name", nargs="+", metavar="NAME", help="what clients call the model")
    parser.add_argument(
        "--api-key",
        action="append",
        metavar="KEY",
        help="required of clients; may be repeated (or set SIDELOOP_API_KEY, or SIDELOOP_API_KEYS with commas)",
    )
    parser.add_argument(
        "--lora-modules",
        nargs="+",
        type=_lora_module,
        default=[],
        metavar="NAME=PATH",
        help="adapters to serve as models",
    )
    for flag in _NEEDLESS_FLAGS:
        parser.add_argument(flag, action="store_true", help="accepted for vLLM's scripts, and not needed")


def add_commands(commands: Commands) -> None:
    chat = _add_server(commands, "chat", _chat, "serve a chat page", None, example="sideloop chat --auth ada:secret")
    chat.add_argument(
        "--auth", type=_login, action="append", metavar="USER:PASSWORD", help="require a login; may be repeated"
    )
    chat.add_argument("--no-browser", action="store_true", help="do not open the page in a browser")
    _add_serve(commands)
    services: list[tuple[str, Action, str, int]] = [
        ("flask", partial(_service, "flask_app", "flask"), "serve a threaded Flask app", 5000),
        ("fastapi", _fastapi, "serve a FastAPI app", 8000),
        ("grpc", partial(_service, "grpc_server", "grpc"), "serve a synchronous gRPC service", 50051),
    ]
    for name, action, summary, port in services:
        _add_server(commands, name, action, summary, port, example=f"sideloop {name} --port {port + 1}")
