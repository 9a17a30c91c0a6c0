"""Creating, reading and deleting responses."""

from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response

import sideloop

from ..core import Core
from ..encoding import dumps, respond
from ..guard import caller_of
from ..turn import Message
from .body import Create
from .items import Reference
from .store import Owner, Store
from .writer import ResponseWriter


def _owner(request: Request) -> Owner:
    """Not the address, which changes from request to request behind a balancer. Nobody can guess a response's id."""
    return caller_of(request.scope).login


def _history(body: Create, store: Store, owner: Owner) -> list[Message]:
    """Without the instructions, which a later request does not inherit."""
    earlier = store.history(owner, body.previous_response_id) if body.previous_response_id else []
    stored = store.pieces(owner, [item.id for item in body.input if isinstance(item, Reference)])
    history = earlier + [stored[item.id] if isinstance(item, Reference) else item.piece() for item in body.input]
    if not history and not body.instructions:
        raise sideloop.InvalidRequestError("input is empty. Pass a string, or a list of items.")
    return history


def _echo(body: Create) -> dict[str, Any]:
    """The handle never sees the tools that are ignored, so it cannot be left to find what is wrong with them."""
    try:
        dumps(echo := body.echo())
    except (ValueError, RecursionError) as error:
        raise sideloop.InvalidRequestError(f"The request has a value that a response cannot repeat: {error}.") from None
    return echo


def add_routes(app: FastAPI, core: Core) -> None:
    store = Store()

    @app.post("/v1/responses")
    async def create_response(body: Create, request: Request) -> Response:
        owner = _owner(request)
        history = _history(body, store, owner)
        echo = _echo(body)
        run = await core.chat(request, body.model, body.turn(history), body.settings())
        keep = None if body.store is False else partial(store.add, owner, history)
        return await run.respond(request, ResponseWriter(core, run, echo, keep), body.stream)

    @app.get("/v1/responses/{response_id}")
    async def get_response(response_id: str, request: Request, stream: bool = False) -> Response:
        if stream:
            raise sideloop.InvalidRequestError("A stored response has no events to replay. Drop stream.")
        return Response(store.response(_owner(request), response_id), media_type="application/json")

    @app.delete("/v1/responses/{response_id}")
    async def delete_response(response_id: str, request: Request) -> Response:
        store.delete(_owner(request), response_id)
        return respond({"id": response_id, "object": "response.deleted", "deleted": True})
