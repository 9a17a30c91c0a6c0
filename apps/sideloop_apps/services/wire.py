"""The JSON and the server-sent events that the Flask and FastAPI services speak."""

from __future__ import annotations

import json
from typing import Any

import sideloop

MAX_BODY_BYTES = 8 * 2**20
HEARTBEAT = ": waiting\n\n"  # a comment, which clients skip


class BodyTooLargeError(sideloop.InvalidRequestError):
    def __init__(self, limit: int = MAX_BODY_BYTES) -> None:
        super().__init__(f"The request body is over the limit of {limit:,} bytes. Shorten the prompt.")


_STATUSES = {
    BodyTooLargeError: 413,
    sideloop.InvalidRequestError: 400,
    sideloop.OverloadedError: 429,
    sideloop.ClosedError: 503,
    sideloop.RequestTimeoutError: 504,
}


def start(handle: sideloop.Handle, body: bytes) -> sideloop.Stream:
    """Start the request that a body describes: {"prompt": ..., and any keywords of `handle.stream`}."""
    if len(body) > MAX_BODY_BYTES:
        raise BodyTooLargeError
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise sideloop.InvalidRequestError(f"The request body is not valid JSON in UTF-8: {error}") from None
    if not isinstance(fields, dict) or "prompt" not in fields:
        raise sideloop.InvalidRequestError('The request body must be a JSON object with a "prompt".')
    try:
        if isinstance(bias := fields.get("logit_bias"), dict):  # JSON keys are always strings
            fields["logit_bias"] = {int(k) if k.isdecimal() and len(k) < 20 else k: v for k, v in bias.items()}
        fields["allow_local_images"] = False
        return handle.stream(**fields)
    except TypeError as error:  # an unknown field
        raise sideloop.InvalidRequestError(str(error)) from None


def failure(error: sideloop.SideloopError) -> tuple[str, int]:
    """The body and the status that report an error."""
    status = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)
    return json.dumps({"error": str(error)}), status


def event(**fields: Any) -> str:
    return f"data: {json.dumps(fields)}\n\n"  # ASCII on one line, whatever the model writes
