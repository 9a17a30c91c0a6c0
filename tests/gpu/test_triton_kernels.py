"""Each Triton kernel against its torch reference."""

import math

import pytest
import torch

pytest.importorskip("triton")

from sideloop_kernels import cuda, reference
from sideloop_kernels.cuda import check, tiling
from sideloop_kernels.cuda.cases import Case
from sideloop_kernels.paging import AttentionLayer

TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 3e-2}
PLAIN = AttentionLayer(4, 2, 16, 16, 0.25)
LAYERS = {
    "plain": (PLAIN, 16),
    "no groups": (AttentionLayer(2, 2, 64, 64, 0.125), 32),
    "odd sizes": (AttentionLayer(3, 1, 24, 7, 0.3), 5),
    "heads narrower than a dot": (AttentionLayer(2, 1, 8, 8, 0.4), 1),
    "keys wider than values": (AttentionLayer(1, 1, 192, 128, 0.07), 16),
    "window": (AttentionLayer(2, 1, 16, 16, 0.25, window=20), 16),
    "window of one": (AttentionLayer(1, 1, 16, 16, 0.25, window=1), 16),
    "chunk": (AttentionLayer(1, 1, 16, 16, 0.25, chunk=48), 256),
    "window, chunk and softcap": (AttentionLayer(2, 1, 16, 32, 1, window=70, chunk=100, softcap=3), 16),
}


@pytest.fixture(params=list(TOLERANCES), ids=lambda dtype: str(dtype).removeprefix("torch."))
def dtype(request, device):
    if device == "cuda" and not cuda.supports(PLAIN, request.param, torch.cuda.get_device_capability()):
        pytest.skip("this GPU lacks the dtype")
    return request.param


@pytest.fixture
def dot_dtype(dtype, device):
    if dtype == torch.bfloat16 and device == "cpu":
        pytest.skip("the interpreter's dot is wrong in bfloat16")
    return dtype


@pytest.fixture
def gpu(device):
    if device != "cuda":
        pytest.skip("needs a real GPU")


def assert_close(actual, expected):
    tolerance = TOLERANCES[actual.dtype]
    actual, expected = actual.cpu().float(), expected.cpu().float()
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def scattered(x):
    """The same numbers with the strides in reverse order, none of them 1, and NaN in the gaps."""
    spread = x.new_full((*reversed(x.shape), 2), math.nan)[..., 1]
    return spread.permute(*reversed(range(x.ndim))).copy_(x)


def assert_attends(case, sinks=None):
    result = cuda.attend(case.queries, case.cache, case.rows, case.attention, sinks)
    assert result.is_contiguous() and result.dtype == case.queries.dtype
    assert_close(result, case.attended(sinks))
    return result


@pytest.mark.parametrize("layer", LAYERS)
def test_attend(layer, device):
    attention, block_size = LAYERS[layer]
    assert_attends(Case(attention, torch.float16, device, block_size, [130, 0, 1], [(110, 66), (3, 3)]))


def test_attend_in_each_dtype(dot_dtype, device):
    attention = AttentionLayer(2, 1, 24, 40, 0.3, window=70, chunk=100, softcap=3)
    assert_attends(Case(attention, dot_dtype, device, 16, [90], [(110, 35)]))


@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(9, 3, 64), (28, 4, 128), (8, 4, 256)])
def test_attend_at_the_size_of_real_models(heads, kv_heads, size, gpu, dot_dtype, device):
    attention = AttentionLayer(heads, kv_heads, size, size, size**-0.5)
    assert_attends(Case(attention, dot_dtype, device, 16, [5000, 0, 1, 777], [(1500, 300), (129, 129)]))


@pytest.mark.parametrize(
    "attention", [AttentionLayer(71, 1, 16, 16, 0.25), *(AttentionLayer(1, 1, n, n, 0.05) for n in (256, 512))]
)
def test_attend_with_large_groups_and_heads(attention, device):
    if not cuda.supports(attention, torch.float16, tiling.chip_of(torch.device(device)).capability):
        pytest.skip("too wide for this GPU")
    assert_attends(Case(attention, torch.float16, device, 16, [40], [(35, 2)]))


