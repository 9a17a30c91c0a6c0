"""Running plans through the compiled program."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from sideloop_kernels.cpu.program import Program
from sideloop_kernels.cpu.team import Team, TeamStoppedError

from ... import hardware
from ...errors import LoadError
from ...model.source import Source
from ...options import LoadOptions
from ...plan import ChunkResult, Plan
from ...scheduler import SchedulerConfig
from ..base import Spawn
from .architecture import Architecture, describe_architecture
from .batch import PackedPlan
from .forward import allocate_cache, build_program
from .weights import Weights, read_weights


class FusedRunner:
    name, device = "fused", "cpu"
    shares_weights = False

    def __init__(
        self, model: Architecture, weights: Weights, limits: SchedulerConfig, context_length: int, options: LoadOptions
    ) -> None:
        self._model, self._limits, self._context_length, self._dtype = model, limits, context_length, options.dtype
        self._num_threads = options.num_threads or hardware.default_threads()
        self._weights: Weights | None = weights
        self._cache: NDArray[np.float32] | None = None
        self._built: tuple[Weights, Program] | None = None
        self._scratch_floats = self._program().scratch_floats
        self._team: Team | None = None
        # Multiplications for a token in a layer, against those for each position that it attends to.
        query_size = model.heads.count * model.heads.size
        linear_work = model.hidden_size * (model.heads.row_width + query_size + 3 * model.mlp_size)
        self.attention_parity = linear_work / (3 * query_size)

    def _program(self) -> Program:
        weights, built = self._weights, self._built  # another thread may rebind at any moment
        if weights is None:
            raise TeamStoppedError
        if built is None or built[0] is not weights:
            if self._cache is None:
                self._cache = allocate_cache(self._model, self._limits)
            program = build_program(
                self._model, weights, self._cache, self._limits, self._context_length, self._num_threads
            )
            self._built = built = weights, program
        return built[1]

    def start(self, spawn: Spawn) -> None:
        self._team = Team(self._num_threads, self._scratch_floats)
        for member in range(1, self._num_threads):
            spawn(f"compute-{member}", partial(self._team.assist, member))

    async def execute(self, plan: Plan) -> Sequence[ChunkResult]:
        if self._team is None:
            raise TeamStoppedError
        packed = PackedPlan(plan, self._limits.block_size, self._model.heads.rows_per_span)
        self._team.run(self._program(), packed.batch)
        return packed.draws.results()

    def abandon(self, sequence_id: int) -> None:
        pass

    def forget(self, sequence_id: int) -> None:
        pass

    def rest(self) -> None:
        pass

    def sleep(self) -> None:
        if built := self._built:
            built[1].release()
        self._built = self._cache = None

    def rebind(self, source: Source) -> None:
        model = describe_architecture(source)
        if difference := self._model.difference(model):
            raise LoadError(f"The new weights are of another model: {difference}. Call sideloop.load for a new handle.")
        weights = read_weights(source, model, self._dtype, lambda: None)
        if self._weights is not None:
            self._weights, self._built = weights, None

    def interrupt(self) -> None:
        if team := self._team:
            team.stop()

    def close(self) -> None:
        self.interrupt()
        self.sleep()
        self._weights = self._team = None
