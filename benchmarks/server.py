"""The server's throughput at 16 clients, beside the same load on a handle in this process."""

from __future__ import annotations

import argparse
import socket
import subprocess
import sys
import time
from functools import partial

import sideloop
from sideloop_apps import bench
from timing import interleave, report


def throughput(send: bench.Send) -> float:
    result = bench.measure(send, requests=32, words=32, rate=float("inf"), concurrency=16, seed=None)
    if result["failed"]:
        raise RuntimeError(result["first_error"])
    return float(result["output_tokens_per_second"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "sideloop_apps", "serve", arguments.model, f"--port={port}"]
    with sideloop.load(arguments.model) as handle, subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            server, name = bench.Server(f"http://127.0.0.1:{port}", None), None
            while name is None and process.poll() is None:
                try:
                    name = server.first_model()
                except sideloop.SideloopError:
                    time.sleep(0.5)
            senders = {
                "sideloop": server.sender(arguments.model, 64, True, False),
                "in process": bench.through_handle(handle, 64, True, False),
            }
            speeds = interleave({label: partial(throughput, send) for label, send in senders.items()}, arguments.rounds)
            report("Served: 32 requests of 32 in and 64 out, 16 at a time (tokens/s)", speeds)
        finally:
            process.terminate()


if __name__ == "__main__":
    main()