def test_attend_with_sinks_and_strided_queries(device):
    case = Case(PLAIN, torch.float32, device, 16, [70, 0, 1], [(20, 20)])
    case.queries[1] = math.nan
    case.queries = scattered(case.queries)
    result = assert_attends(case, scattered(torch.tensor([-math.inf, 0.5, 3, 200], device=device)))
    assert not result[1].any()


@pytest.mark.parametrize(("processors", "lengths"), [(1, [130, 64, 65]), (3, [700]), (1000, [2040])])
def test_decoding_with_any_number_of_splits(processors, lengths, device, monkeypatch):
    chip = tiling.chip_of(torch.device(device))._replace(processors=processors)
    monkeypatch.setattr("sideloop_kernels.cuda.attention.chip_of", lambda _: chip)
    assert_attends(Case(AttentionLayer(2, 1, 16, 16, 0.25), torch.float16, device, 16, lengths))


def test_scores_may_exceed_float16(device):
    case = Case(PLAIN, torch.float16, device, 16, [70], [(70, 4)])
    case.queries *= 10_000
    assert_attends(case)


def test_a_cache_of_more_than_2_to_the_31_elements(device):
    case = Case(PLAIN, torch.float16, device, 16, [20], [(20, 3)])
    skipped_blocks = 2**31 // (16 * case.cache.stride(0))
    skipped = skipped_blocks * 16
    if device == "cuda" and torch.cuda.mem_get_info()[0] < 5 * 2**30:
        pytest.skip("needs 5 GB of free memory")
    cache = case.cache.new_empty(skipped + len(case.cache), *case.cache.shape[1:])  # its pages stay untouched
    cache[skipped:] = case.cache
    rows = case.rows._replace(slots=case.rows.slots + skipped, tables=case.rows.tables + skipped_blocks)
    keys, values = cache[rows.slots].chunk(2, dim=-1)
    ones = torch.ones_like(keys[:, 0])

    cache[rows.slots] = math.nan
    cuda.store(keys, values, cache, rows)
    assert_same(cache[skipped:], case.cache)
    cache[rows.slots] = math.nan
    cuda.rotate_and_store(case.queries, keys, values, ones, 0 * ones, cache, rows)
    assert_same(cache[skipped:], case.cache)
    assert_close(cuda.attend(case.queries, cache, rows, PLAIN), case.attended())


def test_a_captured_decode_replays_with_other_lengths(gpu, device):
    captured = Case(PLAIN, torch.float16, device, 16, [5, 900, 900])
    cuda.attend(captured.queries, captured.cache, captured.rows, PLAIN)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = cuda.attend(captured.queries, captured.cache, captured.rows, PLAIN)

    replayed = Case(PLAIN, torch.float16, device, 16, [1500, 0, 17])
    pairs = zip(captured.rows[:4], replayed.rows[:4], strict=True)
    for target, source in [(captured.queries, replayed.queries), (captured.cache, replayed.cache), *pairs]:
        target[: len(source)] = source
    graph.replay()
    assert_close(result, replayed.attended())


@pytest.mark.parametrize("attention", [PLAIN, AttentionLayer(9, 9, 24, 7, 1)])
@pytest.mark.parametrize("layout", [torch.clone, scattered])
def test_store(attention, layout, dtype, device):
    case = Case(attention, dtype, device, 4, [6, 0], [(5, 2)])
    keys, values = (case.random(4, attention.kv_heads, size) for size in (attention.key_size, attention.value_size))
    padded = torch.cat([torch.zeros_like(case.cache[:1]), case.cache])  # shows a write to slot -1
    cuda.store(layout(keys), layout(values), padded[1:], case.rows)
    assert_same(padded[1:], reference.store(keys, values, case.cache, case.rows.slots))
    assert not padded[0].any()


