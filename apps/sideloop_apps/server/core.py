"""What every protocol asks of the handle."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable
from typing import Any, TypeVar

import anyio.to_thread
from fastapi import Request

import sideloop
from sideloop.hosting import Access

from .errors import NotFoundError
from .guard import caller_of
from .metrics import Metrics
from .run import Run
from .turn import Turn

T = TypeVar("T")
_log = logging.getLogger("sideloop.server")


class Core:
    def __init__(self, handle: sideloop.Handle, names: list[str], access: Access) -> None:
        self.handle, self.names, self.metrics = handle, names, Metrics(handle)
        self._access = access
        self._logged: set[str] = set()

    def select(self, model: str | None) -> tuple[str, str | None]:
        """The name to report, and the adapter. A client's text never reaches `lora=` unless it is a loaded name."""
        if model in self.handle.loras:
            return str(model), model
        if model and model not in self.names:
            message = f"The model {model[:200]!r} is not served here. GET /v1/models lists those that are."
            raise NotFoundError(message, "model", "model_not_found")
        return model or self.names[0], None

    def cache_salt(self, request: Request, chosen: str | None) -> str | None:
        return self._access.cache_salt(caller_of(request.scope), chosen)

    async def complete(self, request: Request, model: str | None, prompts: list[Any], settings: dict[str, Any]) -> Run:
        return Run(self.select(model)[0], await self._start(request, model, prompts, settings), self.metrics)

    async def chat(self, request: Request, model: str | None, turn: Turn, settings: dict[str, Any]) -> Run:
        name = self.select(model)[0]
        streams = await self._start(request, model, [turn.messages], settings | self._prompt_settings(turn))
        return Run(name, streams, self.metrics, turn.one_call)

    async def prompt_tokens(self, request: Request, model: str | None, turn: Turn) -> list[int]:
        """Exactly what `chat` would give the model, pictures included: a request that is cancelled as it starts."""
        (stream,) = await self._start(request, model, [turn.messages], self._prompt_settings(turn) | {"max_tokens": 1})
        stream.cancel()
        return stream.snapshot().prompt_token_ids

    async def with_tokenizer(self, work: Callable[[Any], T]) -> T:
        """Off the loop, since its first use takes seconds."""
        return await anyio.to_thread.run_sync(lambda: work(self.handle.tokenizer))

    async def _start(
        self, request: Request, model: str | None, prompts: list[Any], settings: dict[str, Any]
    ) -> list[sideloop.Stream]:
        """One refusal stops them all."""
        settings = settings | {"lora": self.select(model)[1], "allow_local_images": False}
        settings["cache_salt"] = self.cache_salt(request, settings.get("cache_salt"))
        if self.handle.closed:
            raise sideloop.ClosedError("The engine has stopped.")
        with contextlib.ExitStack() as undo:
            streams = [undo.enter_context(await self.handle.astream(prompt, **settings)) for prompt in prompts]
            undo.pop_all()
        return streams

    def _prompt_settings(self, turn: Turn) -> dict[str, Any]:
        """Some clients offer tools or ask for thinking in every chat, and any model must be able to answer them."""
        tools, thinking = turn.tools, turn.thinking
        if tools and turn.tool_choice in (None, "auto") and not self.handle.takes_tools:
            self._log_once("This model takes no tools, so those that clients offer under 'auto' are ignored.")
            tools = []
        if thinking and not self.handle.thinks:
            self._log_once("This model does not think, so clients' requests for thinking are ignored.")
            thinking = None
        if "reasoning_effort" in turn.variables or turn.variables.get("enable_thinking") == (not thinking):
            thinking = None  # the template's own variables win
        return {
            "tools": tools or None,
            "tool_choice": turn.tool_choice,
            "thinking": thinking,
            "chat_template_kwargs": turn.variables or None,
            "continue_final_message": turn.continues,
        }

    def _log_once(self, message: str) -> None:
        if message not in self._logged:
            self._logged.add(message)
            _log.warning(message)
