"""Who gets through a pipeline's gates, and what travels between its stages. All within this process, on loopback."""

import contextlib
import math
import os
import pickle
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import sideloop
from sideloop_engine.pipeline import handshake, neighbours, wire
from sideloop_engine.protocol.stage import Stage
from support import DEADLINE, eventually, in_threads

SECRET = "the pipeline's own sécret"


class Doorman:
    """Keeps a gate open on a thread, and records the hello of each caller that it admits."""

    def __init__(self):
        self.gate = handshake.Gate("127.0.0.1", 0, handshake.DRIVER, SECRET)
        self.address, self.admitted, self.closing = f"127.0.0.1:{self.gate.port}", [], threading.Event()

    def run(self):
        with contextlib.closing(self.gate):
            while not self.closing.is_set():
                if admitted := self.gate.admit(0.01):
                    admitted[0].close()
                    self.admitted.append(admitted[1])

    def call(self):
        return socket.create_connection(("127.0.0.1", self.gate.port), DEADLINE)

    def admits_a_worker_and_nobody_else(self):
        handshake.connect(self.address, handshake.DRIVER, SECRET, DEADLINE, {"stage": 7}).close()
        eventually(lambda: self.admitted)
        return [hello["stage"] for hello in self.admitted] == [7]


@pytest.fixture
def doorman():
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit((doorman := Doorman()).run)
        yield doorman
        doorman.closing.set()
        running.result()


@contextlib.contextmanager
def answered_by(answer):
    """The address of a listener that hands its first caller to `answer`."""

    def serve():
        with listener.accept()[0] as connection, contextlib.suppress(OSError):
            answer(connection)

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        serving = pool.submit(serve)
        yield f"127.0.0.1:{listener.getsockname()[1]}"
        serving.result()


def ask(connection, message):
    connection.sendall(wire.frame(message))
    return wire.receive(connection, math.inf)


def hello(**changes):
    return {"kind": "hello", "protocol": wire.PROTOCOL, "challenge": bytes(32)} | changes


@pytest.mark.parametrize(("name", "secret"), [(handshake.DRIVER, SECRET.upper()), ("stage 1", SECRET)])
def test_a_wrong_secret_or_a_proof_for_another_gate_is_refused(doorman, name, secret):
    with pytest.raises(sideloop.LoadError, match="the secret is wrong"):
        handshake.connect(doorman.address, name, secret, DEADLINE)
    assert doorman.admits_a_worker_and_nobody_else()


def test_a_worker_of_another_release_is_told_so(doorman):
    with doorman.call() as caller:
        assert "another release" in ask(caller, {"kind": "hello", "protocol": 4, "token": None})["reason"]


def test_junk_is_hung_up_on(doorman, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    texts = [pickle.dumps(MakesAFolder()), b"[]", b'"kind"', b"[" * 4000, b'{"kind": {"$bytes": 1}}', b"\xff"]
    junk = [b"GET / HTTP/1.1\r\n\r\n", *(wire._SIZES.pack(len(text), 0) + text for text in texts)]
    junk += [wire.frame(hello(challenge=value)) for value in (None, 2**40, "text", [1])]
    for content in junk:
        with doorman.call() as caller:
            caller.sendall(content)
            assert caller.recv(1) == b""
    for proof in ({"kind": "proof"}, {"kind": "proof", "proof": "é"}, hello()):
        with doorman.call() as caller, pytest.raises(ConnectionError):
            assert ask(caller, hello())["kind"] == "challenge"
            ask(caller, proof)
    assert doorman.admits_a_worker_and_nobody_else()
    assert not (tmp_path / "ran").exists()


def test_callers_that_stall_hold_up_nobody_and_only_so_many_are_kept(doorman):
    with contextlib.ExitStack() as stack:
        callers = [stack.enter_context(doorman.call()) for _ in range(100)]
        callers[-1].sendall(wire.frame(hello())[:20])
        ask(callers[-2], hello())
        assert doorman.admits_a_worker_and_nobody_else()
        assert all(caller.recv(1) == b"" for caller in callers[: -handshake._MOST_CALLERS])


def test_the_secret_is_never_sent_and_a_recorded_proof_is_of_no_use(doorman):
    said, answered = [], []

    def record(worker):
        with doorman.call() as gate:
            for _ in range(2):
                said.append(wire.receive(worker, math.inf))
                answered.append(ask(gate, said[-1]))
                worker.sendall(wire.frame(answered[-1]))

    with answered_by(record) as address:
        handshake.connect(address, handshake.DRIVER, SECRET, 0).close()
    assert b"own s" not in b"".join(map(wire.frame, said + answered))
    with doorman.call() as caller:
        assert [ask(caller, message)["kind"] for message in said] == ["challenge", "refused"]

    def play_back(worker):
        for message in answered:
            wire.receive(worker, math.inf)
            worker.sendall(wire.frame(message))

    with answered_by(play_back) as address, pytest.raises(sideloop.LoadError, match="does not know the secret"):
        sideloop.run_worker(address, secret=SECRET)


def echo_the_proof(worker):
    wire.receive(worker, math.inf)
    worker.sendall(wire.frame(ask(worker, {"kind": "challenge", "challenge": bytes(32)})))


def give_an_order(worker):
    wire.receive(worker, math.inf)
    worker.sendall(wire.frame({"kind": "load", "model": "any"}))


def dribble(worker):
    worker.sendall(wire._SIZES.pack(4000, 0))
    while True:
        worker.sendall(b" ")
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("driver", "message"),
    [(echo_the_proof, "does not know the secret"), (give_an_order, "not that of a pipeline"), (dribble, "timed out")],
)
def test_a_worker_takes_no_orders_from_a_false_driver(driver, message, monkeypatch):
    if driver is dribble:
        monkeypatch.setattr(handshake, "_ANSWER_SECONDS", 0.3)
    with answered_by(driver) as address, pytest.raises(sideloop.LoadError, match=message):
        sideloop.run_worker(address, secret=SECRET, wait=0)


