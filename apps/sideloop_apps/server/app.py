"""The routes."""

import asyncio
import base64
import contextlib
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import anyio.to_thread
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST

import sideloop

from ..services import wire
from ..services.fastapi_app import run_until_stopped, tied_to_client
from . import bodies
from .choices import ChatChoice, TextChoice
from .errors import ModelNotFoundError, dumps, error_body, install_handlers, respond
from .guard import Guard
from .metrics import Metrics
from .replies import Reply

_MAX_COMPLETIONS = 4096  # prompts times n
_MAX_BODY_BYTES_WITH_IMAGES = 64 * 2**20


class _Routes:
    def __init__(self, handle: sideloop.Handle, names: list[str]) -> None:
        self._handle, self._names, self._metrics, self._created = handle, names, Metrics(handle), int(time.time())

    def _select(self, model: str | None) -> tuple[str, str | None]:
        """The name to report, and the adapter. A client's text never reaches `lora=` unless it is a loaded name."""
        if model in self._handle.loras:
            return str(model), model
        if model and model not in self._names:
            raise ModelNotFoundError(
                f"The model {model[:200]!r} is not served here. GET /v1/models lists those that are."
            )
        return model or self._names[0], None

    async def _start(self, prompts: list[Any], settings: dict[str, Any]) -> list[sideloop.Stream]:
        """One refusal stops them all."""
        if self._handle.closed:
            raise sideloop.ClosedError("The engine has stopped.")
        with contextlib.ExitStack() as undo:
            streams = [
                undo.enter_context(await self._handle.astream(prompt, **settings, allow_local_images=False))
                for prompt in prompts
            ]
            undo.pop_all()
        return streams

    async def chat_completions(self, body: bodies.Chat, request: Request) -> Response:
        model, lora = self._select(body.model)
        if body.top_logprobs and not body.logprobs:
            raise sideloop.InvalidRequestError("top_logprobs needs logprobs to be true.")
        if body.add_generation_prompt == bool(body.continue_final_message):
            raise sideloop.InvalidRequestError(
                "Exactly one of add_generation_prompt and continue_final_message must be true."
            )
        messages = [message.as_given() for message in body.messages]
        settings = body.settings() | body.tool_settings()
        settings |= {"chat_template_kwargs": body.template_variables()}
        settings |= {"continue_final_message": body.continue_final_message}
        settings |= {"lora": lora, "logprobs": (body.top_logprobs or 0) if body.logprobs else None}
        if body.max_completion_tokens is not None:
            settings["max_tokens"] = body.max_completion_tokens
        make = partial(
            ChatChoice, bool(body.stream), body.top_logprobs or 0, 1 if body.parallel_tool_calls is False else None
        )
        streams = await self._start([messages], settings)
        return await Reply("chat.completion", model, body, streams, make, self._metrics).respond(request)

    async def completions(self, body: bodies.Completion, request: Request) -> Response:
        (model, lora), prompts = self._select(body.model), bodies.each_prompt(body.prompt)
        if len(prompts) * (body.n or 1) > _MAX_COMPLETIONS:
            raise sideloop.InvalidRequestError(f"The number of prompts times n must be at most {_MAX_COMPLETIONS:,}.")
        only_prompt = bool(body.echo) and body.max_tokens == 0  # how evaluation tools ask for a text's logprobs
        settings = body.settings() | {"lora": lora, "raw": isinstance(prompts[0], str), "logprobs": body.logprobs}
        settings["prompt_logprobs"] = body.logprobs if body.echo else None
        if only_prompt or "max_tokens" not in body.model_fields_set:
            settings["max_tokens"] = 1 if only_prompt else 16
        if body.echo:  # its first use would stall the loop
            await anyio.to_thread.run_sync(lambda: self._handle.tokenizer)
        make = partial(TextChoice, bool(body.echo), only_prompt, lambda tokens: self._handle.tokenizer.decode(tokens))
        streams = await self._start(prompts, settings)
        return await Reply("text_completion", model, body, streams, make, self._metrics).respond(request)

    async def embeddings(self, body: bodies.Embedding, request: Request) -> Response:
        (model, lora), texts = self._select(body.model), bodies.each_prompt(body.input)
        work = asyncio.ensure_future(self._handle.aembed(texts, normalize=True, lora=lora))
        with tied_to_client(request, work.cancel):
            await asyncio.wait([work])
        if work.cancelled():
            raise sideloop.InvalidRequestError("The client left.")
        content = await anyio.to_thread.run_sync(self._write_embeddings, body, model, texts, work.result())
        return Response(content, media_type="application/json")

    def _write_embeddings(self, body: bodies.Embedding, model: str, texts: list[Any], vectors: Any) -> str:
        """A row at a time, since one call of `dumps` holds the GIL from start to end."""
        if body.dimensions not in (None, vectors.shape[1]):
            raise sideloop.InvalidRequestError(f"dimensions is {body.dimensions}, and must be {vectors.shape[1]}.")
        rows = []
        for index, row in enumerate(vectors):
            packed = body.encoding_format == "base64"
            embedding = base64.b64encode(row.astype("<f4").tobytes()).decode() if packed else row.tolist()
            rows.append(dumps({"object": "embedding", "index": index, "embedding": embedding}))
        count = sum(len(self._handle.tokenizer.encode(t, verbose=False) if isinstance(t, str) else t) for t in texts)
        usage = dumps({"prompt_tokens": count, "total_tokens": count})
        return f'{{"object":"list","model":{dumps(model)},"data":[{",".join(rows)}],"usage":{usage}}}'

    def _card(self, name: str) -> dict[str, Any]:
        extra = {"max_model_len": self._handle.max_model_len, "parent": None if name in self._names else self._names[0]}
        return {"id": name, "object": "model", "created": self._created, "owned_by": "sideloop", **extra}

    async def models(self) -> Response:
        return respond({"object": "list", "data": list(map(self._card, [*self._names, *self._handle.loras]))})

    async def model(self, name: str) -> Response:
        return respond(self._card(self._select(name)[0]))

    async def health(self) -> Response:
        return (
            respond(error_body(503, "The engine has stopped."), 503)
            if self._handle.closed
            else respond({"status": "ok"})
        )

    async def metrics(self) -> Response:
        return Response(self._metrics.render(), media_type=CONTENT_TYPE_LATEST)


