"""Capturing CUDA graphs, on a stand-in for torch.cuda that keeps the rules of torch's C++."""

import gc
import threading
import weakref
from types import SimpleNamespace

import pytest
import torch
from transformers.integrations import moe

from sideloop_engine.protocol.plan import Chunk, Sample, Sampling
from sideloop_engine.runners.eager.context import give_back_idle_memory
from sideloop_engine.runners.eager.probing import OperationSpy
from sideloop_engine.runners.paged import graphs
from sideloop_engine.runners.paged.forward import CacheLayout
from sideloop_engine.runners.paged.stock import Outputs
from support import DEADLINE

CPU = torch.device("cpu", 0)
LAYOUT = CacheLayout((), torch.float32, CPU, 16)


class FakeCuda:
    """A workspace is made at a stream's first product, in the pool that is being captured into, if any."""

    def __init__(self):
        self.capturing = None
        self.workspaces = {"the user's stream": SimpleNamespace(pool=None)}
        self.graphs, self.state, self.emptied = [], "the user's", 0

    def multiply(self):
        workspace = self.workspaces.setdefault("ours", SimpleNamespace(pool=self.capturing and self.capturing.id))
        if self.capturing:
            self.capturing.workspace = workspace

    def empty_cache(self):
        assert not self.capturing
        self.emptied += 1

    def graphsafe_get_state(self):
        return self.state

    def graphsafe_set_state(self, state):
        self.state = state

    def clone_state(self):
        return "a clone"


class FakeGraph:
    def __init__(self, cuda):
        self.cuda, self.id, self.workspace = cuda, None, None

    def capture_begin(self, pool, capture_error_mode):
        assert not self.cuda.capturing
        assert pool is None or any(graph.id is pool for graph in self.cuda.graphs), "a released pool cannot be reused"
        self.id, self.cuda.capturing = pool or object(), self

    def capture_end(self):
        self.cuda.capturing = None
        self.cuda.graphs.append(self)

    def reset(self):
        self.cuda.graphs.remove(self)
        if torch.__version__ >= "2.12":
            self.cuda.workspaces.pop("ours", None)

    def pool(self):
        return self.id

    def replay(self):
        pass


@pytest.fixture
def cuda(monkeypatch):
    fake = FakeCuda()
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: FakeGraph(fake))
    monkeypatch.setattr(torch.cuda, "default_generators", [fake])
    monkeypatch.setattr(torch.cuda, "empty_cache", fake.empty_cache)
    monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", fake.workspaces.clear, raising=False)
    return fake


def forward_that(action):
    def forward(inputs, cache):
        action(len(inputs.tokens))
        return Outputs(torch.zeros(len(inputs.tokens), 5), None)

    return forward


def covered(recorded):
    return max((n for n in range(1, 70) if recorded.covers([Chunk([1], 0, [0], Sample(Sampling()))] * n)), default=0)


def out_of_memory():
    raise torch.OutOfMemoryError("CUDA out of memory.")


@pytest.mark.parametrize("release", ["2.11.0", "2.12.0"])
def test_each_graphs_workspace_lies_in_its_own_pool(cuda, monkeypatch, release):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(release))
    refusals = [True]

    def step(rows):
        cuda.multiply()
        if cuda.capturing and refusals and refusals.pop():
            out_of_memory()

    for adapted in (False, True):
        graphs.Graphs(forward_that(step), LAYOUT, [], 4, 16, adapted)
    assert (len(cuda.graphs), len({graph.id for graph in cuda.graphs})) == (6, 2)
    assert all(graph.workspace.pool is graph.id for graph in cuda.graphs)
    assert "the user's stream" in cuda.workspaces or release == "2.11.0"
    assert cuda.state == "the user's"


