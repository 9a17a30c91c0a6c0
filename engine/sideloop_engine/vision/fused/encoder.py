"""Running an image's tiles through a packed tower."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from sideloop_kernels.cpu.program import Program
from sideloop_kernels.cpu.team import Team

from ...runners import compiling
from ...runners.base import Spawn
from ..families import Inputs
from .forward import TilePass
from .weights import Array, TowerWeights


class FusedEncoder:
    """It has a team of its own, so that the language model's steps go on meanwhile."""

    def __init__(self, weights: TowerWeights, threads: int, check_cancelled: Callable[[], None]) -> None:
        self._weights, self._threads = weights, threads
        phases = [phase for stage in TilePass(weights, threads).stages for phase in stage]
        compiling.compile_kernels(check_cancelled, (phase.kernel for phase in phases))
        self._scratch_floats = max(phase.scratch_floats for phase in phases)

    @contextlib.contextmanager
    def started(self, spawn: Spawn) -> Iterator[None]:
        self._team = team = Team(self._threads, self._scratch_floats)
        try:
            for member in range(1, self._threads):
                spawn(f"vision-{member}", partial(team.assist, member))
            yield
        finally:
            team.stop()

    def encode(self, inputs: Inputs, between_layers: Callable[[], None]) -> Array:
        # For this image alone, so that an idle tower holds no activations.
        work = TilePass(self._weights, self._threads)
        programs, rows = [Program(stage) for stage in work.stages], []
        for tile in inputs["pixel_values"][0].cpu().numpy():
            work.patches[:] = self._weights.grid.cut(tile)
            for program in programs:
                between_layers()
                self._team.run(program, work.forward)
            rows.append(work.embeddings.copy())
        return np.concatenate(rows)
