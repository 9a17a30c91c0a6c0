"""What a worker does for its driver: load a stage, join the others, and run plans in the order that they come."""

from __future__ import annotations

import dataclasses
import os
import threading
import warnings
from collections.abc import Callable
from typing import Any, cast

import psutil
import torch

from ..checkpoints.gguf.choosing import model_files
from ..errors import LoadError
from ..loading.identity import describe_copy
from ..loading.placing import place
from ..loading.sizing import Placement
from ..loading.towers import open_files
from ..protocol.adapter import Adapter
from ..protocol.options import LoadOptions
from ..protocol.stage import Stage
from ..runners.base import StageRunner
from ..system import hardware
from . import codec, neighbours
from .connection import DriverConnection
from .wire import Message


def serve(
    driver: DriverConnection, secret: str, order: Message, device: str, num_threads: int | None, trust_remote_code: bool
) -> None:
    stage, options = Stage(*order["stage"]), LoadOptions(**order["options"])
    if options.trust_remote_code and not trust_remote_code:
        raise LoadError(
            "The driver asks for the model's own code. To allow it, start the worker with --trust-remote-code."
        )
    options = dataclasses.replace(
        options,
        device=_choose_device(device, options),
        num_threads=num_threads or options.num_threads or order["threads"] or _share_of_cores(),
        adapt_switch_interval=False,
    )
    with warnings.catch_warnings(record=True) as caught:
        placement = _load(order, options, stage)
    runner = cast(StageRunner, placement.runner)
    runner.start(_spawn)
    gate = neighbours.open_gate(driver.host, stage, secret)
    report = _describe(placement, runner) | {"address": gate and f"[{gate.host}]:{gate.port}"}
    driver.send(report | {"warnings": [str(w.message) for w in caught if w.category is RuntimeWarning]})

    order = driver.next_order()
    driver.joining = True
    sockets = neighbours.link_up(gate, order["next_address"], stage, secret)
    if runner.device.startswith("cuda"):
        torch.cuda.set_device(runner.device)
    peers: neighbours.Neighbours
    if order["nccl"]:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", _interface_of(driver.host))
        nccl = cast(Any, torch.distributed).ProcessGroupNCCL
        peers = neighbours.GroupNeighbours(sockets, stage, nccl, torch.device(runner.device))
    else:
        peers = neighbours.SocketNeighbours(sockets)
    driver.joining = False
    driver.send({"kind": "connected"})
    _obey(driver, runner, peers)


def _spawn(name: str, target: Callable[[], None]) -> None:
    threading.Thread(target=target, name=name, daemon=True).start()


def _choose_device(asked: str, options: LoadOptions) -> str:
    """torchrun numbers the workers of each host."""
    device = options.device.partition(":")[0] if asked == "auto" else asked
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() and not options.needs_kernels else "cpu"
    return f"cuda:{os.environ.get('LOCAL_RANK', '0')}" if device == "cuda" else device


def _share_of_cores() -> int:
    return max(1, hardware.default_threads() // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


def _interface_of(host: str) -> str:
    return next(name for name, addresses in psutil.net_if_addrs().items() if any(a.address == host for a in addresses))


def _load(order: Message, options: LoadOptions, stage: Stage) -> Placement:
    files = model_files(order["model"], options.gguf_file, options.revision, options.trust_remote_code, lambda: None)
    source = dataclasses.replace(open_files(files, options.trust_remote_code), stage=stage)
    if describe_copy(source, options, lambda: None) != order["fingerprint"]:
        raise LoadError(f"Its copy of {files.name!r} differs from the driver's.")
    return place(source, options, order["probe_tokens"], lambda: None)


def _describe(placement: Placement, runner: StageRunner) -> Message:
    def boundary(example: torch.Tensor | None) -> list[Any] | None:
        return None if example is None else [list(example.shape), str(example.dtype)]

    return {
        "kind": "loaded",
        "runner": runner.name,
        "device": runner.device,
        "weight_bytes": runner.weight_bytes,
        "takes": boundary(runner.takes),
        "gives": boundary(runner.gives),
        "embeds": runner.embeds,
        "adaptable": dict(runner.adaptable),
        "attention_parity": runner.attention_parity,
        "routing": runner.routing,
        "reason": placement.reason,
        "vocab_size": placement.vocab_size,
        "limits": vars(placement.scheduling),
        "sizes": vars(placement.sizes),
    }


def _obey(driver: DriverConnection, runner: StageRunner, peers: neighbours.Neighbours) -> None:
    adapters: dict[str, Adapter] = {}
    while True:
        order = driver.next_order()
        match order["kind"]:
            case "plan":
                driver.send(_run(driver, runner, peers, order, adapters))
            case "adapter":
                packed = runner.pack_adapter(codec.unpack_factors(order["factors"]))
                adapters[order["name"]] = Adapter(bytes.fromhex(order["name"]), packed)
            case "forget_adapter":
                del adapters[order["name"]]
            case "sleep":
                runner.sleep()
                driver.send({"kind": "done"})


def _run(
    driver: DriverConnection,
    runner: StageRunner,
    peers: neighbours.Neighbours,
    order: Message,
    adapters: dict[str, Adapter],
) -> Message:
    plan = codec.unpack_plan(order["chunks"], order.get("samples"), adapters)
    rows, incoming, reply = codec.count_rows(order["chunks"]), None, cast(Message, {"kind": "done"})
    if runner.takes is not None:
        driver.receiving = True
        incoming = peers.receive([rows, *runner.takes.shape], runner.takes.dtype)
        driver.receiving = False
    try:
        results, outgoing = runner.run_stage(plan, incoming)
        reply["results"] = codec.pack_results(results)
    except Exception as error:  # the engine will try again, and meanwhile the stages must stay in step
        reply["error"] = codec.pack_error(error)
        outgoing = None if runner.gives is None else runner.gives.new_zeros(rows, *runner.gives.shape)
    if outgoing is not None:
        peers.send(outgoing)
    return reply
