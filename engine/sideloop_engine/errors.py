"""The errors that sideloop raises."""

from __future__ import annotations

from typing import Any


class SideloopError(Exception):
    """The base of every sideloop error."""


class InvalidRequestError(SideloopError, ValueError):
    """The prompt or a setting is unusable. The call itself raises this, before any work starts."""


class PromptTooLongError(InvalidRequestError):
    """The prompt does not fit the context. `size` is its own in words, such as "9,000 tokens", if that is known."""

    def __init__(self, message: str, size: str = "") -> None:
        super().__init__(message)
        self.size = size


class UnknownKeywordError(InvalidRequestError, TypeError):
    """A TypeError, as for any Python call, that a server can tell from a fault of its own."""


class RequestTimeoutError(SideloopError, TimeoutError):
    """The request outran its `timeout`. `partial` holds what it had produced."""

    partial: Any  # a RequestOutput, whose module imports this one


class LoadError(SideloopError):
    """The model could not be loaded as asked."""


class OverloadedError(SideloopError):
    """Too many requests are unfinished. Try again when some have ended."""


class ClosedError(SideloopError):
    """The handle was closed."""


class EngineError(SideloopError):
    """The engine could not carry out a valid request. `__cause__` has the original error, if there was one."""


class IncompleteOutputError(SideloopError, ValueError):
    """`.parsed` was read from a reply that did not reach the end of its JSON."""


class InvalidOutputError(SideloopError, ValueError):
    """A reply breaks a rule of its JSON schema that no grammar can hold. The message names the place and the rule.

    For an answer, reading `.parsed` raises it. For a forced call of a tool, the request fails with it.
    """


class UnsupportedError(LoadError):
    """A runner cannot serve this model, though another might."""

    def __init__(self, runner: str, reason: str) -> None:
        super().__init__(runner, reason)

    def __str__(self) -> str:
        return "the {} runner cannot serve it: {}".format(*self.args)
