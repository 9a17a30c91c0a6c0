"""The runner that `paged` and `native` both are, around a backend that turns a plan into logits."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, cast

from torch import Tensor

from ...modules.copies import ModelCopy
from ...modules.source import Source
from ...modules.staging import receiving
from ...protocol.adapter import Factors
from ...protocol.options import LoadOptions
from ...protocol.plan import Chunk, ChunkResult, Interior, Plan, SampleResult, collect_results, samples_of
from ...system import hardware
from ..base import RunnerDefaults, Spawn
from .context import DeviceContext, set_own_thread_count
from .overflow import explain_overflow
from .sampling import HostSampler, PlacedSamples, sample_on_device
from .starvation import Starvation
from .taps import Tap, interior_of, unembed


class Backend(Protocol):
    """`rebind` and `abandon` may come from another thread, in the middle of a step."""

    name: str
    vocab_size: int
    attention_parity: float

    @property
    def model_copy(self) -> ModelCopy: ...

    @property
    def embeds(self) -> bool: ...

    @property
    def adaptable(self) -> Mapping[str, tuple[int, int]]: ...

    def run(self, plan: Plan, taps: Mapping[int, Tap]) -> tuple[Tensor | None, list[Tensor]]:
        """A row of logits for each of the plan's samples, if it has any, and the hidden states to pool.

        `taps` are by their chunks' places in the plan.
        """

    def pack_adapter(self, factors: Factors) -> object: ...

    def abandon(self, sequence_id: int) -> None: ...

    def forget(self, sequence_id: int) -> None: ...

    def release(self) -> None:
        """Drop the cache, and whatever else the next `run` can make again."""

    def rebind(self, source: Source, check_cancelled: Callable[[], None]) -> None: ...


class StoppedError(RuntimeError):
    """The runner was interrupted."""


class EagerRunner(RunnerDefaults):
    def __init__(self, backend: Backend, context: DeviceContext, options: LoadOptions, max_samples: int) -> None:
        self.name, self.device, self.attention_parity = backend.name, str(context.device), backend.attention_parity
        self.depth, self.weight_bytes = 1, backend.model_copy.num_bytes
        self.takes, self.gives = (getattr(backend.model_copy.module, name, None) for name in ("takes", "gives"))
        self._backend: Backend | None = backend
        self._context, self._adapts = context, options.adapt_switch_interval
        self._num_threads = options.num_threads or hardware.default_threads()
        self._sample: Callable[[Tensor, PlacedSamples], list[SampleResult]] = sample_on_device
        if context.device.type == "cpu":
            self._sample = HostSampler(backend.vocab_size, max_samples)
        self._starvation = Starvation()
        self._stopped = self._yielded_core = False

    @property
    def shares_weights(self) -> bool:
        return self._open_backend().model_copy.shares_weights

    @property
    def embeds(self) -> bool:
        return self._open_backend().embeds

    @property
    def interior(self) -> Interior | None:
        return interior_of(self._open_backend().model_copy.module)

    @property
    def adaptable(self) -> Mapping[str, tuple[int, int]]:
        return self._open_backend().adaptable

    def start(self, spawn: Spawn) -> None:
        self._context.check_usable()
        self._spawn, self._starvation, self._yielded_core = spawn, Starvation(), False
        set_own_thread_count(self._num_threads, spawn)

    async def execute(self, plan: Plan) -> Sequence[ChunkResult]:
        try:
            return self._execute(plan)
        except Exception as error:
            drop_locals(error)
            raise

    def _execute(self, plan: Plan) -> Sequence[ChunkResult]:
        self._between_layers()
        of_tokens = [chunk for chunk in plan if chunk.final_states is None]
        ran = iter(self._run_tokens(of_tokens) if of_tokens else ())
        results = [next(ran) if chunk.final_states is None else self._unembed(chunk) for chunk in plan]
        if any(result.error for result in results):  # finding the precision takes a walk over the weights
            return explain_overflow(results, self._open_backend().model_copy.dtype)
        return results

    def _unembed(self, chunk: Chunk) -> ChunkResult:
        assert chunk.final_states is not None
        model_copy = self._open_backend().model_copy
        with self._context.running(self._between_layers):
            model_copy.restore()
            logits = unembed(model_copy.module, chunk.final_states, model_copy.device)
            rows = [row for row, _ in chunk.sampled_rows()]  # after a preemption, the first have been reported
            return collect_results([chunk], self._sample(logits[rows], samples_of([chunk])) if rows else [])[0]

    def _run_tokens(self, plan: Plan) -> Sequence[ChunkResult]:
        backend, taps = self._open_backend(), {i: Tap(chunk) for i, chunk in enumerate(plan) if chunk.is_tapped}
        with self._context.running(self._between_layers):
            backend.model_copy.restore()
            logits, hidden = backend.run(plan, taps)
            outcomes = [] if logits is None else self._sample(logits, samples_of(plan))
            sums = [rows.float().sum(0).cpu().double().numpy() for rows in hidden]
        if logits is None:
            self._context.synchronize()  # the pacer times this step
        results = collect_results(plan, outcomes, sums)
        for index, tap in taps.items():
            results[index] = results[index]._replace(states=tap.states())
        return results

    def run_stage(self, plan: Plan, incoming: Tensor | None) -> tuple[Sequence[ChunkResult], Tensor | None]:
        with receiving(None if incoming is None else incoming.to(self._context.device)):
            if self.gives is None:
                return self._execute(plan), None
            backend = cast(Any, self._open_backend())  # only the paged one can be a stage
            with self._context.running():
                backend.model_copy.restore()
                outgoing = backend.pass_on(plan)
        self._context.synchronize()
        return [], outgoing.view(-1, *self.gives.shape)

    def pack_adapter(self, factors: Factors) -> object:
        return self._open_backend().pack_adapter(factors)

    def _open_backend(self) -> Backend:
        if (backend := self._backend) is None:
            raise StoppedError
        return backend

    def _between_layers(self) -> None:
        if self._stopped:
            raise StoppedError
        if self._adapts:
            self._starvation.look()
            if self._starvation.starved and not self._yielded_core:
                # torch's threads meet after every operation, so one that must share a core holds up all the rest.
                self._yielded_core = True
                set_own_thread_count(max(1, min(self._num_threads, hardware.usable_cores() - 1)), self._spawn)

    def abandon(self, sequence_id: int) -> None:
        if backend := self._backend:
            backend.abandon(sequence_id)

    def forget(self, sequence_id: int) -> None:
        if backend := self._backend:
            backend.forget(sequence_id)

    def rest(self) -> None:
        self._starvation.rest()
        if self._yielded_core:
            self._yielded_core = False
            set_own_thread_count(self._num_threads, self._spawn)

    def sleep(self) -> None:
        backend = self._open_backend()
        with self._context.running():
            backend.release()
            backend.model_copy.offload()
        self._context.return_free_memory()

    def rebind(self, source: Source, check_cancelled: Callable[[], None]) -> None:
        self._open_backend().rebind(source, check_cancelled)

    def interrupt(self) -> None:
        self._stopped = True

    def close(self) -> None:
        self._stopped, self._sample = True, sample_on_device
        self._starvation.rest()
        if self._backend is not None and not self._context.is_forked:
            self._backend.release()
            self._backend = None
            self._context.return_free_memory()


def drop_locals(error: BaseException | None) -> None:
    """A stored traceback must hold neither the weights nor the activations that a retry needs room for."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__
