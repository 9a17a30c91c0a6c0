"""A threaded Flask service. With gunicorn: `gunicorn --threads 16 "mymodule:create_app(sideloop.load())"`."""

from __future__ import annotations

import io
import selectors
import socket
from collections.abc import Iterator
from typing import Any

import flask
from werkzeug.exceptions import RequestEntityTooLarge
from werkzeug.serving import BaseWSGIServer, WSGIRequestHandler, make_server

import sideloop
from sideloop.hosting import Access, Caller, TimedReader

from . import wire

_POLL_SECONDS = 0.1


def create_app(handle: sideloop.Handle, **options: Any) -> flask.Flask:
    """The service as an app. `options` are `sideloop.hosting.Access`'s, such as `allowed_hosts`."""
    app = flask.Flask(__name__)
    app.config["MAX_CONTENT_LENGTH"] = wire.MAX_BODY_BYTES + 1  # so that a chunked body, cut here, reads as too long
    access = app.extensions["access"] = Access(**options)

    @app.before_request
    def check() -> None:
        access.check(Caller.from_wsgi(flask.request.environ))

    @app.after_request
    def allow_origin(response: flask.Response) -> flask.Response:
        if flask.request.origin and {"*", flask.request.origin} & set(access.allowed_origins):
            response.headers["Access-Control-Allow-Origin"] = flask.request.origin
            response.headers["Access-Control-Allow-Headers"] = "*"
        return response

    def start() -> sideloop.Stream:
        try:
            body = flask.request.get_data()
        except RequestEntityTooLarge:
            raise wire.BodyTooLargeError from None
        return handle.stream(**wire.read_request(handle, body, Caller.from_wsgi(flask.request.environ), access))

    @app.post("/generate")
    def generate() -> flask.Response:
        with start() as stream:
            for _ in _pieces(stream, _connection()):
                pass
            return flask.jsonify(wire.checked(stream.result()).to_dict())

    @app.post("/stream")
    def stream_events() -> flask.Response:
        stream, connection = start(), _connection()

        def events() -> Iterator[str]:
            try:
                for text in _pieces(stream, connection):
                    # Where the socket is out of reach, a failed write is the only sign that the client has gone.
                    yield wire.event(text=text) if text else wire.HEARTBEAT
                yield wire.event(finish_reason=wire.checked(stream.result()).finish_reason)
            except sideloop.SideloopError as error:
                yield wire.event(error=str(error))

        response = flask.Response(events(), mimetype="text/event-stream")
        response.call_on_close(stream.cancel)
        return response

    @app.errorhandler(500)
    @app.errorhandler(sideloop.SideloopError)
    def refuse(error: Exception) -> flask.Response:
        return flask.Response(*wire.failure(error), mimetype="application/json")

    return app


def _connection() -> socket.socket | None:
    environ = flask.request.environ
    return environ.get("werkzeug.socket") or environ.get("gunicorn.socket")


def _pieces(stream: sideloop.Stream, connection: socket.socket | None) -> Iterator[str]:
    """The stream's text, with "" for each pause. A client that goes away cancels it."""
    while (text := stream.read(timeout=_POLL_SECONDS)) is not None:
        if connection is not None and _has_hung_up(connection):
            stream.cancel()
        yield text


def _has_hung_up(connection: socket.socket) -> bool:
    with selectors.DefaultSelector() as selector:
        selector.register(connection, selectors.EVENT_READ)
        try:
            return bool(selector.select(0)) and not connection.recv(1, socket.MSG_PEEK)
        except ValueError:  # a TLS socket cannot peek
            return False
        except OSError:
            return True


class _TimedHandler(WSGIRequestHandler):
    def setup(self) -> None:
        super().setup()
        self.rfile.close()
        self.rfile = io.BufferedReader(TimedReader(self.connection))


def create_server(handle: sideloop.Handle, host: str, port: int, **options: Any) -> BaseWSGIServer:
    """Werkzeug's server around `create_app`, which hangs up on clients that stall."""
    app = create_app(handle, **options)
    app.extensions["access"].add_own_name(host)
    return make_server(host, port, app, threaded=True, request_handler=_TimedHandler)


def serve(handle: sideloop.Handle, host: str, port: int, **options: Any) -> None:
    server = create_server(handle, host, port, **options)
    print(f"Serving POST /generate and POST /stream on http://{host}:{server.port}", flush=True)
    server.serve_forever()
