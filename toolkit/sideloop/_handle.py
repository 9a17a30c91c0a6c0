"""The one object through which every thread and every loop reaches a model."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from sideloop_engine.errors import InvalidRequestError
from sideloop_engine.outputs import Classification, RequestOutput, Score, Stats
from sideloop_engine.params import SamplingParams
from sideloop_engine.protocol.checks import brief, check
from sideloop_engine.steering import Steering
from sideloop_engine.system.latch import Listeners

from . import _rerun
from ._bridge.background import BackgroundTask
from ._bridge.future import RequestFuture
from ._bridge.host import Host
from ._bridge.off_loop import as_it_is_now
from ._bridge.waiting import wait, wait_async
from ._calls import inside, requests, scoring
from ._calls.batch import Batch
from ._calls.conversation import Conversation
from ._calls.rows import RowMaker
from ._calls.settings import PromptSettings, QueueSettings, Settings
from ._calls.starting import NOT_UPDATED, HasStarter, Starter
from ._calls.stream import Stream
from ._views import markup, showing
from ._views.handle_scene import HandleScene
from ._views.lens import Lens

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor
    from torch.nn import Module
    from typing_extensions import Unpack

    from sideloop_engine.loading.loader import LoadedModel

    Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int] | Mapping[str, Any] | NDArray[Any] | Tensor

_CLOSE_WAIT_SECONDS = 10


class Handle(HasStarter):
    """A loaded model, made by `sideloop.load`. Every method works from any thread, with or without a running loop.

    Each call takes one prompt: a string (one user turn, or text to continue with `raw=True`), a list of
    messages, or token ids. Its keywords are the fields of `SamplingParams`, plus `system`, `images`,
    `chat_template_kwargs`, `continue_final_message`, `tools`, `tool_choice`, `thinking`, `lora`, `steer`,
    `hidden_states`, `reply_start`, `priority` (lower first), `request_id`, `timeout` and `cache_salt`. Requests
    share cached prefixes, images and grammars only if they have the same `cache_salt`, or none.
    """

    def __init__(self, model: LoadedModel) -> None:
        self.model_name = model.name
        self._current, self.device = model.current, model.runner.device
        self.max_model_len = model.rules.context_length
        self.takes_images = model.tower is not None
        self.takes_tools, self.thinks = model.prompts.takes_tools, model.prompts.thinks
        self._host = Host(model)
        super().__init__(Starter(self._host))
        self._user_tokenizer: Any = None

    @property
    def runner(self) -> str:
        return self._current.runner.name

    @property
    def runner_reason(self) -> str | None:
        """Why the model is not on its device's fastest runner, or None if it is."""
        return self._current.reason

    def stream(self, /, prompt: Prompt, params: SamplingParams | None = None, **settings: Unpack[Settings]) -> Stream:
        """Start a request, and return its text as it comes, for `for` or `async for`."""
        return self._starter.start(self._starter.generation(prompt, params, settings, streamed=True), Stream)

    async def astream(
        self, /, prompt: Prompt, params: SamplingParams | None = None, **settings: Unpack[Settings]
    ) -> Stream:
        """Like `stream`, but the event loop runs on while the prompt is tokenized or its images are decoded."""
        prompt, settings = as_it_is_now((prompt, settings))
        return await self._starter.astart(self._starter.generation(prompt, params, settings, streamed=True), Stream)

    def generate(
        self, prompt: Prompt, params: SamplingParams | None = None, **settings: Unpack[Settings]
    ) -> RequestOutput:
        """Run a request to its end."""
        with self._starter.start(self._starter.generation(prompt, params, settings), Stream) as stream:
            return stream.result()

    async def agenerate(
        self, prompt: Prompt, params: SamplingParams | None = None, **settings: Unpack[Settings]
    ) -> RequestOutput:
        """Run a request to its end, on asyncio or trio."""
        prompt, settings = as_it_is_now((prompt, settings))
        with await self._starter.astart(self._starter.generation(prompt, params, settings), Stream) as stream:
            return await stream

    def submit(
        self, prompt: Prompt, params: SamplingParams | None = None, **settings: Unpack[Settings]
    ) -> RequestFuture:
        """Start a request, and return a future for its result."""
        prepare = self._starter.generation(prompt, params, settings)
        return self._starter.start(prepare, lambda mailbox: RequestFuture(mailbox, self._starter.dispatcher()))

    def batch(
        self,
        prompts: Any,
        params: SamplingParams | Iterable[SamplingParams] | None = None,
        *,
        template: str | Sequence[Mapping[str, Any]] | None = None,
        labels: Iterable[str] | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        progress: bool = True,
        **settings: Unpack[Settings],
    ) -> Batch:
        """Start many prompts at low priority. With a `checkpoint` file, rows that it holds are not done again.

        With a `template`, such as "{title}: {body}", `prompts` is a table. With `labels`, each row is classified.
        """
        maker = RowMaker(self._starter, params, labels, settings)
        return Batch(self._starter, prompts, params, checkpoint, progress, maker, template)

    def score(self, prompt: Prompt, continuations: Iterable[Any], **settings: Unpack[PromptSettings]) -> list[Score]:
        """How likely each continuation, a string or token ids, is after the prompt."""
        return scoring.score(prompt, continuations, settings).run(self._starter)

    async def ascore(
        self, prompt: Prompt, continuations: Iterable[Any], **settings: Unpack[PromptSettings]
    ) -> list[Score]:
        return await scoring.score(*as_it_is_now((prompt, continuations, settings))).arun(self._starter)

    def classify(self, prompt: Prompt, labels: Iterable[str], **settings: Unpack[PromptSettings]) -> Classification:
        """Which of the labels is the likeliest whole reply."""
        return scoring.classify(prompt, labels, settings).run(self._starter)

    async def aclassify(
        self, prompt: Prompt, labels: Iterable[str], **settings: Unpack[PromptSettings]
    ) -> Classification:
        return await scoring.classify(*as_it_is_now((prompt, labels, settings))).arun(self._starter)

    def embed(
        self, texts: Iterable[Any], *, pooling: str = "mean", normalize: bool = False, **settings: Unpack[QueueSettings]
    ) -> NDArray[Any]:
        """A float32 row for each text: the "mean" of its final hidden states, or the "last" of them."""
        return scoring.embed(texts, pooling, normalize, settings).run(self._starter)

    async def aembed(
        self, texts: Iterable[Any], *, pooling: str = "mean", normalize: bool = False, **settings: Unpack[QueueSettings]
    ) -> NDArray[Any]:
        return await scoring.embed(as_it_is_now(texts), pooling, normalize, settings).arun(self._starter)

    def hidden_states(
        self,
        prompts: Iterable[Any],
        layers: Iterable[int] = (-1,),
        pooling: str | None = "last",
        **settings: Unpack[PromptSettings],
    ) -> dict[int, Any]:
        """For each layer, float32 [prompts, hidden size] of the "last" token or the "mean" of all.

        With `pooling=None`, a list of [tokens, hidden size]. Layer i is the output of block i, before any final norm.
        """
        return inside.hidden_states(self._host.model(), prompts, layers, pooling, settings).run(self._starter)

    async def ahidden_states(
        self,
        prompts: Iterable[Any],
        layers: Iterable[int] = (-1,),
        pooling: str | None = "last",
        **settings: Unpack[PromptSettings],
    ) -> dict[int, Any]:
        series = inside.hidden_states(self._host.model(), *as_it_is_now((prompts, layers, pooling, settings)))
        return await series.arun(self._starter)

    def steering(
        self, positive: Iterable[Any], negative: Iterable[Any], *, layer: int, **settings: Unpack[PromptSettings]
    ) -> Steering:
        """For `steer=`: the positive prompts' mean state at their last token, less the negative ones'."""
        return inside.steering(self._host.model(), positive, negative, layer, settings).run(self._starter)

    async def asteering(
        self, positive: Iterable[Any], negative: Iterable[Any], *, layer: int, **settings: Unpack[PromptSettings]
    ) -> Steering:
        series = inside.steering(self._host.model(), *as_it_is_now((positive, negative, layer, settings)))
        return await series.arun(self._starter)

    def lens(self, prompt: Prompt, top_k: int = 5, **settings: Unpack[PromptSettings]) -> Lens:
        """Each layer's likeliest next tokens at each position. In a notebook it shows as a heat map."""
        return inside.lens(self._host.model(), prompt, top_k, settings).run(self._starter)

    async def alens(self, prompt: Prompt, top_k: int = 5, **settings: Unpack[PromptSettings]) -> Lens:
        return await inside.lens(self._host.model(), *as_it_is_now((prompt, top_k, settings))).arun(self._starter)

    @property
    def num_layers(self) -> int:
        return self._host.model().interior("num_layers").num_layers

    @property
    def hidden_size(self) -> int:
        return self._host.model().interior("hidden_size").width

    def load_lora(self, name: str, source: str | os.PathLike[str] | Module) -> None:
        """Read an adapter from a PEFT folder, the Hub or a live PEFT model, for `lora=name`."""
        self._loading_lora(name, source).result()

    async def aload_lora(self, name: str, source: str | os.PathLike[str] | Module) -> None:
        await self._loading_lora(name, source).aresult()

    def unload_lora(self, name: str) -> None:
        """Forget a named adapter. Requests that use it finish with it."""
        if self._host.model().adapters.named.pop(name, None) is None:
            raise InvalidRequestError(f"No adapter is named {brief(name)}. The names are {self.loras}.")

    @property
    def loras(self) -> list[str]:
        """The names given to `load_lora`."""
        return list(self._host.model().adapters.named)

    def conversation(
        self, *, system: str | None = None, messages: Sequence[Mapping[str, Any]] | None = None, **settings: Any
    ) -> Conversation:
        """Start a chat that remembers its turns. `settings` are the defaults for each of them."""
        return Conversation(self, system, messages, settings)

    def update_weights(self, weights: Module | Mapping[str, Tensor] | None = None) -> None:
        """Serve the live model as it is now, or another model or a state dict. Your tensors are never written to."""
        current = self._host.model().updater
        current.is_stale()  # on a GPU, this waits for the optimizer step that the caller has queued
        BackgroundTask(partial(current.update, weights), NOT_UPDATED).result(
            ending=self._host.loop_thread().engine.ending
        )
        _rerun.forget(self)

    def sleep(self, timeout: float | None = None) -> None:
        """Wait for the unfinished requests, then give back the cache and the device's memory until the next one."""
        engine = self._host.loop_thread().engine
        with engine.ordering_sleep() as done:
            if not wait(
                lambda: done.is_set() or engine.ending.is_set(), [done.listeners, engine.ending.listeners], timeout
            ):
                raise TimeoutError(f"Requests were still running after {timeout:g} seconds, so the handle stays awake.")
        if done.value and (error := done.value.error()):
            raise error
        engine.check_open()

    @property
    def closed(self) -> bool:
        """Whether the handle was closed, or its engine has died."""
        return self._host.closed

    def stats(self) -> Stats:
        """The engine's load and totals. This never waits for a step."""
        return self._host.stats()

    @property
    def tokenizer(self) -> Any:
        """A transformers tokenizer that is yours to use and change. The engine has its own."""
        if self._user_tokenizer is None:
            self._user_tokenizer = self._host.model().users_tokenizer.get()
        return self._user_tokenizer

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

    def _describe(self) -> str:
        if self.closed:
            return "closed"
        stats = self.stats()
        return f"{self._describe_model()}, {stats.running} running, {stats.waiting} waiting"

    def _describe_model(self) -> str:
        return f"{self.runner} runner on {self.device}, {self.max_model_len:,} tokens of context"

    def __repr__(self) -> str:
        return f"<sideloop.Handle {self.model_name!r}: {self._describe()}>"

    def _repr_html_(self) -> str:
        return f"<b>{markup.plain_html(self.model_name)}</b>{markup.faint(self._describe())}"

    def _scene(self) -> HandleScene:
        thread = self._host.started_here()
        closed = thread.engine.ending.listeners if thread else Listeners()
        return HandleScene(self, "" if self.closed else self._describe_model(), self._starter.activity, closed)

    def _ipython_display_(self) -> None:
        showing.display(self._scene())

    def _display_(self) -> Any:
        return showing.widget(self._scene())

    def __reduce__(self) -> NoReturn:
        raise TypeError("A Handle cannot be copied or pickled. Share it between threads, or load in each process.")

    def _loading_lora(self, name: str, source: object) -> BackgroundTask[object]:
        if not isinstance(name, str) or not name:
            check.refuse("The adapter's name", name, "a string that is not empty")
        return BackgroundTask(partial(self._host.model().adapters.load, source, name), requests.ADAPTER_NOT_LOADED)
