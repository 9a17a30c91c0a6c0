"""A running request's outputs, as vLLM hands them out."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from sideloop_engine import outputs as own
from sideloop_engine.adapters import LoRARequest
from sideloop_engine.serving.mailbox import Mailbox

from .._bridge.mailbox_waits import await_for, raise_if_failed
from .._calls.stream import Stream
from ._params import RequestOutputKind


@dataclass
class CompletionOutput(own.CompletionOutput):
    lora_request: LoRARequest | None = None


@dataclass(repr=False)
class RequestOutput(own.RequestOutput):
    lora_request: LoRARequest | None = None
    encoder_prompt: None = None
    encoder_prompt_token_ids: None = None

    def __str__(self) -> str:
        return repr(self)


class Outputs:
    """Both engines read a request through this, so they cannot differ. Dropping it cancels the request."""

    def __init__(
        self, mailbox: Mailbox, request_id: Any, kind: RequestOutputKind, detokenize: bool, lora: LoRARequest | None
    ) -> None:
        self.stream, self.request_id, self.kind, self.delivered = Stream(mailbox), request_id, kind, False
        self.mailbox, self._detokenize, self._lora = mailbox, detokenize, lora
        self._seen = [(0, 0, False)] * self.mailbox.request.n  # each completion's tokens, characters and end

    def has_news(self) -> bool:
        completions, ended = self.mailbox.view()
        grown = any(progress.num_tokens > seen[0] for progress, seen in zip(completions, self._seen, strict=True))
        # The last token comes a moment before the ending, and the two belong in one output.
        grown = grown and not all(progress.finish_reason for progress in completions)
        return not self.delivered and (ended or (grown and self.kind is not RequestOutputKind.FINAL_ONLY))

    def get_nowait(self) -> RequestOutput | None:
        if not self.has_news():
            return None
        output, is_first = self.mailbox.output(), not any(tokens for tokens, *_ in self._seen)
        if not output.finished and all(completion.finished() for completion in output.outputs):
            return None
        if output.finished:
            self.delivered = True
            raise_if_failed(self.mailbox)
        completions = [new for completion in output.outputs if (new := self._news_of(completion))]
        result = RequestOutput(**vars(output), lora_request=self._lora)
        result.request_id, result.outputs = self.request_id, list(completions)
        if self.kind is RequestOutputKind.DELTA and not is_first:
            result.prompt_logprobs = None
        return result

    def _news_of(self, whole: own.CompletionOutput) -> CompletionOutput | None:
        text = whole.raw_text if self._detokenize else ""  # vLLM leaves thinking and tool calls in the text
        seen, self._seen[whole.index] = self._seen[whole.index], (len(whole.token_ids), len(text), whole.finished())
        news = CompletionOutput(**vars(whole), lora_request=self._lora)
        news.text = text
        if self.kind is RequestOutputKind.DELTA:
            if seen == self._seen[whole.index] and len(self._seen) > 1:
                return None
            news.text, news.token_ids = text[seen[1] :], whole.token_ids[seen[0] :]
            news.logprobs = whole.logprobs and whole.logprobs[seen[0] :]
        return news

    async def get(self) -> RequestOutput:
        while not self.delivered:
            await await_for(self.mailbox, None if self.kind is RequestOutputKind.FINAL_ONLY else self.has_news)
            if output := self.get_nowait():
                return output
        raise StopAsyncIteration

    __anext__ = get

    def __aiter__(self) -> Outputs:
        return self

    async def aclose(self) -> None:
        self.stream.cancel()
