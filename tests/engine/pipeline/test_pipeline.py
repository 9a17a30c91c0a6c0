"""Stages in real worker processes. Each takes seconds to start, so a test asks a lot of one pipeline."""

import concurrent.futures
import contextlib
import os
import re
import secrets
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
import time

import numpy as np
import psutil
import pytest
import torch

import sideloop
import sweep
from sideloop_engine.pipeline.handshake import SECRET_VARIABLE
from sideloop_engine.protocol.options import parse_address
from sideloop_engine.protocol.stage import Stage
from sideloop_engine.system.progress import watched
from support import (
    DEADLINE,
    ENDLESS,
    SMOL,
    eventually,
    inject,
    is_idle,
    random_tokens,
    refused,
    run_python,
    runner_of,
    serving,
    slow,
)
from tiny import save_model
from tiny_lora import adapt
from tiny_tools import Pet

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
SCORED = {"max_tokens": 12, "ignore_eos": True, "logprobs": 20}
WINDOWED = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 3}
CLI = [sys.executable, "-m", "sideloop_apps"]


def workers_of(handle):
    return [psutil.Process(link.local.process.pid) for link in runner_of(handle)._links.links if link.local]


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def assert_same(staged, whole, exact):
    assert [c.token_ids for c in staged.outputs] == [c.token_ids for c in whole.outputs]
    for ours, theirs in zip(
        *([*(o.prompt_logprobs or [0])[1:], *(o.logprobs or ())] for o in (staged, whole)), strict=True
    ):
        expected = {token: entry.logprob for token, entry in theirs.items()}
        assert {t: entry.logprob for t, entry in ours.items()} == (
            expected if exact else pytest.approx(expected, abs=1e-3)
        )


@pytest.mark.parametrize(
    ("family", "settings", "stages", "name"),
    [
        ("qwen2", {"tie_word_embeddings": True, **WINDOWED}, 3, "fused"),
        slow("qwen2", {}, 2, "fused"),
        slow("qwen2", {}, 2, "paged"),
        slow("qwen2", {}, 3, "paged"),
        slow("gemma2", {"head_dim": 16, "sliding_window": 8}, 2, "paged"),  # scales its embeddings, which are tied
        slow("gemma2", {"head_dim": 16, "sliding_window": 8}, 3, "paged"),
    ],
    ids=lambda value: "" if isinstance(value, dict) else str(value),
)  # fmt: skip
def test_every_feature_gives_what_one_stage_gives(family, settings, stages, name, tmp_path, load):
    folder, exact = save_model(tmp_path, family, num_hidden_layers=5, **settings), name == "fused"
    whole = load(folder, runner=name)
    staged = load(
        folder, runner=name, pipeline_parallel_size=stages, max_num_seqs=4, max_num_batched_tokens=24, max_loras=1
    )
    adapt(folder, tmp_path / "all"), adapt(folder, tmp_path / "one", target_modules=["q_proj"], layers_to_transform=4)
    requests = [
        SCORED,
        SCORED | {"n": 3, "seed": 1, "top_p": 0.9, "frequency_penalty": 0.5, "logit_bias": {7: -float("inf")}},
        SCORED | {"prompt_logprobs": 3, "lora": tmp_path / "all"},
        SCORED | {"max_tokens": 40, "allowed_token_ids": [20, 21]},  # it repeats itself, so guesses are tried
        {"json_schema": Pet, "logprobs": 1, "lora": tmp_path / "all"},
        SCORED | {"logits_processors": [lambda ids, logits: -logits], "min_tokens": 3},
    ]
    prompts = [random_tokens(33) + random_tokens(9 * i, i) for i in range(len(requests))]
    futures = [staged.submit(prompt, **each) for prompt, each in zip(prompts, requests, strict=True)]
    with staged.stream([5], logprobs=1, priority=1, **ENDLESS) as preempted:
        eventually(lambda: len(preempted.snapshot().token_ids) > 2)
        urgent = staged.generate([5], n=4, seed=0, max_tokens=3)  # takes every seat
        count = len(preempted.snapshot().token_ids) + 3
        eventually(lambda: len(preempted.snapshot().token_ids) > count)
    cancelled = preempted.result()
    assert_same(cancelled, whole.generate([5], logprobs=1, ignore_eos=True, max_tokens=len(cancelled.token_ids)), exact)
    assert_same(urgent, whole.generate([5], n=4, seed=0, max_tokens=3), exact)
    for future, prompt, each in zip(futures, prompts, requests, strict=True):
        assert_same(future.result(), whole.generate(prompt, **each), exact)
    assert staged.generate(prompts[0], max_tokens=1).num_cached_tokens == 32

    eventually(lambda: is_idle(staged))
    staged.sleep()
    assert_same(*(h.generate(prompts[0], lora=tmp_path / "one", **SCORED) for h in (staged, whole)), exact)
    assert staged.classify("Hi", ["a", "dog"]).probs == pytest.approx(
        whole.classify("Hi", ["a", "dog"]).probs, abs=1e-3
    )
    np.testing.assert_allclose(staged.embed(prompts), whole.embed(prompts), atol=1e-4)
    with pytest.raises(sideloop.LoadError, match="pipeline lacks update_weights"):
        staged.update_weights({"model.norm.weight": torch.ones(48)})

    reports, single = runner_of(staged).stages, runner_of(whole)
    assert sorted(path for report in reports for path in report["adaptable"]) == sorted(single.adaptable)
    assert max(report["weight_bytes"] for report in reports) < 0.7 * single.weight_bytes
    workers = workers_of(staged)
    connections = [connection for worker in workers for connection in worker.net_connections()]
    assert {(c.laddr.ip, c.status) for c in connections} == {("127.0.0.1", psutil.CONN_ESTABLISHED)}  # none listens
    assert not torch.distributed.is_initialized()
    staged.close()
    assert all(map(is_gone, workers))