def test_a_short_secret_is_refused_on_both_sides(tiny_folder, monkeypatch):
    monkeypatch.setenv(handshake.SECRET_VARIABLE, "hunter2")
    message = f"{handshake.SECRET_VARIABLE} must be text of at least 16 characters"
    with pytest.raises(sideloop.LoadError, match=message):
        sideloop.run_worker("127.0.0.1:1")
    with pytest.raises(sideloop.LoadError, match=message):
        sideloop.load(tiny_folder, pipeline_parallel_size=2, pipeline_address="127.0.0.1:1")


def linked_stages(count):
    """Each stage's sockets. A caller without the secret has come to each gate first."""
    gates = [neighbours.open_gate("127.0.0.1", Stage(number, count), SECRET) for number in range(count)]
    addresses = [*(f"127.0.0.1:{gate.port}" for gate in gates[1:]), None]
    with contextlib.ExitStack() as stack:
        for gate in gates[1:]:
            stranger = stack.enter_context(socket.create_connection(("127.0.0.1", gate.port)))
            stranger.sendall(wire.frame(hello()))
        return in_threads(lambda n: neighbours.link_up(gates[n], addresses[n], Stage(n, count), SECRET), range(count))


def test_activations_travel_before_they_are_asked_for_and_a_closed_link_raises():
    sockets = linked_stages(2)
    first, last = map(neighbours.SocketNeighbours, sockets)
    sent = [torch.rand(2048, 1024), torch.rand(4, 3).bfloat16().T]
    for tensor in sent:
        first.send(tensor)
    eventually(lambda: last._arrived.qsize() == len(sent))
    torch.testing.assert_close([last.receive(list(x.shape), x.dtype) for x in sent], sent, rtol=0, atol=0)
    sockets[0].after.shutdown(socket.SHUT_RDWR)
    first.send(sent[1])
    with pytest.raises(ConnectionError, match="stage before"):
        last.receive([3, 4], torch.bfloat16)


@pytest.mark.skipif(os.name == "nt", reason="torch has neither NCCL nor a HashStore there")
def test_a_process_group_starts_on_a_store_that_has_no_port():
    """gloo stands in for NCCL, which is made and called in the same way."""
    sockets, sent = linked_stages(3), torch.rand(3, 4)

    def stage(number):
        gloo, cpu = torch.distributed.ProcessGroupGloo, torch.device("cpu")
        return neighbours.GroupNeighbours(sockets[number], Stage(number, 3), gloo, cpu)

    first, middle, last = in_threads(stage, range(3))
    eventually(lambda: all(end.fileno() == -1 for pair in sockets for end in pair if end))  # the mirroring has ended
    first.send(sent)
    middle.send(middle.receive([3, 4], sent.dtype) * 2)
    assert torch.equal(last.receive([3, 4], sent.dtype), sent * 2)
