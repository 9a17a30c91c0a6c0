"""The JSON and the server-sent events that the Flask and FastAPI services speak."""

from __future__ import annotations

import ipaddress
import json
import re
from typing import Any

import sideloop
from sideloop.hosting import Access, Caller, RefusedError

MAX_BODY_BYTES = 8 * 2**20
HEARTBEAT = ": waiting\n\n"  # a comment, which clients skip
UNFORESEEN = "The server failed on this request. Its log has the cause."
_FROM_A_PROXY = re.compile(r"forwarded|^via$|(real|client|connecting)-ip$", re.IGNORECASE)
_LOOPBACK_URL = re.compile(r"(https?://)?(localhost|127(\.\d+){3}|0\.0\.0\.0|\[::1\])(:\d+)?", re.IGNORECASE)


class BodyTooLargeError(RefusedError):
    def __init__(self) -> None:
        super().__init__(f"The request body is over the limit of {MAX_BODY_BYTES:,} bytes. Shorten the prompt.", 413)


_STATUSES = {
    sideloop.InvalidRequestError: 400,
    sideloop.OverloadedError: 429,
    sideloop.ClosedError: 503,
    sideloop.RequestTimeoutError: 504,
}


def read_request(handle: sideloop.Handle, body: bytes, caller: Caller, access: Access) -> dict[str, Any]:
    """The keywords of `handle.stream` that a body holds: {"prompt": ..., and any others}."""
    if len(body) > MAX_BODY_BYTES:
        raise BodyTooLargeError
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise sideloop.InvalidRequestError(f"The request body is not valid JSON in UTF-8: {error}") from None
    if not isinstance(fields, dict) or "prompt" not in fields:
        raise sideloop.InvalidRequestError('The request body must be a JSON object with a "prompt".')
    is_remote = not is_local(caller)
    if is_remote and (lora := fields.get("lora")) is not None and lora is not False and lora not in handle.loras:
        raise sideloop.InvalidRequestError("lora must be the name of an adapter that this server has loaded.")
    if is_remote and fields.get("hidden_states") is not None:  # a short request could ask for gigabytes of JSON
        raise sideloop.InvalidRequestError("hidden_states is only for clients on the server's own machine. Drop it.")
    if isinstance(bias := fields.get("logit_bias"), dict):  # JSON keys are always strings
        fields["logit_bias"] = {int(k) if k.isdecimal() and len(k) < 20 else k: v for k, v in bias.items()}
    return fields | {"allow_local_images": False, "cache_salt": access.cache_salt(caller, fields.get("cache_salt"))}


def is_local(caller: Caller) -> bool:
    """Whether a client is on this machine, and speaks for itself: neither a proxy nor a page from elsewhere."""
    for name, value in caller.headers.items():
        if _FROM_A_PROXY.search(name):
            return False
        if name in ("host", "origin") and not _LOOPBACK_URL.fullmatch(value):
            return False
    try:
        address = ipaddress.ip_address(caller.address)
    except ValueError:
        return False
    return bool((getattr(address, "ipv4_mapped", None) or address).is_loopback)


def checked(output: sideloop.RequestOutput) -> sideloop.RequestOutput:
    """Raises for a reply that breaks its JSON schema, which a client would otherwise take for a good one."""
    for completion in output.outputs:
        if completion.schema_error:
            raise sideloop.InvalidOutputError(completion.schema_error)
    return output


def failure(error: Exception) -> tuple[str, int]:
    """The body and the status that report an error."""
    status = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)
    if isinstance(error, RefusedError):
        status = error.status
    return json.dumps({"error": str(error) if isinstance(error, sideloop.SideloopError) else UNFORESEEN}), status


def event(**fields: Any) -> str:
    return f"data: {json.dumps(fields)}\n\n"  # ASCII on one line, whatever the model writes
