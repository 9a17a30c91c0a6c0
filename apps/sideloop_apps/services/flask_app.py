"""A threaded Flask service. With gunicorn: `gunicorn --threads 16 "mymodule:create_app(sideloop.load())"`."""

from __future__ import annotations

import selectors
import socket
from collections.abc import Iterator

import flask
from werkzeug.exceptions import RequestEntityTooLarge
from werkzeug.serving import make_server

import sideloop

from . import wire

_POLL_SECONDS = 0.1


def create_app(handle: sideloop.Handle) -> flask.Flask:
    app = flask.Flask(__name__)
    app.config["MAX_CONTENT_LENGTH"] = wire.MAX_BODY_BYTES + 1  # so that a chunked body, cut here, reads as too long

    def start() -> sideloop.Stream:
        try:
            body = flask.request.get_data()
        except RequestEntityTooLarge:
            raise wire.BodyTooLargeError from None
        is_local = wire.is_local(flask.request.remote_addr, flask.request.headers.items())
        return wire.start(handle, body, is_local)

    @app.post("/generate")
    def generate() -> flask.Response:
        with start() as stream:
            for _ in _pieces(stream, _connection()):
                pass
            return flask.jsonify(stream.result().to_dict())

    @app.post("/stream")
    def stream_events() -> flask.Response:
        stream, connection = start(), _connection()

        def events() -> Iterator[str]:
            try:
                for text in _pieces(stream, connection):
                    # Where the socket is out of reach, a failed write is the only sign that the client has gone.
                    yield wire.event(text=text) if text else wire.HEARTBEAT
                yield wire.event(finish_reason=stream.result().finish_reason)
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


def serve(handle: sideloop.Handle, host: str, port: int) -> None:
    server = make_server(host, port, create_app(handle), threaded=True)
    print(f"Serving POST /generate and POST /stream on http://{host}:{server.port}", flush=True)
    server.serve_forever()
