"""Answering a request for generation, whole or as server-sent events."""

from __future__ import annotations

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from fastapi import Request, Response
from fastapi.responses import StreamingResponse

import sideloop

from ..services.fastapi_app import tied_to_client
from .bodies import Generation, StreamOptions
from .choices import Choice
from .errors import describe, dumps, respond
from .metrics import Metrics


class Reply:
    def __init__(
        self,
        kind: str,
        model: str,
        body: Generation,
        streams: list[sideloop.Stream],
        make: Callable[[], Choice],
        metrics: Metrics,
    ) -> None:
        self._body, self._streams, self._metrics, self._n = body, streams, metrics, body.n or 1
        self._choices = [make() for _ in range(len(streams) * self._n)]
        self._latest: dict[int, sideloop.RequestOutput] = {}
        is_chat = kind == "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": f"{kind}.chunk" if is_chat and body.stream else kind,
            "created": int(time.time()),
            "model": model,
        }

    async def respond(self, request: Request) -> Response:
        if self._body.stream:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(self._events(request), headers=headers, media_type="text/event-stream")
        with tied_to_client(request, self._cancel):
            choices = [
                choice for number, stream in enumerate(self._streams) for choice in self._news(number, await stream)
            ]
        return respond(self._head | {"choices": choices, "usage": self._usage()})

    def _cancel(self) -> None:
        for stream in self._streams:
            stream.cancel()

    def _news(self, number: int, output: sideloop.RequestOutput) -> Iterator[dict[str, Any]]:
        self._latest[number] = output
        if output.finished:
            self._metrics.observe(output)
        for index, completion in enumerate(output.outputs, number * self._n):
            if news := self._choices[index].news(output, completion):
                yield {"index": index, **news}

    def _usage(self) -> dict[str, Any]:
        outputs = self._latest.values()
        prompt = sum(len(output.prompt_token_ids) for output in outputs)
        written = sum(len(c.token_ids) for output in outputs for c in output.outputs) * (self._body.max_tokens != 0)
        details = {"cached_tokens": sum(output.num_cached_tokens for output in outputs)}
        return {
            "prompt_tokens": prompt,
            "completion_tokens": written,
            "total_tokens": prompt + written,
            "prompt_tokens_details": details,
        }

    async def _events(self, request: Request) -> AsyncIterator[str]:
        options = self._body.stream_options or StreamOptions()
        with tied_to_client(request, self._cancel):
            try:
                async for number, output in self._updates():
                    choices = list(self._news(number, output))
                    usage = {"usage": self._usage()} if options.continuous_usage_stats else {}
                    if choices:
                        yield "".join(_event(self._head | {"choices": [choice]} | usage) for choice in choices)
                if options.include_usage:
                    yield _event(self._head | {"choices": [], "usage": self._usage()})
            except sideloop.SideloopError as error:
                yield _event(describe(error)[0])
            yield "data: [DONE]\n\n"

    async def _updates(self) -> AsyncIterator[tuple[int, sideloop.RequestOutput]]:
        """Every stream's outputs, as they come."""
        if len(self._streams) == 1:
            async for output in self._streams[0].outputs():
                yield 0, output
            return
        readers = [stream.outputs() for stream in self._streams]
        waits = {asyncio.ensure_future(anext(reader)): number for number, reader in enumerate(readers)}
        try:
            while waits:
                for done in (await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED))[0]:
                    number, output = waits.pop(done), done.result()
                    if not output.finished:
                        waits[asyncio.ensure_future(anext(readers[number]))] = number
                    yield number, output
        finally:
            for wait in waits:
                if not wait.cancel():
                    wait.exception()  # seen, so that asyncio does not log it


def _event(content: Any) -> str:
    return f"data: {dumps(content)}\n\n"
