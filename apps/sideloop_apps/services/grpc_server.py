"""A synchronous gRPC service."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

import sideloop

from .grpc_client import messages, services

_MAX_CALLS = 256  # each holds a thread; more are refused and not left to queue unseen
_OPTIONS = {"grpc.max_receive_message_length": 8 * 2**20, "grpc.so_reuseport": 0}
_CODES = {
    sideloop.InvalidRequestError: grpc.StatusCode.INVALID_ARGUMENT,
    sideloop.OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    sideloop.ClosedError: grpc.StatusCode.UNAVAILABLE,
}


class Generation:
    def __init__(self, handle: sideloop.Handle) -> None:
        self._handle = handle

    def Generate(self, request: Any, context: grpc.ServicerContext) -> Any:
        with self._running(request, context) as stream:
            output = stream.result()
            return messages.GenerateReply(text=output.text, finish_reason=output.finish_reason)

    def Stream(self, request: Any, context: grpc.ServicerContext) -> Iterator[Any]:
        with self._running(request, context) as stream:
            for text in stream:
                yield messages.GenerateReply(text=text)
            yield messages.GenerateReply(finish_reason=stream.result().finish_reason)

    @contextlib.contextmanager
    def _running(self, request: Any, context: grpc.ServicerContext) -> Iterator[sideloop.Stream]:
        fields = {field.name: value for field, value in request.ListFields()}
        fields.update(prompt=request.prompt, stop=list(request.stop))
        try:
            with self._handle.stream(**fields) as stream:
                # Fires at once on a disconnect or a passed deadline, and so wakes this thread.
                if not context.add_callback(stream.cancel):
                    stream.cancel()
                yield stream
        except sideloop.SideloopError as error:
            codes = (code for kind, code in _CODES.items() if isinstance(error, kind))
            context.abort(next(codes, grpc.StatusCode.INTERNAL), str(error))


def start_server(handle: sideloop.Handle, host: str, port: int, max_calls: int = _MAX_CALLS) -> tuple[grpc.Server, str]:
    """Return the running server and its address."""
    server = grpc.server(
        ThreadPoolExecutor(max_calls), options=list(_OPTIONS.items()), maximum_concurrent_rpcs=max_calls
    )
    services.add_GenerationServicer_to_server(Generation(handle), server)
    host = f"[{host}]" if ":" in host else host
    try:
        port = server.add_insecure_port(f"{host}:{port}")
    except RuntimeError:
        raise OSError(f"Cannot listen on {host}:{port}. Is the port in use? Choose another with --port.") from None
    server.start()
    return server, f"{host}:{port}"


def serve(handle: sideloop.Handle, host: str, port: int) -> None:
    server, address = start_server(handle, host, port)
    print(f"Serving sideloop.Generation on {address}", flush=True)
    try:
        server.wait_for_termination()
    finally:
        server.stop(grace=None).wait()
