"""OpenAI's chat completions and text completions."""

import secrets
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response

import sideloop

from . import bodies
from .choices import ChatChoice, Choice, TextChoice
from .core import Core
from .encoding import data_event
from .errors import Failure
from .fields import each_prompt
from .run import Run, Update

_MAX_COMPLETIONS = 4096  # prompts times n
_DONE = "data: [DONE]\n\n"


class _Writer:
    def __init__(self, run: Run, body: bodies.Generation, make: Callable[[], Choice]) -> None:
        self._run, self._body, self._options = run, body, body.stream_options or bodies.StreamOptions()
        self._choices: dict[int, Choice] = defaultdict(make)
        self._whole: list[dict[str, Any]] = []
        prefix, kind = "cmpl", "text_completion"
        if isinstance(body, bodies.Chat):
            prefix, kind = "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion"
        self._head: dict[str, Any] = {"id": f"{prefix}-{secrets.token_hex(12)}", "object": kind}
        self._head |= {"created": int(time.time()), "model": run.model}

    def begin(self) -> str:
        return ""

    def add(self, update: Update) -> str:
        choices = [
            {"index": index, **news}
            for index, completion in enumerate(update.output.outputs, update.number * (self._body.n or 1))
            if (news := self._choices[index].news(update, completion))
        ]
        if not self._body.stream:
            self._whole += choices
            return ""
        usage = self._usage() if self._options.continuous_usage_stats else {}
        return "".join(data_event(self._head | {"choices": [choice]} | usage) for choice in choices)

    async def end(self) -> str:
        return (data_event(self._head | {"choices": []} | self._usage()) if self._options.include_usage else "") + _DONE

    def fail(self, failure: Failure) -> str:
        return data_event(failure.for_openai()) + _DONE

    def whole(self) -> dict[str, Any]:
        return self._head | {"choices": self._whole} | self._usage()

    def _usage(self) -> dict[str, Any]:
        prompt, cached, written = self._run.usage()
        written *= self._body.max_tokens != 0
        counts = {"prompt_tokens": prompt, "completion_tokens": written, "total_tokens": prompt + written}
        return {"usage": counts | {"prompt_tokens_details": {"cached_tokens": cached}}}


def add_routes(app: FastAPI, core: Core) -> None:
    @app.post("/v1/chat/completions")
    async def chat_completions(body: bodies.Chat, request: Request) -> Response:
        if body.top_logprobs and not body.logprobs:
            raise sideloop.InvalidRequestError("top_logprobs needs logprobs to be true.")
        settings = body.settings() | {"logprobs": (body.top_logprobs or 0) if body.logprobs else None}
        if body.max_completion_tokens is not None:
            settings["max_tokens"] = body.max_completion_tokens
        run = await core.chat(request, body.model, body.turn(body.messages), settings)
        make = partial(ChatChoice, bool(body.stream), body.top_logprobs or 0)
        return await run.respond(request, _Writer(run, body, make), body.stream)

    @app.post("/v1/completions")
    async def completions(body: bodies.Completion, request: Request) -> Response:
        prompts = each_prompt(body.prompt)
        if len(prompts) * (body.n or 1) > _MAX_COMPLETIONS:
            raise sideloop.InvalidRequestError(f"The number of prompts times n must be at most {_MAX_COMPLETIONS:,}.")
        only_prompt = bool(body.echo) and body.max_tokens == 0  # how evaluation tools ask for a text's logprobs
        settings = body.settings() | {"raw": isinstance(prompts[0], str), "logprobs": body.logprobs}
        settings["prompt_logprobs"] = body.logprobs if body.echo else None
        if only_prompt or "max_tokens" not in body.model_fields_set:
            settings["max_tokens"] = 1 if only_prompt else 16
        if body.echo:  # its first use would stall the loop
            await core.with_tokenizer(lambda tokenizer: None)
        make = partial(TextChoice, bool(body.echo), only_prompt, lambda tokens: core.handle.tokenizer.decode(tokens))
        run = await core.complete(request, body.model, prompts, settings)
        return await run.respond(request, _Writer(run, body, make), body.stream)
