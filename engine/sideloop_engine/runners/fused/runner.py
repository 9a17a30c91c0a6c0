"""Running plans through the compiled program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from sideloop_kernels.cpu.lora import PackedAdapter
from sideloop_kernels.cpu.matrix import Matrix
from sideloop_kernels.cpu.team import Team, TeamStoppedError

from ...checkpoints.tensors import as_torch
from ...families.spec import ModelSpec
from ...protocol.adapter import Factors
from ...protocol.options import LoadOptions
from ...protocol.plan import ChunkResult, Plan
from ...scheduling.scheduler import SchedulerConfig
from ...system import hardware
from ..base import RunnerDefaults, Spawn
from ..packed.adapters import adaptable_of, by_slot
from ..packed.weights import PackedWeights
from .cache import Cache
from .drafting import Drafter, DraftModel
from .forward import Step, build_step
from .matrices import HostMatrices
from .passes import PackedPlan, shape_for

if TYPE_CHECKING:
    from torch import Tensor

    from ...modules.source import Source


class FusedRunner(RunnerDefaults):
    name, device, depth = "fused", "cpu", 1
    shares_weights, embeds = False, True

    def __init__(
        self,
        spec: ModelSpec,
        weights: PackedWeights[Matrix],
        limits: SchedulerConfig,
        options: LoadOptions,
        check_cancelled: Callable[[], None],
        *,
        nested: bool,
        draft: DraftModel | None = None,
    ) -> None:
        self._spec, self._limits, self._options = spec, limits, options
        self._num_threads = options.num_threads or hardware.default_threads()
        self.adaptable = adaptable_of(spec, nested=nested)
        self.weight_bytes, self.routing = weights.num_bytes, spec.routing
        self._shape = shape_for(spec, limits.block_size, self._num_threads)
        self.interior = self._shape.interior
        row = as_torch(np.empty(spec.hidden_size, np.float32), "float32") if spec.stage.of > 1 else None
        self.takes, self.gives = None if spec.stage.is_first else row, None if spec.stage.is_last else row
        self._weights: PackedWeights[Matrix] | None = weights
        self._cache: Cache | None = None
        self._built: tuple[PackedWeights[Matrix], Step] | None = None
        self._draft = draft
        self._drafter: Drafter | None = None
        programs = [each.program for each in (self._step(check_cancelled), self._wake_draft(check_cancelled)) if each]
        self._scratch_floats = max(program.scratch_floats for program in programs)
        self._team: Team | None = None
        # Multiplications for a token, against those for each position that it attends to.
        self.attention_parity = spec.weights_per_token / (sum(3 * a.heads * a.head_size for a in spec.attentions) or 3)

    def _step(self, check_cancelled: Callable[[], None] = lambda: None) -> Step:
        weights, built = self._weights, self._built  # another thread may rebind at any moment
        if weights is None:
            raise TeamStoppedError
        if built is None or built[0] is not weights:
            cache = self._cache = self._cache or Cache(self._spec, self._limits, self._options.fused_cache_dtype)
            step = build_step(self._spec, weights, cache, self._limits, self._num_threads, check_cancelled)
            self._built = built = weights, step
        return built[1]

    def _wake_draft(self, check_cancelled: Callable[[], None] = lambda: None) -> Drafter | None:
        if self._draft and self._drafter is None:
            self._drafter = Drafter(
                self._draft, self._spec.vocab_size, self._limits, self._num_threads, check_cancelled
            )
        return self._drafter

    def as_draft(self) -> DraftModel:
        assert self._weights is not None
        return DraftModel(self._spec, self._weights)

    def start(self, spawn: Spawn) -> None:
        self._team = Team(self._num_threads, self._scratch_floats)
        for member in range(1, self._num_threads):
            spawn(f"compute-{member}", partial(self._team.assist, member))

    async def execute(self, plan: Plan) -> Sequence[ChunkResult]:
        return self._execute(plan)

    def run_stage(self, plan: Plan, incoming: Tensor | None) -> tuple[Sequence[ChunkResult], Tensor | None]:
        step, rows = self._step(), sum(len(chunk.token_ids) for chunk in plan)
        if incoming is not None:
            step.residual[:rows] = incoming.numpy()
        results = self._execute(plan)
        return (results, None) if self.gives is None else ([], as_torch(step.residual[:rows].copy(), "float32"))

    def _execute(self, plan: Plan) -> Sequence[ChunkResult]:
        if self._team is None:
            raise TeamStoppedError
        step, drafter = self._step(), self._wake_draft()
        plan, drafts, drafted = drafter.prepare(plan) if drafter else (plan, None, {})
        packed = PackedPlan(plan, self._shape, drafted)
        work = [(drafter.program, forward) for forward in drafts.forwards] if drafter and drafts else []
        self._team.run_each(work + [(step.program, forward) for forward in packed.forwards])
        sums, start = [], packed.first_pooled_row
        for chunk in plan:
            if chunk.pooled_rows:
                sums.append(step.hidden[start : (start := start + chunk.pooled_rows)].sum(0, np.float64))
        return packed.results(step.logits, sums)

    def pack_adapter(self, factors: Factors) -> PackedAdapter:
        return PackedAdapter([p and (p[0].numpy(), p[1].numpy()) for p in by_slot(self._spec, factors)])

    def unpack_adapter(self, packed: object) -> Factors | None:
        """None if it is another runner's."""
        if not isinstance(packed, PackedAdapter):
            return None
        modules, factors = packed.modules(), {}
        for linear in self._spec.linears:
            if all(pairs := [next(modules) for _ in linear.slices]):
                up = np.concatenate([pair[1][:size] for pair, size in zip(pairs, linear.slices, strict=True)])
                factors[linear.name] = (
                    as_torch(pairs[0][0][:, : linear.inputs].copy(), "float32"),
                    as_torch(up, "float32"),
                )
        return factors

    def sleep(self) -> None:
        if built := self._built:
            built[1].program.release()
        if drafter := self._drafter:
            drafter.program.release()
        self._built = self._cache = self._drafter = None

    def rebind(self, source: Source, check_cancelled: Callable[[], None]) -> None:
        from ..packed.admission import readmit  # these import torch and transformers
        from ..packed.reading import read_weights

        spec = readmit(source, self._spec, self.name)
        if (earlier := self._weights) is None:  # closed
            return
        weights = read_weights(source, spec, self._options, check_cancelled, HostMatrices(), earlier)
        if self._weights is not None:
            self._weights, self._built = weights, None

    def interrupt(self) -> None:
        if team := self._team:
            team.stop()

    def close(self) -> None:
        self.interrupt()
        self.sleep()
        self._weights = self._team = self._draft = None
