"""A step as data: a fixed list of phases, and the forward pass that they run over.

A phase applies one kernel to every item of one kind (rows, spans, samples and so on). It is cut into tasks of
`items_per_task` items by `parts` parts, which run in any order on any thread. Every kernel has the signature

    kernel(arguments, forward, first_item, end_item, part, scratch)

where `arguments` is the address of its own record, and `scratch` that of the running thread's own memory.
"""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .jit import Native
from .pointers import Ints, pack_records

# The kinds of item, and their counts' places in a `ForwardPass`.
ROWS, SPANS, SAMPLES, KEPT_ROWS, ADAPTED_SPANS, SPLIT_SPANS, CARRIES, RUNS, TAPS, CHOICES, GROUPS = range(11)


class ForwardPass(NamedTuple):
    """The work of one pass through the model. A row is one token."""

    num_rows: int = 0
    num_spans: int = 0
    num_samples: int = 0
    num_kept_rows: int = 0
    num_adapted_spans: int = 0
    num_split_spans: int = 0
    num_carries: int = 0
    num_runs: int = 0
    num_taps: int = 0
    num_choices: int = 0  # this and the next are written during the pass, by each layer of experts
    num_groups: int = 0
    tokens: Ints = Ints(0)  # [rows]
    positions: Ints = Ints(0)  # [rows]
    blocks: Ints = Ints(0)  # [rows], the cache block that takes each row's key and value
    spans: int = 0  # the address of attention.Span records
    samples: int = 0  # the address of sampling.Sample records
    kept_rows: Ints = Ints(0)  # whose final hidden states are needed: the sampled ones first, and all different
    adapted_spans: int = 0  # the address of lora.AdaptedSpan records
    split_spans: int = 0  # the address of attention.SplitSpan records
    carries: int = 0  # the address of sampling.Carry records
    given: Ints = Ints(0)  # [rows] or none: the address of a row's embedding, or 0 to look its token up
    rope_positions: Ints = Ints(0)  # [rows, 3] or none: rotary positions on three axes, in place of `positions`
    axes: Ints = Ints(0)  # [frequencies] or none: the axis that each one follows, if not the first
    window_blocks: Ints = Ints(0)  # [rows] or none: as `blocks`, for the layers that keep only a window
    horizons: Ints = Ints(0)  # [rows]: the last position that each row attends to. Within an image it may lie ahead
    runs: int = 0  # the address of recurrent.Run records
    saves: Ints = Ints(0)  # [rows] or none: the slot that takes the state after each row, or -1
    taps: int = 0  # the address of taps.Tap records


class Group(NamedTuple):
    """Consecutive rows that all go through one expert."""

    expert: int
    first_row: int
    end_row: int


@dataclass(frozen=True)
class Phase:
    kernel: Native
    arguments: Any  # a named tuple
    over: int
    items_per_task: int
    parts: int = 1
    scratch_floats: int = 0
    remembers: bool = False  # it writes what later passes read: a cache or a state

    def packed_arguments(self) -> array[int]:
        """The arguments as the kernel reads them: each NumPy array becomes its address."""
        fields = [field.ctypes.data if isinstance(field, np.ndarray) else field for field in self.arguments]
        return pack_records(self.arguments._make(fields))

    def run_now(self, count: int) -> None:
        """On this thread, over so many rows, for a kernel that reads nothing else of a forward pass."""
        arguments, scratch = self.packed_arguments(), np.empty(self.scratch_floats, np.float32)
        forward = pack_records(ForwardPass(num_rows=count))
        self.kernel.releasing_gil()(Ints.to(arguments), Ints.to(forward), 0, count, 0, Ints.to(scratch))


class PhaseRecord(NamedTuple):
    kernel: int
    arguments: int
    over: int
    items_per_task: int
    parts: int


class Program:
    """Phases in the form that a team runs. It keeps alive every array that their arguments name."""

    def __init__(self, phases: Sequence[Phase], *, ends_early: bool = False) -> None:
        """With `ends_early`, a pass of which no output is wanted stops after the last phase that remembers."""
        self.phases = tuple(phases)
        self._fewest = max((i + 1 for i, phase in enumerate(phases) if phase.remembers or not ends_early), default=0)
        self.scratch_floats = max(phase.scratch_floats for phase in phases)
        self._arguments = [phase.packed_arguments() for phase in phases]
        self.records = pack_records(
            *(
                PhaseRecord(phase.kernel.address, Ints.to(arguments), phase.over, phase.items_per_task, phase.parts)
                for phase, arguments in zip(phases, self._arguments, strict=True)
            )
        )

    def length_for(self, forward: ForwardPass) -> int:
        return len(self.phases) if forward.num_kept_rows or forward.num_taps else min(self._fewest, len(self.phases))

    def release(self) -> None:
        """Become the empty program and let go of the arrays, even if a stored traceback still holds this object."""
        self.phases = ()


def phase_arguments(record: type[Any], **fields: Any) -> tuple[Any, ...]:
    """Fill a kernel's record, with NumPy arrays standing for its pointers."""
    return record(**fields)  # type: ignore[no-any-return]


def stride_of(rows: NDArray[np.float32]) -> int:
    """In floats, from one row to the next. They may be some columns of a wider array."""
    return rows.strides[0] // 4
