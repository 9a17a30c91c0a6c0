"""`LLMEngine` and `AsyncLLMEngine`. Neither steps anything: both read what the engine's own thread produces."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from sideloop_engine.adapters import LoRARequest
from sideloop_engine.errors import InvalidRequestError
from sideloop_engine.serving.mailbox import Mailbox
from sideloop_engine.system.latch import Latch, Listeners

from .._bridge.background import BackgroundTask
from .._bridge.off_loop import as_it_is_now
from .._bridge.waiting import wait, wait_async
from .._calls.starting import Prepared
from ._arguments import EngineArgs
from ._client import Client
from ._outputs import Outputs, RequestOutput
from ._params import RequestOutputKind
from ._prompts import other_spellings


class _Engine:
    def __init__(self, client: Client) -> None:
        self._client, self.handle, self.model_config = client, client.handle, client.model_config
        # Weakly, so that dropping a request's outputs cancels it.
        self._requests: weakref.WeakValueDictionary[str, Outputs] = weakref.WeakValueDictionary()

    def _add(self, *request: Any) -> Outputs:
        return self._client.starter.start(*self._describe(*request))

    def _describe(
        self, request_id: Any, prompt: Any, params: Any, lora: LoRARequest | None, priority: int, others: dict[str, Any]
    ) -> tuple[Callable[[float], Prepared], Callable[[Mailbox], Outputs]]:
        prompt, params = other_spellings(prompt, params, others, "prompt", "inputs")
        if request_id is None:
            raise TypeError("request_id is missing.")
        prepare, read = self._client.describe(request_id, prompt, params, lora, priority)

        def register(mailbox: Mailbox) -> Outputs:
            earlier = self._requests.get(str(request_id))
            if earlier is not None and self._is_running(earlier):
                raise InvalidRequestError(f"request_id {str(request_id)!r} belongs to a request that is unfinished.")
            outputs = self._requests[str(request_id)] = read(mailbox)
            return outputs

        return prepare, register

    def _is_running(self, outputs: Outputs) -> bool:
        return not outputs.mailbox.ending.is_set()

    def _abort(self, request_ids: Any) -> None:
        for request_id in _each_id(request_ids):
            if outputs := self._requests.get(request_id):
                outputs.stream.cancel()

    def get_num_unfinished_requests(self) -> int:
        return sum(map(self._is_running, list(self._requests.values())))

    def has_unfinished_requests(self) -> bool:
        return any(map(self._is_running, list(self._requests.values())))

    def shutdown(self) -> None:
        self.handle.close()


def _each_id(given: Any) -> list[str]:
    return list(map(str, given if isinstance(given, Iterable) and not isinstance(given, str) else [given]))


def _note(changed: dict[Outputs, None], reference: Callable[[], Outputs | None], listeners: Listeners) -> None:
    if (outputs := reference()) is not None:
        changed[outputs] = None
        listeners.notify()


class LLMEngine(_Engine):
    """One thread at a time may call `step`. Any thread may add or abort requests."""

    def __init__(self, client: Client) -> None:
        super().__init__(client)
        self._undelivered: set[Outputs] = set()
        self._changed: dict[Outputs, None] = {}
        self._listeners = Listeners()
        self.add_lora, self.remove_lora, self.list_loras = client.add_lora, client.remove_lora, client.list_loras
        self.reset_prefix_cache = client.reset_prefix_cache

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs, usage_context: object = None) -> LLMEngine:
        return cls(Client(engine_args))

    def add_request(
        self,
        request_id: Any = None,
        prompt: Any = None,
        params: Any = None,
        arrival_time: float | None = None,
        lora_request: LoRARequest | None = None,
        *,
        priority: int = 0,
        **others: Any,
    ) -> None:
        outputs = self._add(request_id, prompt, params, lora_request, priority, others)
        note, mailbox = partial(_note, self._changed, weakref.ref(outputs), self._listeners), outputs.mailbox
        self._undelivered.add(outputs)
        mailbox.ending.listeners.add(note)
        if outputs.kind is not RequestOutputKind.FINAL_ONLY:
            mailbox.progress_listeners.add(note)
        note()  # it may have moved on already

    def get_num_unfinished_requests(self) -> int:
        return len(self._undelivered)

    def has_unfinished_requests(self) -> bool:
        return bool(self._undelivered)

    def abort_request(self, request_id: Any) -> None:
        """Its last output, with finish_reason "abort", comes from the next `step`."""
        self._abort(request_id)

    def step(self) -> list[RequestOutput]:
        """Wait for new outputs. With no unfinished request, return none at once."""
        while not (outputs := self._take()) and self._undelivered:
            wait(lambda: bool(self._changed), [self._listeners])
        return outputs

    async def step_async(self) -> list[RequestOutput]:
        while not (outputs := self._take()) and self._undelivered:
            await wait_async(lambda: bool(self._changed), [self._listeners])
        return outputs

    def _take(self) -> list[RequestOutput]:
        taken: list[RequestOutput] = []
        for outputs in list(self._changed):
            del self._changed[outputs]
            if taken and outputs.mailbox.error():  # it raises at the next step, so that these are not lost
                self._changed[outputs] = None
                continue
            try:
                taken += filter(None, [outputs.get_nowait()])
            finally:
                if outputs.delivered:
                    self._undelivered.discard(outputs)
        return taken

    def get_tokenizer(self) -> Any:
        return self.handle.tokenizer

    def sleep(self, level: int = 1) -> None:
        self.handle.sleep()

    def wake_up(self, tags: object = None) -> None:
        """The next request does."""


class AsyncLLMEngine(_Engine):
    """It belongs to no event loop, so any number may use it, one after another or at once."""

    def __init__(self, client: Client) -> None:
        super().__init__(client)
        self._being_added: dict[Latch[bool], str] = {}
        self._tokenizer = client.handle.tokenizer  # now, since requests use it on the loop, and its first use is slow

    @classmethod
    def from_engine_args(
        cls, engine_args: EngineArgs, start_engine_loop: bool = True, usage_context: object = None
    ) -> AsyncLLMEngine:
        return cls(Client(engine_args))

    def generate(
        self,
        prompt: Any = None,
        sampling_params: Any = None,
        request_id: Any = None,
        lora_request: LoRARequest | None = None,
        *,
        priority: int = 0,
        **others: Any,
    ) -> Outputs:
        """For `async for`. Not a generator, so that a mistake raises here and not within a web framework's task."""
        return self._add(request_id, prompt, sampling_params, lora_request, priority, others)

    async def add_request(
        self,
        request_id: Any = None,
        prompt: Any = None,
        params: Any = None,
        arrival_time: float | None = None,
        lora_request: LoRARequest | None = None,
        *,
        priority: int = 0,
        **others: Any,
    ) -> Outputs:
        prompt, others = as_it_is_now((prompt, others))
        prepare, register = self._describe(request_id, prompt, params, lora_request, priority, others)
        added: Latch[bool] = Latch()
        self._being_added[added] = str(request_id)
        try:
            return await self._client.starter.astart(prepare, register)
        finally:
            del self._being_added[added]
            added.set(True)

    async def abort(self, request_id: Any) -> None:
        ids = _each_id(request_id)
        for added, name in self._being_added.copy().items():  # or the abort would miss it
            if name in ids:
                await wait_async(added.is_set, [added.listeners])
        self._abort(ids)

    async def get_tokenizer(self) -> Any:
        return self._tokenizer

    async def get_model_config(self) -> Any:
        return self.model_config

    async def add_lora(self, lora_request: LoRARequest) -> bool:
        return await BackgroundTask(
            lambda _: self._client.add_lora(lora_request), "The adapter could not be loaded."
        ).aresult()

    async def remove_lora(self, lora_id: int) -> bool:
        return self._client.remove_lora(lora_id)

    async def list_loras(self) -> set[int]:
        return self._client.list_loras()

    async def pin_lora(self, lora_id: int) -> bool:
        """An adapter that was added stays until it is removed."""
        return lora_id in self._client.list_loras()

    async def reset_prefix_cache(self) -> bool:
        return self._client.reset_prefix_cache()

    async def sleep(self, level: int = 1) -> None:
        await BackgroundTask(lambda _: self.handle.sleep(), "The engine could not sleep.").aresult()

    async def wake_up(self, tags: object = None) -> None:
        """The next request does."""

    async def check_health(self) -> None:
        self._client.starter.check_open()

    @property
    def is_running(self) -> bool:
        return not self.handle.closed

    @property
    def errored(self) -> bool:
        return self.handle.closed

    def shutdown_background_loop(self) -> None:
        self.shutdown()


AsyncLLM = AsyncLLMEngine