@posix
@pytest.mark.parametrize(("name", "stages"), [("fused", 2), ("fused", 3), ("paged", 2), ("paged", 3)])
@pytest.mark.slow
def test_smollm_with_plans_in_flight_and_then_a_killed_worker(smol, load, name, stages):
    staged, in_flight = load(SMOL, runner=name, pipeline_parallel_size=stages), []
    first = runner_of(staged)._links.links[0]
    last = runner_of(staged)._links.links[-1]
    inject(staged, lambda plan: in_flight.append(first.num_asked - last.num_answered + 1))
    prompts = [f"Tell me about the number {count}." for count in range(6)]
    for future, prompt in [(staged.submit(prompt, **SCORED), prompt) for prompt in prompts]:
        assert_same(future.result(), smol.generate(prompt, **SCORED), name == "fused")
    assert stages <= max(in_flight) <= stages + 1

    workers, waiters = workers_of(staged), [staged.submit(prompt, **ENDLESS) for prompt in prompts]
    eventually(lambda: staged.stats().running)
    workers[victim := stages - 2].kill()
    assert not concurrent.futures.wait(waiters, DEADLINE).not_done
    for call in (*(waiter.result for waiter in waiters), lambda: staged.stream("Hi")):
        with pytest.raises(sideloop.EngineError, match=rf"stage {victim} \(process \d+\) was killed"):
            call()
    eventually(lambda: all(map(is_gone, workers)))


def lie_still(workers):
    """Whether no thread of theirs wakes for two seconds."""

    def wakes():
        return sum(sum(psutil.Process(t.id).num_ctx_switches()) for w in workers for t in w.threads())

    with contextlib.suppress(psutil.NoSuchProcess):  # a thread has just ended
        before = wakes()
        time.sleep(2)
        return wakes() == before


