"""A real Ray cluster of several nodes that stays on this machine's loopback, for the benchmark and the tests."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from unittest import mock

_LOOPBACK = "127.0.0.1"
_OBJECT_STORE_BYTES = 100 * 2**20
_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # On Linux too. Otherwise Ray swaps 127.0.0.1 for the address that routes to a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
}


@contextlib.contextmanager
def local_cluster(num_nodes: int, cpus_per_node: int) -> Iterator[None]:
    """Connect to a new cluster, and stop its processes afterwards. Ray must not be imported before the first call."""
    with (
        tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True) as folder,
        mock.patch.dict(os.environ, _ENVIRONMENT | {"RAY_TMPDIR": folder}),
    ):
        import ray
        from ray.cluster_utils import Cluster

        if ray._private.ray_constants.ENABLE_RAY_CLUSTER:
            raise RuntimeError("Ray was imported too early to be kept on the loopback.")
        cluster = Cluster(enable_token_auth=False)  # a token would be left in the home folder
        try:
            # That server probes three clouds' metadata addresses, even with the dashboard and usage stats off.
            with mock.patch("ray._private.node.Node.start_api_server"):
                for _ in range(num_nodes):
                    cluster.add_node(
                        node_ip_address=_LOOPBACK,
                        num_cpus=cpus_per_node,
                        resources={"TPU": 0},  # a TPU's type would be asked of a metadata address too
                        object_store_memory=_OBJECT_STORE_BYTES,
                        include_dashboard=False,
                        no_monitor=True,
                    )
            ray.init(address=cluster.address, _node_ip_address=_LOOPBACK)
            yield
        finally:
            ray.shutdown()
            cluster.shutdown()
