"""These tests run on a GPU, or on CPU tensors with TRITON_INTERPRET=1, which must be set before Triton is imported.

With neither they are not collected: tests/test_triton.py then runs them under the interpreter.
"""

import os

import pytest
import torch

pytest.register_assert_rewrite("both_runners")

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
collect_ignore_glob = [] if INTERPRETED or torch.cuda.is_available() else ["test_*.py"]


@pytest.fixture(scope="session")
def device():
    return "cpu" if INTERPRETED else "cuda"


@pytest.fixture(scope="module")
def graphs(device):
    """Without a GPU, a graph is its step run again on the same buffers, which still tests buckets and padding."""
    from sideloop_engine.runners.paged import backend, graphs
    from sideloop_kernels.cuda import products

    with pytest.MonkeyPatch.context() as patch:
        if device == "cpu":
            # The interpreter's time goes by the number of programs. test_products.py has the real tiles.
            patch.setattr("sideloop_kernels.cuda.products._ONE_ROW", products.Tile(1, 512, 512, 8))
            patch.setattr("sideloop_kernels.cuda.unpacking._ROWS", 512)
            patch.setattr("sideloop_engine.runners.cuda.check.first_mismatch", lambda *_: None)  # tested on its own
            patch.setattr(backend, "supports_graphs", lambda device: True)
            patch.setattr(graphs.Recorder, "__init__", lambda self, device: None)
            patch.setattr(graphs.Recorder, "capture", lambda self, work: work)
        yield graphs


@pytest.fixture
def replays(graphs, monkeypatch):
    """The number of rows in each step that is replayed."""
    replayed, replay = [], graphs.Graphs.replay
    monkeypatch.setattr(graphs.Graphs, "replay", lambda self, plan: (replayed.append(len(plan)), replay(self, plan))[1])
    return replayed
