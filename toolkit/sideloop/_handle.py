"""The one object through which every thread and every loop reaches a model."""

from __future__ import annotations

import copy
import itertools
import math
import os
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypedDict, TypeVar

from sideloop_engine.checks import check, check_keywords
from sideloop_engine.errors import SideloopError
from sideloop_engine.mailbox import Mailbox
from sideloop_engine.outputs import RequestOutput, Stats
from sideloop_engine.params import FIELD_CHECKS, KEYWORD_ADVICE, SamplingParams

from ._future import RequestFuture
from ._host import Host, leave_quietly_at_exit
from ._stream import Stream
from ._waiting import wait_async

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor
    from typing_extensions import Unpack

    from sideloop_engine.model.loading import LoadedModel

    Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int] | Mapping[str, Any] | NDArray[Any] | Tensor

Reader = TypeVar("Reader")

_PROMPT_KEYWORDS = ("raw", "system", "chat_template_kwargs", "continue_final_message")
_CLOSE_WAIT_SECONDS = 10


class Settings(TypedDict, total=False):
    """The keywords of every call: how to read the prompt, how to queue it, and `SamplingParams`' fields."""

    raw: bool
    system: str | None
    chat_template_kwargs: Mapping[str, Any] | None
    continue_final_message: bool
    priority: int
    request_id: object
    timeout: float | None
    n: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    allowed_token_ids: Sequence[int] | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    include_stop_str_in_output: bool | None
    min_tokens: int | None
    max_tokens: int | None
    ignore_eos: bool | None
    skip_special_tokens: bool | None
    logprobs: int | None


class Handle:
    """A loaded model, made by `sideloop.load`. Every method works from any thread, with or without a running loop.

    Each call takes one prompt: a string (one user turn, or text to continue with `raw=True`), a list of
    messages, or token ids. Its keywords are the fields of `SamplingParams`, plus `system`,
    `chat_template_kwargs`, `continue_final_message`, `priority` (lower first), `request_id` and `timeout`.
    """

    def __init__(self, model: LoadedModel) -> None:
        self.model_name = model.name
        self.runner = model.runner.name
        self.max_model_len = model.rules.context_length
        self._host = Host(model)
        self._request_numbers = itertools.count(1)
        self._user_tokenizer: dict[None, Any] = {}
        weakref.finalize(self, self._host.drain).atexit = False

    def stream(self, prompt: Prompt, params: SamplingParams | None = None, **settings: Unpack[Settings]) -> Stream:
        """Start a request, and return its text as it comes, for `for` or `async for`."""
        return self._start(prompt, params, settings, Stream)

    def generate(
        self, prompt: Prompt, params: SamplingParams | None = None, **settings: Unpack[Settings]
    ) -> RequestOutput:
        """Run a request to its end."""
        with self.stream(prompt, params, **settings) as stream:
            return stream.result()

    async def agenerate(
        self, prompt: Prompt, params: SamplingParams | None = None, **settings: Unpack[Settings]
    ) -> RequestOutput:
        """Run a request to its end, on asyncio or trio."""
        with self.stream(prompt, params, **settings) as stream:
            return await stream

    def submit(
        self, prompt: Prompt, params: SamplingParams | None = None, **settings: Unpack[Settings]
    ) -> RequestFuture:
        """Start a request, and return a future for its result."""
        return self._start(prompt, params, settings, lambda box: RequestFuture(box, self._host.loop_thread().courier))

    def stats(self) -> Stats:
        """The engine's load and totals. This never waits for a step."""
        return self._host.stats()

    @property
    def tokenizer(self) -> Any:
        """A transformers tokenizer that is yours to use and change. The engine has its own."""
        if not self._user_tokenizer:
            self._user_tokenizer.setdefault(None, copy.deepcopy(self._host.model().tokenizer))
        return self._user_tokenizer[None]

    def close(self) -> None:
        """Fail unfinished requests with ClosedError, end the threads and free the memory."""
        if thread := self._host.close():
            thread.join(_CLOSE_WAIT_SECONDS)

    async def aclose(self) -> None:
        """Like `close`, without blocking the loop."""
        if thread := self._host.close():
            await wait_async(thread.finished.is_set, [thread.finished.listeners])
            thread.join(_CLOSE_WAIT_SECONDS)

    def __enter__(self) -> Handle:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Handle:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        return f"<sideloop.Handle {self.model_name!r}: {self.runner} runner, {self.max_model_len:,} tokens of context>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("A Handle cannot be copied or pickled. Share it between threads, or load in each process.")

    def _start(
        self, prompt: Prompt, params: object, settings: Mapping[str, Any], reader: Callable[[Mailbox], Reader]
    ) -> Reader:
        started = time.monotonic()
        check_keywords(settings, Settings.__annotations__, KEYWORD_ADVICE)
        given = {name: value for name, value in settings.items() if value is not None}
        timeout = check.number("timeout", given.get("timeout", math.inf), lambda s: s >= 0, "of seconds, at least 0")
        mailbox = None
        try:
            thread = self._host.loop_thread()
            thread.engine.check_open()
            mailbox = self._make_mailbox(prompt, params, given)
            result = reader(mailbox)
            thread.engine.submit(mailbox)
            if timeout < math.inf:
                thread.courier.time_out(mailbox, timeout, started)
            return result
        except BaseException as error:
            if mailbox is not None:  # an interrupt must not leave a request that nobody holds
                mailbox.cancel()
            if isinstance(error, SideloopError):
                leave_quietly_at_exit()
            raise

    def _make_mailbox(self, prompt: Prompt, params: object, given: Mapping[str, Any]) -> Mailbox:
        if params is not None and not isinstance(params, SamplingParams):
            check.refuse("The second argument", params, "a sideloop.SamplingParams")
        fields = {name: value for name, value in given.items() if name in FIELD_CHECKS}
        merged = SamplingParams(**(params.given() if params else {}) | fields)
        priority = check.integer("priority", given.get("priority", 0))
        request_id = (
            str(given["request_id"]) if "request_id" in given else f"{os.getpid():x}-{next(self._request_numbers)}"
        )
        model = self._host.model()
        encoded = model.prompts.encode(prompt, **{name: given[name] for name in _PROMPT_KEYWORDS if name in given})
        return Mailbox(model.rules.make_request(request_id, encoded, merged, priority))
