"""Threads that run a program together, without the GIL.

One phase is open at a time, by a limit on a ticket counter. Any thread may claim a ticket, which names one task, and
whoever finishes a phase's last task opens the next. So only a thread that holds a task can delay the others.
Helpers stay in compiled code between steps, and need the GIL only after a rest.
"""

from __future__ import annotations

import ctypes
import sys
from array import array
from collections.abc import Sequence

from ..c_queue import SimpleQueue
from .jit import Native, helper
from .memory import lazy_floats
from .pointers import WORD_BYTES, Ints, as_ints, pack_records, read
from .program import ForwardPass, PhaseRecord, Program
from .sync import atomic_add, atomic_load, call, compare_and_swap, spin_hint

# Words of the shared board. Those that different threads write are a cache line or two apart.
_CLAIMED, _LIMIT, _FIRST_TICKET, _PHASE, _FORWARD = range(5)
_DONE = 16
_PROGRAM, _END_PROGRAM, _RUNS_ENDED = range(32, 35)
_STOPPED, _YIELD, _SLEEP, _NAP_LENGTH, _NAPS = range(48, 53)
_BOARD_WORDS = 64
_PASS_BYTES, _PHASE_BYTES = (WORD_BYTES * len(record._fields) for record in (ForwardPass, PhaseRecord))

# A waiting thread spins, then offers its core to others, then naps.
_SPINS, _YIELDS = 400, 400


@helper
def _pause(board: Ints, rounds: int) -> None:
    if rounds < _SPINS:
        spin_hint()
    elif rounds < _SPINS + _YIELDS:
        call(board[_YIELD], (0,))
    else:
        call(board[_SLEEP], (board[_NAP_LENGTH],))


@helper
def _run_task(phase: PhaseRecord, forward: int, task: int, scratch: int) -> None:
    first = task // phase.parts * phase.items_per_task
    end = min(first + phase.items_per_task, as_ints(forward)[phase.over])
    call(phase.kernel, (phase.arguments, forward, first, end, task % phase.parts, scratch))


@helper
def _open_next(board: Ints, address: int, scratch: int) -> None:
    """Open the first phase from this one on that has tasks to share, or end the run. No other thread is at work."""
    while board[_PROGRAM] < board[_END_PROGRAM] and not atomic_load(board + _STOPPED):
        program, forward = as_ints(board[_PROGRAM]), board[_FORWARD]
        address = address or program[0]
        if address == program[0] + program[1] * _PHASE_BYTES:
            board[_PROGRAM], board[_FORWARD], address = board[_PROGRAM] + 2 * WORD_BYTES, forward + _PASS_BYTES, 0
            continue
        phase = read(PhaseRecord, address, 0)
        tasks = (as_ints(forward)[phase.over] + phase.items_per_task - 1) // phase.items_per_task * phase.parts
        if tasks > 1:
            board[_PHASE], board[_FIRST_TICKET] = address, board[_LIMIT]
            atomic_add(board + _LIMIT, tasks)
            return
        if tasks:
            _run_task(phase, forward, 0, scratch)
        address += _PHASE_BYTES
    atomic_add(board + _RUNS_ENDED, 1)


@helper
def _take_task(board: Ints, scratch: int) -> bool:
    """Try to run one task of the open phase. False if none is left."""
    ticket = atomic_load(board + _CLAIMED)
    if ticket >= atomic_load(board + _LIMIT):
        return False
    if compare_and_swap(board + _CLAIMED, ticket, ticket + 1):
        # The phase cannot end before the ticket is done, so the board holds still until then.
        address, limit = board[_PHASE], board[_LIMIT]
        _run_task(read(PhaseRecord, address, 0), board[_FORWARD], ticket - board[_FIRST_TICKET], scratch)
        if atomic_add(board + _DONE, 1) + 1 == limit:
            _open_next(board, address + _PHASE_BYTES, scratch)
    return True


@Native
def lead_kernel(board_address: int, programs: int, passes: int, count: int, scratch: int) -> None:
    """For each pass, `programs` has the address of its phases and their number."""
    board, rounds = as_ints(board_address), 0
    board[_PROGRAM], board[_END_PROGRAM], board[_FORWARD] = programs, programs + 2 * WORD_BYTES * count, passes
    earlier_runs = board[_RUNS_ENDED]
    _open_next(board, 0, scratch)
    while atomic_load(board + _RUNS_ENDED) == earlier_runs:
        if _take_task(board, scratch):
            rounds = 0
        else:
            _pause(board, rounds)
            rounds += 1


@Native
def assist_kernel(board_address: int, scratch: int) -> None:
    board, rounds = as_ints(board_address), 0
    while rounds < _SPINS + _YIELDS + board[_NAPS] and not atomic_load(board + _STOPPED):
        if _take_task(board, scratch):
            rounds = 0
        else:
            _pause(board, rounds)
            rounds += 1


def _system_calls() -> array[int]:
    """The yield and sleep functions, a nap's length in the latter's unit, and the naps in about 40 ms."""
    if sys.platform == "win32":
        system = ctypes.WinDLL("kernel32")
        functions, naps = (system.SwitchToThread, system.Sleep), (1, 8)
    else:
        system = ctypes.CDLL(None)
        functions, naps = (system.sched_yield, system.usleep), (50, 400)
    return array("q", [*(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions), *naps])


class TeamStoppedError(RuntimeError):
    """The team was stopped before the program ended."""


class Team:
    """One thread calls `run`, and `size - 1` others each sit in `assist`. Any thread may call `stop`."""

    def __init__(self, size: int, scratch_floats: int) -> None:
        self._board = array("q", [0] * _BOARD_WORDS)
        self._board[_YIELD : _NAPS + 1] = _system_calls()
        self._scratch = [lazy_floats(scratch_floats) for _ in range(size)]
        self._leader_scratch = Ints.to(self._scratch[0])
        self._lead, self._assist = lead_kernel.releasing_gil(), assist_kernel.releasing_gil()
        self._alarms: dict[int, SimpleQueue[None]] = {member: SimpleQueue() for member in range(1, size)}
        self._resting = set(self._alarms)

    def assist(self, member: int) -> None:
        """Help with every run until `stop`. Members count from 1."""
        while True:
            self._alarms[member].get()
            if self._board[_STOPPED]:
                return
            self._assist(Ints.to(self._board), Ints.to(self._scratch[member]))
            self._resting.add(member)

    def run(self, program: Program, *passes: ForwardPass) -> None:
        """Run every phase over each pass in turn, giving up the GIL exactly once."""
        self.run_each([(program, forward) for forward in passes])

    def run_each(self, work: Sequence[tuple[Program, ForwardPass]]) -> None:
        """The same, with a program for each pass."""
        while self._resting:
            self._alarms[self._resting.pop()].put(None)
        programs = array(
            "q", [word for each, forward in work for word in (Ints.to(each.records), each.length_for(forward))]
        )
        passes = pack_records(*(forward for _, forward in work))
        self._lead(Ints.to(self._board), Ints.to(programs), Ints.to(passes), len(work), self._leader_scratch)
        if self._board[_STOPPED]:
            raise TeamStoppedError

    def stop(self) -> None:
        """End the current run at its next phase, and release the helpers for good."""
        self._board[_STOPPED] = 1
        for alarm in self._alarms.values():
            alarm.put(None)
