"""Following a request's streams, and answering its client whole or in server-sent events."""

from __future__ import annotations

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from typing import Any, NamedTuple, Protocol

from fastapi import Request, Response
from fastapi.responses import StreamingResponse

import sideloop

from ..services import wire
from ..services.fastapi_app import tied_to_client
from .encoding import respond
from .errors import Failure, describe
from .metrics import Metrics
from .segments import Segment


class Update(NamedTuple):
    number: int  # of the prompt
    output: sideloop.RequestOutput
    events: list[sideloop.Event]  # since the last update


class Usage(NamedTuple):
    prompt: int
    cached: int
    written: int


class Writer(Protocol):
    """A protocol's side of a reply. One that is not streamed gets each prompt's last update alone."""

    def begin(self) -> str:
        """This and the next three give server-sent events, or none."""

    def add(self, update: Update) -> str: ...

    async def end(self) -> str: ...

    def fail(self, failure: Failure) -> str: ...

    def whole(self) -> dict[str, Any]: ...


class Run:
    def __init__(self, model: str, streams: list[sideloop.Stream], metrics: Metrics, one_call: bool = False) -> None:
        self.model, self._streams, self._metrics, self._one_call = model, streams, metrics, one_call
        self._latest: dict[int, sideloop.RequestOutput] = {}
        self._calls: dict[int, Segment] = {}  # each completion's last, under `one_call`

    def usage(self) -> Usage:
        outputs = self._latest.values()
        return Usage(
            sum(len(output.prompt_token_ids) for output in outputs),
            sum(output.num_cached_tokens for output in outputs),
            sum(len(completion.token_ids) for output in outputs for completion in output.outputs),
        )

    async def respond(self, request: Request, writer: Writer, streamed: bool | None) -> Response:
        if streamed:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(self._events(request, writer), headers=headers, media_type="text/event-stream")
        with tied_to_client(request, self._cancel):
            for number, stream in enumerate(self._streams):
                output = await stream
                writer.add(self._update(number, output, list(_as_events(output))))
        await writer.end()
        return respond(writer.whole())

    def _cancel(self) -> None:
        for stream in self._streams:
            stream.cancel()

    def _update(self, number: int, output: sideloop.RequestOutput, events: list[sideloop.Event]) -> Update:
        self._latest[number] = wire.checked(output)
        if output.finished:
            self._metrics.observe(output)
        return Update(number, output, list(filter(self._is_not_a_second_call, events)) if self._one_call else events)

    def _is_not_a_second_call(self, event: sideloop.Event) -> bool:
        if event.kind != "tool_call":
            return True
        call = self._calls.get(event.index)
        if call is None or not call.takes(event):
            if call and call.arguments() is not None:  # one that was left unfinished does not count
                return False
            call = self._calls[event.index] = Segment(event)
        call.pieces.append(event.text)
        return True

    async def _events(self, request: Request, writer: Writer) -> AsyncIterator[str]:
        with tied_to_client(request, self._cancel):
            try:
                if text := writer.begin():
                    yield text
                async with contextlib.aclosing(self._outputs()) as outputs:
                    async for number, output in outputs:
                        if text := writer.add(self._update(number, output, self._streams[number].new_events())):
                            yield text
                yield await writer.end()
            except sideloop.SideloopError as error:
                yield writer.fail(describe(error))

    async def _outputs(self) -> AsyncGenerator[tuple[int, sideloop.RequestOutput]]:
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


def _as_events(output: sideloop.RequestOutput) -> Iterator[sideloop.Event]:
    """A finished reply. Unlike a stream's own events, these have no call that came to nothing."""
    for completion in output.outputs:
        if completion.reasoning:
            yield sideloop.Event("reasoning", completion.reasoning, completion.index)
        if completion.text:
            yield sideloop.Event("text", completion.text, completion.index)
        for call in completion.tool_calls:
            arguments = json.dumps(call.arguments, ensure_ascii=False)
            yield sideloop.Event("tool_call", arguments, completion.index, call.id, call.name)