def create_app(
    handle: sideloop.Handle, *, served_model_name: str | Sequence[str] | None = None, api_key: str | None = None
) -> FastAPI:
    """The app does not close the handle. Adapters that are loaded by name, then or later, are served as models."""
    if api_key == "":
        raise sideloop.SideloopError("api_key is empty. Pass a key, or None for no authentication.")
    names = (
        [served_model_name] if isinstance(served_model_name, str) else list(served_model_name or [handle.model_name])
    )
    routes = _Routes(handle, names)
    app = FastAPI(title="sideloop", version=sideloop.__version__, docs_url=None, redoc_url=None)  # those fetch scripts
    app.post("/v1/chat/completions")(routes.chat_completions)
    app.post("/v1/completions")(routes.completions)
    app.post("/v1/embeddings")(routes.embeddings)
    app.get("/v1/models")(routes.models)
    app.get("/v1/models/{name:path}")(routes.model)
    app.get("/health")(routes.health)
    app.get("/metrics")(routes.metrics)
    install_handlers(app)
    app.add_middleware(
        Guard,
        api_key=api_key,
        max_body_bytes=_MAX_BODY_BYTES_WITH_IMAGES if handle.takes_images else wire.MAX_BODY_BYTES,
    )
    return app


def serve(handle: sideloop.Handle, host: str, port: int, **options: Any) -> None:
    """Serve until a signal comes, and then close the handle."""
    run_until_stopped(create_app(handle, **options), host, port, lambda: handle)
