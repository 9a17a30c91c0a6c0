"""A synchronous gRPC service."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

import sideloop
from sideloop.hosting import Access, Caller

from .grpc_client import messages

_MAX_CALLS = 256  # each holds a thread; more are refused and not left to queue unseen
_IDLE_SECONDS = 30.0  # for a connection with no call. A client's channel connects again by itself
_REQUEST_SECONDS = 120.0  # for a call's whole request, since gRPC does not tell how much of it has come
_CODES = {
    sideloop.InvalidRequestError: grpc.StatusCode.INVALID_ARGUMENT,
    sideloop.OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    sideloop.ClosedError: grpc.StatusCode.UNAVAILABLE,
}


class Generation:
    """Each method is given its request as a stream of one. gRPC would otherwise wait for it without a time limit."""

    def __init__(self, handle: sideloop.Handle, access: Access) -> None:
        self._handle = handle
        self._access = access

    def Generate(self, requests: Iterator[Any], context: grpc.ServicerContext) -> Any:
        with self._running(_receive(requests, context), context) as stream:
            output = stream.result()
            return messages.GenerateReply(text=output.text, finish_reason=output.finish_reason)

    def Stream(self, requests: Iterator[Any], context: grpc.ServicerContext) -> Iterator[Any]:
        with self._running(_receive(requests, context), context) as stream:
            for text in stream:
                yield messages.GenerateReply(text=text)
            yield messages.GenerateReply(finish_reason=stream.result().finish_reason)

    @contextlib.contextmanager
    def _running(self, request: Any, context: grpc.ServicerContext) -> Iterator[sideloop.Stream]:
        fields = {field.name: value for field, value in request.ListFields()}
        fields.update(prompt=request.prompt, stop=list(request.stop))
        caller = Caller(context.peer().rpartition(":")[0], dict(context.invocation_metadata()))  # without the port
        try:
            fields["cache_salt"] = self._access.cache_salt(caller, fields.get("cache_salt"))
            with self._handle.stream(**fields) as stream:
                # Fires at once on a disconnect or a passed deadline, and so wakes this thread.
                if not context.add_callback(stream.cancel):
                    stream.cancel()
                yield stream
        except sideloop.SideloopError as error:
            codes = (code for kind, code in _CODES.items() if isinstance(error, kind))
            context.abort(next(codes, grpc.StatusCode.INTERNAL), str(error))


def _receive(requests: Iterator[Any], context: grpc.ServicerContext) -> Any:
    timer = threading.Timer(_REQUEST_SECONDS, context.cancel)
    timer.start()
    try:
        return next(requests)
    except StopIteration:
        context.abort(grpc.StatusCode.INVALID_ARGUMENT, "The call has no request.")
    finally:
        timer.cancel()


def start_server(
    handle: sideloop.Handle, host: str, port: int, max_calls: int = _MAX_CALLS, *, share_prefix_cache: bool = False
) -> tuple[grpc.Server, str]:
    """Return the running server and its address."""
    service = Generation(handle, Access(share_prefix_cache=share_prefix_cache))
    codecs = messages.GenerateRequest.FromString, messages.GenerateReply.SerializeToString
    methods = {
        "Generate": grpc.stream_unary_rpc_method_handler(service.Generate, *codecs),
        "Stream": grpc.stream_stream_rpc_method_handler(service.Stream, *codecs),
    }
    options = {
        "grpc.max_receive_message_length": 8 * 2**20,
        "grpc.so_reuseport": 0,
        "grpc.server_handshake_timeout_ms": round(1000 * _IDLE_SECONDS),
        "grpc.max_connection_idle_ms": round(1000 * _IDLE_SECONDS),
    }
    server = grpc.server(
        ThreadPoolExecutor(max_calls),
        handlers=[grpc.method_handlers_generic_handler("sideloop.Generation", methods)],
        options=list(options.items()),
        maximum_concurrent_rpcs=max_calls,
    )
    host = f"[{host}]" if ":" in host else host
    try:
        port = server.add_insecure_port(f"{host}:{port}")
    except RuntimeError:
        raise OSError(f"Cannot listen on {host}:{port}. Is the port in use? Choose another with --port.") from None
    server.start()
    return server, f"{host}:{port}"


def serve(handle: sideloop.Handle, host: str, port: int, *, share_prefix_cache: bool = False) -> None:
    server, address = start_server(handle, host, port, share_prefix_cache=share_prefix_cache)
    print(f"Serving sideloop.Generation on {address}", flush=True)
    try:
        server.wait_for_termination()
    finally:
        server.stop(grace=None).wait()
