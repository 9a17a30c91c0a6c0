"""Each timed wait, with so little time that it runs out just as the wait starts."""

import socket
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import pytest

import sideloop
from sideloop._bridge.dispatcher import Dispatcher
from sideloop._bridge.threads import Thread
from sideloop._bridge.waiting import wait
from sideloop_engine.pipeline.links import Link, Links
from sideloop_engine.runners.eager import starvation
from sideloop_engine.system.latch import Latch, Listeners
from sideloop_engine.system.sleeper import Sleeper
from support import DEADLINE, ENDLESS, TESTS

TINY = [-1, 0, *(step * 1e-7 for step in range(1, 200))]


def assert_ends(each_time, times=TINY * 10):
    done = []
    thread = threading.Thread(target=lambda: done.extend(map(each_time, times)), daemon=True)
    thread.start()
    thread.join(DEADLINE)
    assert len(done) == len(times)


def test_a_sleeper():
    sleeper = Sleeper()
    assert_ends(sleeper.sleep)
    assert_ends(lambda seconds: (sleeper.wake(), sleeper.wake(), sleeper.sleep(seconds)), [float("inf")])


def test_the_blocking_wait():
    assert_ends(lambda seconds: wait(bool, [Listeners()], seconds))


def test_joining_a_thread():
    release = threading.Event()
    thread = Thread("test", release.wait)
    try:
        assert_ends(thread.join)
    finally:
        release.set()


def test_the_look_for_starvation(monkeypatch):
    def look(seconds):
        monkeypatch.setattr(starvation, "_NAP_SECONDS", seconds)
        starvation.Starvation()._kept_waiting()

    assert_ends(look)


def test_polling_a_pipelines_stages():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        assert_ends(Links([Link(ours, "a stage", None)])._poll, TINY)


class Box:
    def __init__(self):
        self.ending, self.request = Latch(), SimpleNamespace(id="a")


def test_the_dispatcher_loses_no_deadline():
    dispatcher = Dispatcher()
    Thread("dispatcher", dispatcher.run)

    def expire(seconds):
        box = Box()
        dispatcher.post(lambda: dispatcher._add_deadline(time.monotonic() + seconds, seconds, lambda: box))
        wait(box.ending.is_set, [box.ending.listeners])

    try:
        assert_ends(expire, TINY * 50)
    finally:
        dispatcher.stop()


def test_no_request_outlives_a_tiny_timeout(tiny):
    for seconds in (step * 4e-6 for step in range(500)):
        with pytest.raises(sideloop.RequestTimeoutError):
            tiny.stream([5], timeout=seconds, **ENDLESS).result(DEADLINE)


def test_a_test_that_hangs_under_xdist_has_its_stacks_in_the_report(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import threading\ndef stuck_here(): threading.Event().wait()\ndef test_it(): stuck_here()\n"
    )
    (tmp_path / "pytest.ini").touch()
    flags = ["-p", "hang_guard", "-n", "1", "--max-worker-restart", "0", "--timeout", "1", "-p", "no:cacheprovider"]
    command = [sys.executable, "-m", "pytest", *flags, tmp_path / "test_it.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE, cwd=TESTS)
    assert "line 2 in stuck_here" in done.stdout.partition("FAILURES")[2], done.stdout + done.stderr
