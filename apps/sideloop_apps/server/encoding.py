"""Strict JSON, whole or as a server-sent event."""

from __future__ import annotations

import json
from typing import Any

from fastapi import Response


def dumps(content: Any) -> str:
    """ASCII on one line, so that no reader finds a line break in it, whatever the model writes."""
    return json.dumps(content, allow_nan=False, separators=(",", ":"))


def respond(content: Any, status: int = 200, headers: Any = None) -> Response:
    return Response(dumps(content), status, headers, media_type="application/json")


def data_event(content: Any) -> str:
    return f"data: {dumps(content)}\n\n"


def named_event(content: dict[str, Any]) -> str:
    return f"event: {content['type']}\n{data_event(content)}"