@pytest.mark.parametrize("was_enabled", [True, False])
def test_no_garbage_is_collected_within_a_capture(cuda, was_enabled):
    class Cycle:
        pass

    def work():
        cycle = Cycle()
        cycle.itself, reference = cycle, weakref.ref(cycle)
        del cycle
        litter = [[] for _ in range(50_000)]
        assert reference() is not None, len(litter)
        raise KeyError

    (gc.enable if was_enabled else gc.disable)()
    try:
        with pytest.raises(KeyError):
            graphs.Recorder(CPU).capture(work)
        assert gc.isenabled() == was_enabled
    finally:
        gc.enable()
    assert not (cuda.capturing or cuda.graphs)


@pytest.mark.parametrize(
    "other", [lambda: graphs.Recorder(CPU).capture(list), lambda: give_back_idle_memory(torch.device("cuda"))]
)
def test_our_other_threads_wait_for_a_capture(cuda, other):
    done = threading.Event()
    thread = threading.Thread(target=lambda: (other(), done.set()))

    def work():
        thread.start()
        assert not done.wait(0.05)

    graphs.Recorder(CPU).capture(work)
    thread.join(DEADLINE)
    assert done.is_set()


@pytest.mark.parametrize("only_in_capture", [True, False])
def test_the_smaller_graphs_outlive_one_that_does_not_fit(cuda, only_in_capture):
    def step(rows):
        if rows > 8 and (cuda.capturing or not only_in_capture):
            out_of_memory()

    with pytest.warns(RuntimeWarning, match="no room for a CUDA graph of 16 requests.*max_num_seqs") as caught:
        recorded = graphs.Graphs(forward_that(step), LAYOUT, [], 64, 16)
    assert (covered(recorded), len(cuda.graphs), len(caught)) == (8, 4, 1)


def test_a_capture_is_given_the_memory_that_torch_keeps_idle(cuda):
    forward = forward_that(lambda rows: cuda.capturing and not cuda.emptied and out_of_memory())
    assert (covered(graphs.Graphs(forward, LAYOUT, [], 64, 16)), cuda.emptied) == (64, 1)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA out of memory."), RuntimeError("another")])
def test_having_no_graph_at_all_is_an_error(cuda, error):
    def step(rows):
        raise error

    with pytest.raises(RuntimeError, match=str(error)):
        graphs.Graphs(forward_that(step), LAYOUT, [], 4, 16)


@pytest.mark.parametrize("product", ["grouped_mm", "grouped_mm_fallback"])
def test_a_loop_over_experts_waits_for_the_device(product):
    multiply = getattr(torch.nn.functional if product == "grouped_mm" else torch.ops.transformers, product)
    x, weights, ends = torch.ones(4, 8), torch.ones(2, 8, 8), torch.tensor([1, 4], dtype=torch.int32)
    with torch.inference_mode():
        assert graphs.waits_for_device(forward_that(lambda rows: multiply(x, weights, offs=ends)), LAYOUT, [])


@pytest.mark.skipif(not hasattr(moe, "auto_experts_forward"), reason="this transformers makes no choice")
def test_a_capture_makes_experts_copy_no_more_weights_than_they_would_anyway(cuda, monkeypatch):
    from transformers.models.mixtral.modeling_mixtral import MixtralConfig, MixtralExperts

    monkeypatch.setitem(moe._DEVICE_STRATEGIES, "cpu", lambda device: (1e8, False))  # a T4, to the experts' scale
    monkeypatch.setattr(moe, "is_cuda_stream_capturing", lambda: bool(cuda.capturing))
    config = MixtralConfig(hidden_size=16, intermediate_size=16, num_local_experts=4, experts_implementation="auto")
    experts, copies = MixtralExperts(config).requires_grad_(False), {False: [0], True: [0]}

    def count(operation, args, kwargs):
        if operation.overloadpacket.__name__ == "bmm":
            copies[bool(cuda.capturing)].append(len(args[0]))

    def step(rows):
        with OperationSpy(count):
            experts(torch.ones(rows, 16), torch.arange(2).repeat(rows, 1), torch.ones(rows, 2))

    with torch.inference_mode():
        recorded = graphs.Graphs(forward_that(step), LAYOUT, [], 64, 16)
    assert 1 < covered(recorded) < 64
    assert max(copies[True]) == max(copies[False]) == 2 * covered(recorded)
