"""A cell's value, in a format that lacks its type."""

from __future__ import annotations

import base64
import datetime
import json
import math
from typing import Any


def as_json(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, dict):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)


def as_text(value: Any) -> str | None:
    if isinstance(value, datetime.datetime):
        return str(value)  # with a space, as spreadsheets read it
    if (plain := as_json(value)) is None:
        return None
    text = plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)
    # JSON can hold half of an emoji, and UTF-8 cannot.
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()
