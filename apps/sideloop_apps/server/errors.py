"""Errors, in the shape of the protocol that a route speaks."""

from __future__ import annotations

import json
import re
from typing import Any, NamedTuple

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import Scope

import sideloop

from ..services import wire
from .encoding import respond

_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_OPENAI_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {404: "not_found_error", 413: "request_too_large", 504: "timeout_error"}


class CodedError(sideloop.SideloopError):
    """A refusal with a code, which clients act on."""

    status = 400

    def __init__(self, message: str, param: str | None, code: str) -> None:
        super().__init__(message)
        self.param, self.code = param, code


class NotFoundError(CodedError):
    status = 404


def route_path(scope: Scope) -> str:
    """Without the prefix at which the app is mounted."""
    return str(scope["path"].removeprefix(scope.get("root_path", "")))


class Failure(NamedTuple):
    status: int
    message: str
    param: str | None = None
    code: str | None = None

    def for_openai(self) -> dict[str, Any]:
        kind = _OPENAI_TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        code = self.code or _OPENAI_CODES.get(self.status)
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": code}}

    def for_anthropic(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "api_error")
        details = {"details": {"error_code": self.code}} if self.code else {}
        return {"type": "error", "error": {"type": kind, "message": self.message, **details}}

    def response(self, scope: Scope, headers: Any = None) -> Response:
        is_anthropic = route_path(scope).startswith("/v1/messages")
        if self.code == "invalid_output":  # OpenAI's and Anthropic's clients would have it all written twice more
            headers = {**(headers or {}), "x-should-retry": "false"}
        return respond(self.for_anthropic() if is_anthropic else self.for_openai(), self.status, headers)


def describe(error: sideloop.SideloopError) -> Failure:
    if isinstance(error, CodedError):
        return Failure(error.status, str(error), error.param, error.code)
    if isinstance(error, sideloop.InvalidOutputError):
        return Failure(500, str(error), code="invalid_output")
    # Settings that rule out every token show only in mid-reply, and are the client's to mend.
    status = 400 if isinstance(error.__cause__, sideloop.InvalidRequestError) else wire.failure(error)[1]
    return Failure(status, str(error))


def _closeness(problem: Any) -> int:
    """Of a union's members, the one that fits best gets furthest into the value, or only finds it too long."""
    steps = sum(1 + step if isinstance(step, int) else 1 for step in problem["loc"])
    return 2 * steps + (3 if problem["type"] == "too_long" else 0)


def install_handlers(app: FastAPI) -> None:
    @app.exception_handler(sideloop.SideloopError)
    async def refused(request: Request, error: sideloop.SideloopError) -> Response:
        return describe(error).response(request.scope)

    @app.exception_handler(RequestValidationError)
    async def malformed(request: Request, error: RequestValidationError) -> Response:
        if isinstance(cause := error.__cause__, json.JSONDecodeError):
            return Failure(400, f"The body is not valid JSON: {cause}.").response(request.scope)
        problem = max(error.errors(), key=_closeness)
        # The names of a union's members are Pydantic's business.
        path = [
            str(part)[:60]
            for part in problem["loc"][1:]
            if not re.fullmatch(r"(constrained-)?str|_[A-Z]\w*|.*\[.*", str(part))
        ]
        if problem["type"] == "unknown_field":
            path.append(problem["ctx"]["name"])
        where = ".".join(path) or "The body must be a JSON object, sent as application/json"
        reason = problem["msg"][:400] + "." * (not problem["msg"].endswith("?"))
        return Failure(400, f"{where}: {reason}", next(iter(path), None)).response(request.scope)

    @app.exception_handler(Exception)
    async def broken(request: Request, error: Exception) -> Response:
        return Failure(500, wire.UNFORESEEN).response(request.scope)

    @app.exception_handler(HTTPException)
    async def other(request: Request, error: HTTPException) -> Response:
        return Failure(error.status_code, error.detail).response(request.scope, error.headers)
