"""Running plans through the compiled program."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial

from sideloop_kernels.cpu import catalog
from sideloop_kernels.cpu.program import Program
from sideloop_kernels.cpu.team import Team, TeamStoppedError

from ... import hardware
from ...plan import ChunkResult, Plan
from ...scheduler import SchedulerConfig
from ..base import Spawn
from .architecture import Architecture
from .batch import PackedPlan
from .forward import build_program
from .weights import Weights

_MAX_DEFAULT_THREADS = 16  # memory bandwidth runs out well before this


def compile_kernels(check_cancelled: Callable[[], None]) -> None:
    if catalog.needs_compiling():
        notice = "sideloop: compiling CPU kernels for this machine. This happens once, and takes about 10 seconds."
        print(notice, file=sys.stderr, flush=True)
    catalog.build(check_cancelled)


class FusedRunner:
    name = "fused"

    def __init__(
        self,
        model: Architecture,
        weights: Weights,
        limits: SchedulerConfig,
        context_length: int,
        num_threads: int | None,
    ) -> None:
        self._num_threads = num_threads or min(hardware.usable_cores(), _MAX_DEFAULT_THREADS)
        self._program: Program | None = build_program(model, weights, limits, context_length, self._num_threads)
        self._team: Team | None = None
        self._block_size, self._rows_per_span = limits.block_size, model.heads.rows_per_span
        # Multiplications for a token in a layer, against those for each position that it attends to.
        query_size = model.heads.count * model.heads.size
        linear_work = model.hidden_size * (model.heads.row_width + query_size + 3 * model.mlp_size)
        self.attention_parity = linear_work / (3 * query_size)

    def start(self, spawn: Spawn) -> None:
        assert self._program is not None
        self._team = Team(self._num_threads, self._program.scratch_floats)
        for member in range(1, self._num_threads):
            spawn(f"compute-{member}", partial(self._team.assist, member))

    async def execute(self, plan: Plan) -> Sequence[ChunkResult]:
        if self._team is None or self._program is None:
            raise TeamStoppedError
        packed = PackedPlan(plan, self._block_size, self._rows_per_span)
        self._team.run(self._program, packed.batch)
        return packed.results()

    def interrupt(self) -> None:
        if team := self._team:
            team.stop()

    def close(self) -> None:
        self.interrupt()
        if self._program is not None:
            self._program.release()
        self._program = self._team = None
