"""Finished responses, in memory, for later requests to go on from."""

from __future__ import annotations

import json
from collections import OrderedDict
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from ..encoding import dumps
from ..errors import NotFoundError
from ..turn import Message
from .items import Item

MAX_RESPONSES = 1000
MAX_BYTES = 128 * 2**20
_ITEM: TypeAdapter[Any] = TypeAdapter(Item)

Owner = str | None  # an API key, or None on a server without keys


class _Entry(NamedTuple):
    """As JSON, whose size is known. It has its whole conversation, so that it outlives the responses before it."""

    response: str
    output: str  # also on its own, since a response repeats the request's tools
    history: str

    @property
    def size(self) -> int:
        return sum(map(len, self))


def item_id(prefix: str, response_id: str, position: int) -> str:
    """It names its response, so that items need no index of their own."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{position}"


class Store:
    """A response exists only for its owner. The least recently used goes first. Only the server's loop touches it."""

    def __init__(self) -> None:
        self._entries: OrderedDict[tuple[Owner, str], _Entry] = OrderedDict()
        self._size = 0

    def add(self, owner: Owner, history: list[Message], response: dict[str, Any]) -> None:
        pieces = [_ITEM.validate_python(item).piece() for item in response["output"]]
        entry = _Entry(dumps(response), dumps(response["output"]), dumps(history + pieces))
        if entry.size > MAX_BYTES:  # it would push out all the others, and then itself
            return
        self._entries[owner, response["id"]] = entry
        self._size += entry.size
        while len(self._entries) > MAX_RESPONSES or self._size > MAX_BYTES:
            self._size -= self._entries.popitem(last=False)[1].size

    def response(self, owner: Owner, response_id: str) -> str:
        return self._entry(owner, response_id).response

    def history(self, owner: Owner, response_id: str) -> list[Message]:
        return list(json.loads(self._entry(owner, response_id, "previous_response_id").history))

    def pieces(self, owner: Owner, item_ids: list[str]) -> dict[str, Message]:
        """Output items by their ids."""
        keys = {(owner, f"resp_{name.partition('_')[2].partition('_')[0]}") for name in item_ids} & self._entries.keys()
        items = {item["id"]: item for key in keys for item in json.loads(self._entry(*key).output)}
        if (missing := next((name for name in item_ids if name not in items), None)) is not None:
            message = f"The item {missing[:100]!r} is in no response that is stored here. Send the item itself."
            raise NotFoundError(message, "input", "item_not_found")
        return {name: _ITEM.validate_python(items[name]).piece() for name in set(item_ids)}

    def delete(self, owner: Owner, response_id: str) -> None:
        self._size -= self._entry(owner, response_id).size
        del self._entries[owner, response_id]

    def _entry(self, owner: Owner, response_id: str, param: str | None = None) -> _Entry:
        if (owner, response_id) not in self._entries:
            raise NotFoundError(
                f"The response {response_id[:100]!r} is not stored here. The server keeps only the latest that "
                "finished without store=false, until it stops, and only for the key or else the address that made "
                "them. Send the whole conversation as input.",
                param,
                "previous_response_not_found" if param else "response_not_found",
            )
        self._entries.move_to_end((owner, response_id))
        return self._entries[owner, response_id]
