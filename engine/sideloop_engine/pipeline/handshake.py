"""Every connection of a pipeline opens with both ends proving that they know its secret.

    caller: hello, with a random challenge
    gate:   a random challenge of its own
    caller: its proof
    gate:   its proof, or a refusal

A proof is an HMAC of both challenges, so it is of no use on another connection, and the secret is never sent. The
caller goes first, so that a stranger who connects gets nothing to test guesses against.
"""

from __future__ import annotations

import hmac
import os
import secrets
import selectors
import socket
import time
from dataclasses import dataclass, field
from typing import NoReturn

from ..errors import LoadError
from ..protocol.options import parse_address
from . import wire
from .wire import Message

SECRET_VARIABLE = "SIDELOOP_PIPELINE_SECRET"
DRIVER = "the driver"
_SHORTEST_SECRET = 16
_CHALLENGE_BYTES = 32
_LARGEST_MESSAGE = 4096
_MOST_CALLERS = 64  # that have yet to prove themselves. More could use up the process's file descriptors
_ANSWER_SECONDS = 10
_REFUSALS = {
    "release": "it runs another release of sideloop",
    "secret": f"the secret is wrong. Set {SECRET_VARIABLE} as in the command that the driver printed for this load",
}


def new_secret() -> str:
    return secrets.token_hex(16)


def given_secret(secret: str | None = None) -> str | None:
    """`secret`, or else the environment's, if there is one."""
    name, secret = (SECRET_VARIABLE, os.environ.get(SECRET_VARIABLE) or None) if secret is None else ("secret", secret)
    if secret is None:
        return None
    if not isinstance(secret, str) or len(secret := secret.strip()) < _SHORTEST_SECRET:
        raise LoadError(
            f"{name} must be text of at least {_SHORTEST_SECRET} characters, so that it cannot be guessed. "
            'To make one: python -c "import secrets; print(secrets.token_hex(16))"'
        )
    return secret


def _proof(secret: str, prover: str, gate_name: str, challenges: bytes) -> bytes:
    """With the prover and the gate in it, a proof cannot be played back to its sender, or at another gate."""
    return hmac.digest(os.fsencode(secret), f"{prover} at {gate_name}:".encode() + challenges, "sha256")


def _bytes_of(message: Message, kind: str, name: str) -> bytes:
    if message["kind"] != kind or not isinstance(value := message.get(name), bytearray):
        raise ValueError("the answer was not that of a pipeline")
    return bytes(value)


def connect(address: str, gate_name: str, secret: str, seconds: float, hello: Message | None = None) -> socket.socket:
    """A connection to the gate of that name, which has proved itself. It is tried again and again for `seconds`."""
    target, deadline = parse_address("address", address), time.monotonic() + seconds
    while True:
        try:
            connection = socket.create_connection(target, timeout=5)
            try:
                _introduce(connection, gate_name, secret, hello or {})
                connection.settimeout(None)
                wire.tune(connection)
            except BaseException:
                connection.close()
                raise
            return connection
        except _RefusedError as refusal:
            raise LoadError(f"Could not join {gate_name} at {address}: {refusal}.") from None
        except (OSError, ValueError) as error:
            if time.monotonic() >= deadline:
                raise LoadError(
                    f"Could not reach {gate_name} at {address} within {seconds:g} seconds: {error}"
                ) from None
            time.sleep(0.2)


class _RefusedError(Exception):
    """Trying again would not help."""


def _introduce(connection: socket.socket, gate_name: str, secret: str, hello: Message) -> None:
    deadline = time.monotonic() + _ANSWER_SECONDS

    def ask(message: Message) -> Message:
        connection.sendall(wire.frame(message))
        answer = wire.receive(connection, _LARGEST_MESSAGE, deadline)
        if answer["kind"] == "refused":  # in our own words, since nothing shows yet who is speaking
            raise _RefusedError(_REFUSALS["secret" if answer.get("cause") == "secret" else "release"])
        return answer

    challenges = secrets.token_bytes(_CHALLENGE_BYTES)
    answer = ask(hello | {"kind": "hello", "protocol": wire.PROTOCOL, "challenge": challenges})
    challenges += _bytes_of(answer, "challenge", "challenge")
    answer = ask({"kind": "proof", "proof": _proof(secret, "caller", gate_name, challenges)})
    if not hmac.compare_digest(_bytes_of(answer, "proof", "proof"), _proof(secret, "gate", gate_name, challenges)):
        raise _RefusedError("whatever answers there does not know the secret")


@dataclass
class _Caller:
    unframer: wire.Unframer = field(default_factory=lambda: wire.Unframer(_LARGEST_MESSAGE))
    hello: Message | None = None
    challenges: bytes = b""


class Gate:
    """A listening socket that hands on only the callers who know the secret. No caller can make it wait or fail."""

    def __init__(self, host: str, port: int, name: str, secret: str) -> None:
        self._name, self._secret = name, secret
        self._listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        self._listener.setblocking(False)
        self._callers: dict[socket.socket, _Caller] = {}  # the oldest first
        self.host: str = self._listener.getsockname()[0]
        self.port: int = self._listener.getsockname()[1]

    def admit(self, seconds: float) -> tuple[socket.socket, Message] | None:
        """Wait up to `seconds` for anything to arrive. If that completes a proof: the connection, and its hello."""
        with selectors.DefaultSelector() as selector:
            for connection in (self._listener, *self._callers):
                selector.register(connection, selectors.EVENT_READ, connection)
            ready = [key.data for key, _ in selector.select(seconds)]
        for connection in [connection for connection in ready if connection in self._callers]:
            try:
                if hello := self._hear(connection):
                    wire.tune(connection)
                    connection.setblocking(True)
                    del self._callers[connection]
                    return connection, hello
            except (OSError, ValueError):
                self._drop(connection)
        if self._listener in ready:
            self._accept()
        return None

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except OSError:  # it has hung up already
            return
        connection.setblocking(False)
        self._callers[connection] = _Caller()
        if len(self._callers) > _MOST_CALLERS:  # a worker that is dropped calls again
            self._drop(next(iter(self._callers)))

    def _hear(self, connection: socket.socket) -> Message | None:
        """The caller's hello, once it has proved itself."""
        caller = self._callers[connection]
        if not (received := connection.recv(_LARGEST_MESSAGE)):
            raise ConnectionError
        if (message := next(caller.unframer.feed(received), None)) is None:
            return None
        if caller.hello is None:
            if message.get("protocol") != wire.PROTOCOL:
                _refuse(connection, "release")
            challenge = secrets.token_bytes(_CHALLENGE_BYTES)
            caller.hello, caller.challenges = message, _bytes_of(message, "hello", "challenge") + challenge
            connection.sendall(wire.frame({"kind": "challenge", "challenge": challenge}))
            return None
        expected, ours = (_proof(self._secret, prover, self._name, caller.challenges) for prover in ("caller", "gate"))
        if not hmac.compare_digest(_bytes_of(message, "proof", "proof"), expected):
            _refuse(connection, "secret")
        connection.sendall(wire.frame({"kind": "proof", "proof": ours}))
        return caller.hello

    def _drop(self, connection: socket.socket) -> None:
        del self._callers[connection]
        connection.close()

    def close(self) -> None:
        for connection in (self._listener, *self._callers):
            connection.close()


def _refuse(connection: socket.socket, cause: str) -> NoReturn:
    connection.sendall(wire.frame({"kind": "refused", "cause": cause, "reason": _REFUSALS[cause]}))
    raise ConnectionError
