"""Running plans on the GPU. `execute` only queues a step, so the engine can plan the next one while it runs."""

from __future__ import annotations

import weakref
from collections.abc import Awaitable, Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...errors import UnsupportedError
from ...families.spec import ModelSpec
from ...modules.source import Source
from ...protocol.adapter import Factors
from ...protocol.options import LoadOptions
from ...protocol.plan import ChunkResult, Interior, Plan
from ...scheduling.scheduler import SchedulerConfig
from ..base import RunnerDefaults, Spawn
from ..eager.context import DeviceContext
from ..eager.runner import StoppedError, drop_locals
from ..eager.starvation import Starvation
from ..packed.adapters import adaptable_of
from ..packed.admission import readmit
from ..paged.forward import CacheLayout
from ..paged.graphs import Graphs
from ..triton_support import doing_without_graphs
from .adapters import DeviceAdapter
from .forward import Model
from .preparing import Preparer
from .sampler import Sampler
from .step import Collect, Step


@dataclass
class _Queued:
    """A step's results, to be awaited."""

    collects: list[Collect] = field(default_factory=list)
    order: list[int] = field(default_factory=list)  # of the plan's chunks among their results
    done: Any = None  # a CUDA event
    error: Exception | None = None
    in_use: object = None  # what must not be freed before then

    def __await__(self) -> Generator[None, None, Sequence[ChunkResult]]:
        yield from ()
        if self.done is not None:
            self.done.synchronize()
        if self.error is not None:
            raise self.error
        results = dict(zip(self.order, (result for collect in self.collects for result in collect()), strict=True))
        return [results[index] for index in range(len(results))]


class CudaRunner(RunnerDefaults):
    name, depth, overlaps = "cuda", 1, True
    shares_weights, embeds = False, True

    def __init__(
        self,
        preparer: Preparer,
        model: Model,
        limits: SchedulerConfig,
        context_length: int,
        options: LoadOptions,
        *,
        replays: bool,
        nested: bool,
    ) -> None:
        self._spec: ModelSpec = (spec := model.spec)
        self._layout: CacheLayout = preparer.layout
        self._preparer, self._limits, self._context_length, self._replays = preparer, limits, context_length, replays
        self.device, self.routing, self.adaptable = (
            str(self._layout.device),
            spec.routing,
            adaptable_of(spec, nested=nested),
        )
        self.interior = Interior(len(spec.blocks), spec.hidden_size)
        self.attention_parity = spec.weights_per_token / sum(4 * a.heads * a.head_size for a in spec.attentions)
        self._context, self._adapts = DeviceContext(self._layout.device), options.adapt_switch_interval
        self._model: Model | None = model
        self._cache: list[Tensor] = []
        self._built: tuple[Step, dict[bool, Graphs | None]] | None = None  # graphs with and without adapters
        self._adapters: weakref.WeakSet[DeviceAdapter] = weakref.WeakSet()
        self._last_plan: Plan = ()
        self._starvation, self._stopped = Starvation(), False
        with self._context.running():
            self._sampler = Sampler(spec.vocab_size, limits.max_logit_rows, self._layout.device)
            self._wake(adapted=False)

    def start(self, spawn: Spawn) -> None:
        self._context.check_usable()
        self._starvation = Starvation()

    def execute(self, plan: Plan) -> Awaitable[Sequence[ChunkResult]]:
        queued = _Queued()
        try:
            with self._context.running(self._between_layers):
                self._queue(plan, queued)
        except Exception as error:
            drop_locals(error)
            queued.error = error
        if self._context.stream is not None:
            # The thread sleeps until then, where by default it would spin on one of the user's cores.
            queued.done = self._context.stream.record_event(torch.cuda.Event(blocking=True))
        return queued

    def _queue(self, plan: Plan, queued: _Queued) -> None:
        self._between_layers()
        before, self._last_plan = self._last_plan, ()
        adapters = [chunk.adapter.packed for chunk in plan if chunk.adapter]
        self._adapters.update(adapters)
        queued.in_use = step, graphs = self._wake(bool(adapters))
        # Tokens come last, since the next plan may carry on from their samples.
        queued.order = sorted(range(len(plan)), key=lambda index: plan[index].final_states is None)
        queued.collects = [step.unembed(chunk) for chunk in plan if chunk.final_states is not None]
        if of_tokens := [chunk for chunk in plan if chunk.final_states is None]:
            queued.collects.append(step.launch(of_tokens, self._cache, graphs, before))
        # Without its adapters, which would otherwise outlive their unloading.
        self._last_plan = [chunk._replace(adapter=None) for chunk in of_tokens] if adapters else of_tokens

    def _wake(self, adapted: bool) -> tuple[Step, Graphs | None]:
        if (model := self._model) is None:  # another thread may rebind at any moment
            raise StoppedError
        model.weights.restore()
        self._cache = self._cache or self._layout.allocate(self._limits.num_blocks)
        if (built := self._built) is None or built[0].model is not model:
            self._built = built = Step(model, self._layout, self._sampler), {}
        step, graphs = built
        if adapted not in graphs:
            rows = min(self._limits.max_num_seqs, self._limits.max_num_batched_tokens)
            graphs[adapted] = None
            if self._replays:
                with doing_without_graphs():
                    graphs[adapted] = step.capture(self._cache, rows, self._context_length, adapted)
        return step, graphs[adapted]

    def _between_layers(self) -> None:
        if self._stopped:
            raise StoppedError
        if self._adapts:
            self._starvation.look()

    def pack_adapter(self, factors: Factors) -> DeviceAdapter:
        return DeviceAdapter(self._spec, factors, self._layout.device)

    def unpack_adapter(self, packed: object) -> Factors | None:
        """None if it is another runner's."""
        return packed.factors if isinstance(packed, DeviceAdapter) else None

    def rest(self) -> None:
        self._starvation.rest()

    def sleep(self) -> None:
        self._release()
        if model := self._model:
            with self._context.running():
                model.weights.offload()
        self._context.return_free_memory()

    def _release(self) -> None:
        self._context.synchronize()
        self._cache, self._built, self._last_plan = [], None, ()
        for adapter in self._adapters:
            adapter.release()

    def objection_to(self, source: Source) -> UnsupportedError | None:
        if source.model is None:
            return None
        return UnsupportedError(self.name, "it would copy a live model's weights at each update")

    def rebind(self, source: Source, check_cancelled: Callable[[], None]) -> None:
        spec = readmit(source, self._spec, self.name)
        if earlier := self._model:  # else closed
            model = self._preparer.model(source, spec, check_cancelled, earlier)
            if self._model is not None:
                self._model, self._built = model, None  # a step in flight holds the old ones

    def interrupt(self) -> None:
        self._stopped = True

    def close(self) -> None:
        self._stopped = True
        self._starvation.rest()
        if self._model is not None and not self._context.is_forked:
            self._release()
            self._model = None
            self._context.return_free_memory()
