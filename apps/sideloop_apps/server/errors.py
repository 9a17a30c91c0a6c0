"""Strict JSON, and errors in OpenAI's shape."""

from __future__ import annotations

import json
import re
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

import sideloop

from ..services import wire


class ModelNotFoundError(sideloop.SideloopError):
    pass


_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}


def dumps(content: Any) -> str:
    """ASCII on one line, so that no reader finds a line break in it, whatever the model writes."""
    return json.dumps(content, allow_nan=False, separators=(",", ":"))


def respond(content: Any, status: int = 200, headers: Any = None) -> Response:
    return Response(dumps(content), status, headers, media_type="application/json")


def error_body(status: int, message: str, param: str | None = None, code: str | None = None) -> dict[str, Any]:
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": {"message": message, "type": kind, "param": param, "code": code or _CODES.get(status)}}


def describe(error: sideloop.SideloopError) -> tuple[dict[str, Any], int]:
    if isinstance(error, ModelNotFoundError):
        return error_body(404, str(error), "model", "model_not_found"), 404
    # Settings that rule out every token show only in mid-reply, and are the client's to mend.
    status = 400 if isinstance(error.__cause__, sideloop.InvalidRequestError) else wire.failure(error)[1]
    return error_body(status, str(error)), status


def _closeness(problem: Any) -> int:
    """Of a union's members, the one that fits best gets furthest into the value, or only finds it too long."""
    steps = sum(1 + step if isinstance(step, int) else 1 for step in problem["loc"])
    return 2 * steps + (3 if problem["type"] == "too_long" else 0)


def install_handlers(app: FastAPI) -> None:
    @app.exception_handler(sideloop.SideloopError)
    async def refused(request: Request, error: sideloop.SideloopError) -> Response:
        return respond(*describe(error))

    @app.exception_handler(RequestValidationError)
    async def malformed(request: Request, error: RequestValidationError) -> Response:
        if isinstance(cause := error.__cause__, json.JSONDecodeError):
            return respond(error_body(400, f"The body is not valid JSON: {cause}."), 400)
        problem = max(error.errors(), key=_closeness)
        # The names of a union's members are Pydantic's business.
        path = [str(part)[:60] for part in problem["loc"][1:] if not re.fullmatch(r"str|.*\[.*", str(part))]
        if problem["type"] == "unknown_field":
            path.append(problem["ctx"]["name"])
        where = ".".join(path) or "The body must be a JSON object, sent as application/json"
        reason = problem["msg"] + "." * (not problem["msg"].endswith("?"))
        return respond(error_body(400, f"{where}: {reason}", next(iter(path), None)), 400)

    @app.exception_handler(Exception)
    async def broken(request: Request, error: Exception) -> Response:
        return respond(error_body(500, wire.UNFORESEEN), 500)

    @app.exception_handler(HTTPException)
    async def other(request: Request, error: HTTPException) -> Response:
        return respond(error_body(error.status_code, error.detail), error.status_code, error.headers)