@pytest.mark.parametrize(
    ("attention", "normed", "layout", "table_dtype"),
    [
        (PLAIN, "", torch.clone, None),
        (AttentionLayer(18, 9, 22, 40, 1), "qk", scattered, torch.float32),
        (AttentionLayer(16, 2, 128, 128, 1), "qk", torch.clone, None),
        (AttentionLayer(1, 1, 2, 2, 1), "k", torch.clone, torch.float64),
    ],
)
def test_rotate_and_store(attention, normed, layout, table_dtype, dtype, device):
    case = Case(attention, dtype, device, 4, [6, 0], [(5, 2)])
    size = attention.key_size
    keys, values = (case.random(4, attention.kv_heads, width) for width in (size, attention.value_size))
    angles = case.random(4, size).to(table_dtype or dtype)
    gains = [case.random(size).tanh() if name in normed else None for name in "qk"]

    def rotated(x, gain):
        x = x if gain is None else reference.rounded_rms_norm(x, gain, 0.1)
        return reference.rotate_by(x.float(), angles.cos().float(), angles.sin().float())

    padded = torch.cat([torch.zeros_like(case.cache[:1]), case.cache])
    inputs = map(layout, (case.queries, keys, values, angles.cos(), angles.sin()))
    result = cuda.rotate_and_store(*inputs, padded[1:], case.rows, *gains, 0.1)
    assert_close(result, rotated(case.queries, gains[0]))
    assert_close(padded[1:], reference.store(rotated(keys, gains[1]), values, case.cache, case.rows.slots))
    assert not padded[0].any()


def test_a_partial_rotation_of_queries_alone(device):
    case = Case(PLAIN, torch.float32, device, 4, [6])
    none, angles, before = case.queries[:, :0], case.random(1, 6), case.cache.clone()
    result = cuda.rotate_and_store(case.queries, none, none, angles.cos(), angles.sin(), case.cache, case.rows)
    assert_close(result, reference.rotate_by(case.queries, angles.cos(), angles.sin()))
    assert_same(result[..., 6:], case.queries[..., 6:])
    assert_same(case.cache, before)
    with pytest.raises(ValueError, match="cos and sin"):
        cuda.rotate_and_store(case.queries, none, none, angles[:, :5], angles[:, :5], case.cache, case.rows)


@pytest.mark.parametrize(("size", "layout"), [(7, scattered), (576, torch.clone), (5120, torch.clone)])
def test_add_and_norm(size, layout, dtype, device):
    random = Case(PLAIN, dtype, device, 4, [1]).random
    x, delta, gain = 1000 * random(3, size), 1000 * random(3, size), random(size)  # the squares exceed float16
    x[0] = delta[0] = 0
    residual = layout(x)
    assert_close(cuda.add_and_norm(residual, None, gain, 1e-5), reference.rounded_rms_norm(x, gain, 1e-5))
    assert_same(residual, x)
    result = cuda.add_and_norm(residual, layout(delta), gain, 1e-5)
    assert_close(result, reference.rounded_rms_norm(x + delta, gain, 1e-5))
    assert_close(residual, x + delta)


@pytest.mark.filterwarnings("ignore:overflow encountered in exp")
@pytest.mark.parametrize(("size", "layout"), [(7, scattered), (1536, torch.clone)])
def test_swiglu(size, layout, dtype, device):
    both = 3 * Case(PLAIN, dtype, device, 4, [1]).random(3, 2 * size)
    both[0, 0], both[0, 1] = -1000, 1000
    gate, up = layout(both).chunk(2, dim=-1)
    assert_close(cuda.swiglu(gate, up), reference.swiglu(gate, up))


def test_the_self_check_passes_on_a_real_model(gpu, dot_dtype, device):
    assert check.first_mismatch([AttentionLayer(16, 8, 128, 128, 128**-0.5)], dot_dtype, device, 16) is None


def test_the_self_check_passes_and_leaves_the_global_generator_alone(device):
    state = torch.get_rng_state()
    assert check.first_mismatch([AttentionLayer(1, 1, 16, 16, 1, window=4096)], torch.float16, device, 16) is None
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("kernel", "fault", "name"),
    [
        ("store", lambda *_: None, "store"),
        ("rotate_and_store", lambda queries, *_: queries, "rotate_and_store"),
        ("add_and_norm", lambda residual, *_: residual, "add_and_norm"),
        ("swiglu", lambda gate, _: gate * math.nan, "swiglu"),
        ("attend", lambda *arguments: cuda.attend(*arguments[:4]), "attend (decode)"),  # ignores the sinks
    ],
)
def test_the_self_check_names_a_wrong_kernel(kernel, fault, name, device, monkeypatch):
    monkeypatch.setattr(check, kernel, fault)
    assert check.first_mismatch([AttentionLayer(1, 1, 16, 16, 0.25)], torch.float16, device, 16) == name
