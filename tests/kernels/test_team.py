"""Threads that share a program's tasks."""

import ctypes
import threading
from dataclasses import replace
from types import SimpleNamespace
from typing import NamedTuple

import pytest

from sideloop_kernels.cpu.program import ROWS, SPANS, ForwardPass, Phase, Program
from sideloop_kernels.cpu.team import _DONE, Team, TeamStoppedError
from support import eventually


class Number(NamedTuple):
    value: int


def program_of(task, *sizes):
    """Each phase has one of the numbers of parts, and calls task(phase, part) for each row."""

    @ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 6)
    def kernel(arguments, forward, first, end, part, scratch):
        task(ctypes.c_int64.from_address(arguments).value, part)

    native = SimpleNamespace(address=ctypes.cast(kernel, ctypes.c_void_p).value, keeps=kernel)
    return Program([Phase(native, Number(i), ROWS if parts else SPANS, 1, parts or 1) for i, parts in enumerate(sizes)])


@pytest.fixture
def team():
    team = Team(4, 0)
    helpers = [threading.Thread(target=team.assist, args=(member,)) for member in (1, 2, 3)]
    for helper in helpers:
        helper.start()
    yield team
    team.stop()
    for helper in helpers:
        helper.join()


def test_each_task_runs_once_and_after_every_task_of_earlier_phases(team):
    sizes, done = (1, 7, 0, 2, 1, 1, 30, 0), []
    program = program_of(lambda *task: done.append(task), *sizes)
    tasks = [(phase, part) for phase, parts in enumerate(sizes) for part in range(parts)]
    for _ in range(20):
        done.clear()
        team.run(program, ForwardPass(num_rows=1), ForwardPass(), ForwardPass(num_rows=1))
        assert [phase for phase, _ in done] == [phase for phase, _ in tasks] * 2
        assert sorted(done) == sorted(tasks * 2)


def test_a_helper_that_ends_a_phase_opens_the_next(team):
    leader, is_with_a_helper, threads = threading.get_ident(), threading.Lock(), []

    def task(phase, part):
        if phase:
            threads.append(threading.get_ident())
        elif threading.get_ident() != leader and is_with_a_helper.acquire(blocking=False):
            threads.append(threading.get_ident())
            eventually(lambda: team._board[_DONE] == 1)
        else:
            eventually(is_with_a_helper.locked)

    team.run(program_of(task, 2, 1), ForwardPass(num_rows=1))
    assert threads[0] == threads[1] != leader


def test_a_pass_with_no_output_ends_after_the_last_phase_that_remembers(team):
    done = []
    phases = program_of(lambda phase, part: done.append(phase), 1, 1, 1, 1).phases
    program = Program([replace(phase, remembers=i in (0, 2)) for i, phase in enumerate(phases)], ends_early=True)
    team.run(program, ForwardPass(1), ForwardPass(1, num_kept_rows=1), ForwardPass(1, num_taps=1))
    assert done == [0, 1, 2] + [0, 1, 2, 3] * 2


def test_a_stop_ends_the_run_with_its_phase(team):
    done = []
    with pytest.raises(TeamStoppedError):
        team.run(program_of(lambda *task: (done.append(task), team.stop()), 5, 5), ForwardPass(num_rows=1))
    assert sorted(done) == [(0, part) for part in range(5)]