@pytest.mark.skipif(sys.platform != "linux", reason="counts each thread's context switches")
@pytest.mark.slow
def test_an_idle_pipeline_lies_still_and_does_not_time_out_and_a_frozen_worker_does(tiny, tiny_folder, load):
    staged = load(tiny_folder, pipeline_parallel_size=2, stage_timeout=2)
    workers = workers_of(staged)
    for _ in range(2):  # before any request, and after one
        eventually(lambda: lie_still(workers))
        assert staged.generate("Hi", max_tokens=9).text == tiny.generate("Hi", max_tokens=9).text
    with staged.stream("Hi", **ENDLESS) as stream:
        next(stream)
        workers[1].suspend()
        with pytest.raises(sideloop.EngineError, match=r"stage 1 .* frozen.* 2 seconds"):
            stream.result()
    eventually(lambda: all(map(is_gone, workers)))


@posix
@pytest.mark.slow
def test_a_stage_that_froze_while_idle_is_named(tiny_folder, load):
    staged = load(tiny_folder, pipeline_parallel_size=2, stage_timeout=2)
    assert staged.generate("Hi", max_tokens=3).finished
    workers_of(staged)[1].suspend()
    with pytest.raises(sideloop.EngineError, match=r"stage 1 .* frozen"):
        staged.generate("Hi")


@posix
@pytest.mark.slow
def test_a_script_needs_no_guard_keeps_its_own_group_and_leaves_no_worker_behind(tiny_folder, tmp_path):
    script = tmp_path / "unguarded.py"
    script.write_text(
        textwrap.dedent(f"""
        import os, signal, time, psutil, sideloop, torch, torch.distributed as dist
        dist.init_process_group("gloo", init_method="file://{tmp_path}/store", rank=0, world_size=1)
        handle = sideloop.load({str(tiny_folder)!r}, pipeline_parallel_size=2)
        workers = [child.pid for child in psutil.Process().children()]
        try:
            os.killpg(0, signal.SIGINT)  # as Ctrl-C and Jupyter do
            time.sleep(60)
        except KeyboardInterrupt:
            dist.all_reduce(torch.ones(1))
        assert handle.generate("Hi", max_tokens=3).finished and dist.get_world_size() == 1
        if not os.fork():  # a child that outlives the driver must not keep the workers alive
            try:
                handle.generate("Hi")
            except sideloop.EngineError as error:
                print("workers", *workers, "child", os.getpid(), error, flush=True)
            time.sleep(300)
        time.sleep(300)
    """)
    )
    ready = r"workers (\d+) (\d+) child (\d+) .*after the fork"
    with serving([sys.executable, script], ready, tmp_path / "log", start_new_session=True) as (driver, match):
        *workers, child = (psutil.Process(int(pid)) for pid in match.groups())
        try:
            workers[0].suspend()
            driver.send_signal(signal.SIGKILL)
            eventually(lambda: all(map(is_gone, workers)))
        finally:
            child.kill()


@pytest.mark.slow
def test_a_worker_that_cannot_start_is_named(tiny_folder, folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONHASHSEED", "nonsense")
        with pytest.raises(sideloop.EngineError, match=r"stage \d could not start: it exited with status 1"):
            sideloop.load(tiny_folder, pipeline_parallel_size=2)
    refused(r"stage \d .*native runner.*lacks pipeline", folder, pipeline_parallel_size=2, runner="native")
    assert not [child for child in psutil.Process().children() if "pipeline.worker" in " ".join(child.cmdline())]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pipeline_parallel_size": 3}, "3, and the model has only 2 layers"),
        ({"pipeline_parallel_size": 2, "device": "cuda:98"}, "needs 2 GPUs"),
        ({"pipeline_parallel_size": 0}, "at least 1"),
        ({"tensor_parallel_size": 2}, "tensor_parallel_size.*pipeline_parallel_size"),
        ({"pipeline_address": "127.0.0.1:1"}, "pipeline_parallel_size above 1"),
        ({"pipeline_parallel_size": 2, "pipeline_address": "29600"}, "HOST:PORT"),
        ({"pipeline_parallel_size": 2, "local_stages": 1}, "needs a pipeline_address"),
    ],
    ids=str,
)
def test_what_cannot_be_done_is_refused_at_once(tiny_folder, options, message):
    refused(message, tiny_folder, **options)


