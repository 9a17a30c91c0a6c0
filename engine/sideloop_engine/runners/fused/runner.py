"""Running plans through the compiled program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sideloop_kernels.cpu.lora import PackedAdapter
from sideloop_kernels.cpu.team import Team, TeamStoppedError

from ...errors import LoadError
from ...families.spec import ModelSpec, count_weights, difference
from ...modules.source import Source
from ...protocol.adapter import Factors
from ...protocol.options import LoadOptions
from ...protocol.plan import ChunkResult, Plan
from ...scheduling.scheduler import SchedulerConfig
from ...system import hardware
from ..base import RunnerDefaults, Spawn
from .admission import admit
from .forward import Step, StepBuilder, adapter_slots, allocate_cache, heads_of
from .passes import PackedPlan
from .weights import PackedWeights, read_weights

_TASKS_PER_THREAD = 12  # of attention, for them to end together


class FusedRunner(RunnerDefaults):
    name, device, depth = "fused", "cpu", 1
    shares_weights, embeds = False, True

    def __init__(self, spec: ModelSpec, weights: PackedWeights, limits: SchedulerConfig, options: LoadOptions) -> None:
        self._spec, self._limits, self._options = spec, limits, options
        self._num_threads = options.num_threads or hardware.default_threads()
        self.adaptable = {linear.name: (linear.inputs, linear.outputs) for linear in spec.linears}
        self.weight_bytes, heads = weights.num_bytes, list(map(heads_of, spec.attentions))
        self._rows_per_span = min(each.rows_per_span for each in heads)
        self._enough_spans = -(-_TASKS_PER_THREAD * (self._num_threads - 1) // min(each.kv_count for each in heads))
        row = torch.empty(spec.hidden_size, dtype=torch.float32, device="cpu")
        self.takes, self.gives = None if spec.stage.is_first else row, None if spec.stage.is_last else row
        self._weights: PackedWeights | None = weights
        self._cache: NDArray[np.float32] | None = None
        self._built: tuple[PackedWeights, Step] | None = None
        self._scratch_floats = self._step().program.scratch_floats
        self._team: Team | None = None
        # Multiplications for a token, against those for each position that it attends to.
        self.attention_parity = count_weights(spec.linears) / sum(3 * each.count * each.size for each in heads)

    def _step(self) -> Step:
        weights, built = self._weights, self._built  # another thread may rebind at any moment
        if weights is None:
            raise TeamStoppedError
        if built is None or built[0] is not weights:
            if self._cache is None:
                self._cache = allocate_cache(self._spec, self._limits)
            step = StepBuilder(self._spec, weights, self._cache, self._limits, self._num_threads).build()
            self._built = built = weights, step
        return built[1]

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
        if self.gives is None:
            return results, None
        # The same float32 sum that the next block's norm would have made.
        return [], torch.from_numpy(step.residual[:rows] + step.delta[:rows] * np.float32(step.delta_scale))

    def _execute(self, plan: Plan) -> Sequence[ChunkResult]:
        if self._team is None:
            raise TeamStoppedError
        packed = PackedPlan(plan, self._limits.block_size, self._rows_per_span, self._enough_spans)
        step = self._step()
        self._team.run(step.program, *packed.forwards)
        sums, start = [], packed.first_pooled_row
        for chunk in plan:
            if chunk.pooled_rows:
                sums.append(step.hidden[start : (start := start + chunk.pooled_rows)].sum(0, np.float64))
        return packed.results(step.logits, sums)

    def pack_adapter(self, factors: Factors) -> PackedAdapter:
        pairs = [(factors.get(name), rows) for name, rows in adapter_slots(self._spec)]
        return PackedAdapter([(p[0].numpy(), p[1][r.start : r.stop].numpy()) if p else None for p, r in pairs])

    def sleep(self) -> None:
        if built := self._built:
            built[1].program.release()
        self._built = self._cache = None

    def rebind(self, source: Source, check_cancelled: Callable[[], None]) -> None:
        spec = admit(source)
        if spec != self._spec:
            change = difference(self._spec, spec)
            raise LoadError(f"The new weights are of another model: {change}. Call sideloop.load for a new handle.")
        if (earlier := self._weights) is None:  # closed
            return
        weights = read_weights(source, spec, self._options, check_cancelled, earlier)
        if self._weights is not None:
            self._weights, self._built = weights, None

    def interrupt(self) -> None:
        if team := self._team:
            team.stop()

    def close(self) -> None:
        self.interrupt()
        self.sleep()
        self._weights = self._team = None
