"""Creating a message, and counting a prompt's tokens."""

from fastapi import FastAPI, Request, Response

from ..core import Core
from ..encoding import respond
from .body import Create, Prompt
from .writer import MessageWriter


def add_routes(app: FastAPI, core: Core) -> None:
    @app.post("/v1/messages")
    async def create_message(body: Create, request: Request) -> Response:
        run = await core.chat(request, body.model, body.turn(), body.settings())
        return await run.respond(request, MessageWriter(run, body.max_tokens), body.stream)

    @app.post("/v1/messages/count_tokens")
    async def count_tokens(body: Prompt, request: Request) -> Response:
        return respond({"input_tokens": len(await core.prompt_tokens(request, body.model, body.turn()))})