def test_a_live_model_is_refused(tiny_folder):
    refused("Hub name or a folder", sweep.build("llama"), tokenizer=tiny_folder, pipeline_parallel_size=2)


@pytest.mark.parametrize(
    ("model_type", "outcome"), [("gpt2", "staged"), ("gpt_oss", "staged"), ("gemma3n_text", "refused")]
)
def test_a_model_is_cut_up_rightly_or_refused(model_type, outcome):
    assert sweep.judge_stages(model_type)[0] == outcome


def test_every_layer_goes_to_exactly_one_stage():
    for layers in range(1, 12):
        for count in range(1, layers + 1):
            for head_cost in (0, 0.7, 5, 100):
                shares = [Stage(number, count).layers(layers, head_cost) for number in range(count)]
                assert all(shares)
                assert [layer for share in shares for layer in share] == list(range(layers))


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


@pytest.fixture
def shared_secret(monkeypatch):
    monkeypatch.setenv(SECRET_VARIABLE, secret := secrets.token_hex(16))
    return secret


@posix
def test_only_the_printed_command_joins(tiny, tiny_folder, capsys, monkeypatch):
    monkeypatch.delenv(SECRET_VARIABLE, raising=False)
    address, printed, steps = free_address(), [], []

    def drive():
        with watched(steps.append):
            return sideloop.load(tiny_folder, pipeline_parallel_size=2, pipeline_address=address, local_stages=1)

    def invitation():
        printed.append(capsys.readouterr().err)
        return re.search(rf"start each with: ({SECRET_VARIABLE}=(\w+) sideloop worker {address})\n", "".join(printed))

    with concurrent.futures.ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as stack:
        loading = pool.submit(drive)
        eventually(invitation)
        command, secret = invitation().groups()
        silent = stack.enter_context(socket.create_connection(parse_address("", address), DEADLINE))
        with pytest.raises(sideloop.LoadError, match=f"needs the pipeline's secret. Set {SECRET_VARIABLE}"):
            sideloop.run_worker(address)
        with pytest.raises(sideloop.LoadError, match="the secret is wrong"):
            sideloop.run_worker(address, secret=secret[::-1])
        worker = subprocess.Popen(["sh", "-c", command.replace("sideloop", f"exec {shlex.join(CLI)}")])
        stack.callback(worker.kill)
        with loading.result(4 * DEADLINE) as staged:
            assert_same(*(h.generate("Hi", **SCORED) for h in (staged, tiny)), exact=True)
            (local,) = workers_of(staged)
            assert secret not in str([local.cmdline(), local.environ(), steps])
            assert any("stages to join" in step.text for step in steps if step)
            assert silent.recv(1) == b""
        assert worker.wait(DEADLINE) == 0


@pytest.mark.slow
def test_workers_join_by_torchrun_with_a_secret_set_beforehand(tiny, tiny_folder, shared_secret, capsys):
    address, port = free_address(), free_address().rpartition(":")[2]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        loading = pool.submit(sideloop.load, tiny_folder, pipeline_parallel_size=2, pipeline_address=address)
        done = subprocess.run(
            [*CLI, "worker", address, "--stage", "7"], capture_output=True, text=True, timeout=DEADLINE
        )
        assert (done.returncode, "stage 7 is not free" in done.stderr) == (1, True)
        with subprocess.Popen(
            [*torchrun, f"--master-port={port}", "-m", "sideloop_apps", "worker", address]
        ) as launcher:
            try:
                with loading.result(4 * DEADLINE) as staged:
                    assert_same(*(h.generate("Hi", **SCORED) for h in (staged, tiny)), exact=True)
                assert launcher.wait(DEADLINE) == 0
            finally:
                launcher.terminate()
    printed = capsys.readouterr().err
    assert (f"sideloop worker {address}" in printed, shared_secret in printed) == (True, False)


@posix
@pytest.mark.parametrize("caller", ["a thread that outlives the main one", "a prompt that catches interrupts"])
@pytest.mark.slow
def test_run_worker_takes_its_process_along(caller, tiny_folder, shared_secret, caplog):
    address, interrupted = free_address(), "interrupts" in caller
    code = """
import signal, sys, threading, time, sideloop
signal.signal(signal.SIGINT, signal.default_int_handler)
if "thread" in sys.argv[2]:
    threading.Thread(target=sideloop.run_worker, args=[sys.argv[1]]).start()
    sys.stdin.read()
    sys.exit()
try:
    sideloop.run_worker(sys.argv[1])
except KeyboardInterrupt:
    time.sleep(300)
"""
    with subprocess.Popen([sys.executable, "-c", code, address, caller], stdin=subprocess.PIPE) as worker:
        try:
            with sideloop.load(
                tiny_folder, pipeline_parallel_size=2, pipeline_address=address, local_stages=1
            ) as staged:
                worker.stdin.close()
                time.sleep(1)  # for the worker's main thread to end
                assert staged.generate("Hi", max_tokens=3).finished
                if interrupted:
                    worker.send_signal(signal.SIGINT)
                    eventually(lambda: "stage 1 (127.0.0.1) is gone" in caplog.text)
            assert worker.wait(DEADLINE) == (130 if interrupted else 0)
            assert ("has stopped" in caplog.text) == interrupted
        finally:
            worker.kill()


@pytest.fixture
def two_hosts():
    """The commands that run a program at 10.99.0.1 and at 10.99.0.2, and one that cuts the link."""
    if not shutil.which("ip"):
        pytest.skip("network namespaces need iproute2's ip command")
    near, far = (f"sideloop-{secrets.token_hex(3)}" for _ in range(2))
    commands = [
        f"netns add {near}",
        f"netns add {far}",
        f"-n {near} link add eth0 type veth peer name eth0 netns {far}",
    ]
    for number, name in enumerate((near, far), 1):
        commands += [
            f"-n {name} {rest}"
            for rest in (f"addr add 10.99.0.{number}/24 dev eth0", "link set eth0 up", "link set lo up")
        ]
    try:
        for command in commands:
            if (done := subprocess.run(["ip", *command.split()], capture_output=True, text=True)).returncode:
                pytest.skip(f"network namespaces cannot be made here: {done.stderr.strip()}")
        yield ["ip", "netns", "exec", near], ["ip", "netns", "exec", far], f"ip -n {far} link set eth0 down"
    finally:
        for name in (near, far):
            subprocess.run(["ip", "netns", "del", name], capture_output=True)


@pytest.mark.slow
def test_two_hosts_and_a_link_that_is_cut_in_mid_reply(tiny, tiny_folder, two_hosts, shared_secret):
    near, far, cut = two_hosts
    code = f"""
        import os, sideloop
        options = dict(pipeline_parallel_size=2, pipeline_address="10.99.0.1:29600", local_stages=1, stage_timeout=3)
        with sideloop.load({str(tiny_folder)!r}, **options) as handle:
            print(handle.generate("Hi", max_tokens=9).token_ids)
            stream = handle.stream("Hi", **{ENDLESS})
            next(stream), os.system({cut!r})
            try:
                stream.result()
            except sideloop.EngineError as error:
                print(error)
    """
    with subprocess.Popen([*far, *CLI, "worker", "10.99.0.1:29600"], stderr=subprocess.PIPE, text=True) as worker:
        try:
            done = run_python(code, launcher=near)
            tokens, error = done.stdout.splitlines()
            assert tokens == str(tiny.generate("Hi", max_tokens=9).token_ids)
            assert "stage 1 (10.99.0.2) is " in error
            assert "cut off" in error
            assert worker.wait(DEADLINE) == 1
            assert "connection to the driver was lost" in worker.stderr.read()
        finally:
            worker.kill()
