"""Each CPU kernel against its torch reference."""

import dataclasses
import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import sideloop_kernels
from running import assert_close, padded, run
from sideloop_engine.checkpoints.tensors import DTYPES, convert
from sideloop_engine.families.layers import GELU_TANH, SILU, Activation
from sideloop_engine.runners.fused.passes import MAX_PARTIALS
from sideloop_kernels import reference
from sideloop_kernels.cpu import attention, embedding, experts, linear, recurrent, rotary, rowwise
from sideloop_kernels.cpu.matrix import Matrix, whole_pairs
from sideloop_kernels.cpu.memory import Arena, lazy_floats
from sideloop_kernels.cpu.program import CHOICES
from support import run_python


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def packed_matrix(weight, dtype):
    matrix = Matrix(Arena(), *weight.shape, DTYPES[dtype])
    matrix.fill(0, convert(weight.numpy(), dtype))
    return matrix, weight.to(getattr(torch, dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (33, 17), (700, 101)])
def test_linear_is_right_and_ignores_the_number_of_rows(dtype, outputs, inputs):
    matrix, weight = packed_matrix(torch.randn(outputs, inputs), dtype)
    x, bias, out = torch.randn(61, inputs), torch.randn(outputs), lazy_floats(61, matrix.width)
    matrix.bias[:outputs] = bias.numpy()
    run(linear.linear(padded(x), matrix, out, 3, lazy_floats(1, 1)), [0] * 61)
    assert_close(out, reference.linear(x, weight, bias))
    for rows in range(1, 27):
        fewer = lazy_floats(*out.shape)
        run(linear.linear(padded(x), matrix, fewer, 1, lazy_floats(1, 1)), [0] * rows)
        assert np.array_equal(fewer[:rows], out[:rows])
        assert not fewer[rows:].any()


@pytest.mark.parametrize("dtype", DTYPES)
def test_embed_reads_the_packed_table_exactly(dtype):
    matrix, table = packed_matrix(torch.randn(50, 21) * torch.logspace(-7, 3, 21), dtype)
    tokens, out = [49, 0, 17, 16, 15, 17], lazy_floats(6, 32)
    run([embedding.embed(matrix, out)], tokens)
    assert torch.equal(torch.tensor(out[:, :21]), reference.embed(table, torch.tensor(tokens)))


def test_add_and_norm():
    x, delta, gain, out = torch.randn(9, 37), torch.randn(9, 37), torch.randn(37), lazy_floats(9, 64)
    residual = padded(x)
    run([rowwise.add_and_norm(residual, rowwise.Addend(padded(delta), 0.5, 3.0), gain.numpy(), 0.01, out)], [0] * 9)
    assert_close(residual, x := (x + delta * 0.5) * 3)
    assert_close(out, reference.rms_norm(x, gain, 0.01))


@pytest.mark.parametrize("size", [1, 32, 37])
def test_add_and_layer_norm_holds_far_from_zero_and_keeps_the_padding(size):
    x, delta, (gain, bias), out = (
        20 + torch.randn(9, size),
        torch.randn(9, size),
        torch.randn(2, size),
        lazy_floats(9, 64),
    )
    residual = padded(x)
    run([rowwise.add_and_layer_norm(residual, padded(delta), gain.numpy(), bias.numpy(), 0.01, out)], [0] * 9)
    assert_close(residual, x + delta)
    assert_close(out, torch.nn.functional.layer_norm(x + delta, [size], gain, bias, 0.01))
    assert not out[:, size:].any()


@pytest.mark.parametrize("activation", [SILU, GELU_TANH, Activation(slope=1.702, shift=1.0, limit=7.0)])
def test_activations_hold_at_extreme_values(activation):
    gate, up, out = torch.randn(5, 32) * torch.logspace(-3, 3, 32), 5 * torch.randn(5, 32), lazy_floats(5, 32)
    run([rowwise.activate(padded(gate), padded(up), out, **vars(activation))], [0] * 5)
    assert_close(out, reference.activate(gate, up, **vars(activation)))
    if own := {SILU: torch.nn.SiLU(), GELU_TANH: torch.nn.GELU("tanh")}.get(activation):
        assert_close(out, own(gate) * up)
        run([rowwise.activate(in_place := padded(gate), None, in_place, **vars(activation))], [0] * 5)
        assert_close(in_place, own(gate))
    gate[0, 0] = up[1, 0] = float("nan")
    run([rowwise.activate(padded(gate), padded(up), out, **vars(activation))], [0] * 5)
    assert np.isnan(out[:3, 0]).tolist() == [True, True, False]


@pytest.mark.parametrize(
    ("count", "chosen", "renormalised"), [(1, 1, True), (5, 5, False), (40, 3, False), (3, 2, True)]
)
def test_each_chosen_expert_is_read_once_and_the_results_are_weighed(count, chosen, renormalised):
    rows, weight = 200, torch.randn(count, 32, 32)
    x, scores, choices = torch.randn(rows, 32), torch.randn(rows, count), experts.Choices.allocate(rows, chosen, count)
    matrix, _ = packed_matrix(weight.flatten(0, 1), "float32")
    sorted_rows, results, out = lazy_floats(rows * chosen, 32), lazy_floats(rows * chosen, 32), lazy_floats(rows, 32)
    phases = [
        *experts.route(routed := padded(scores), choices, renormalised=renormalised),
        experts.scatter(padded(x), choices, sorted_rows),
        *linear.linear(sorted_rows, matrix, results, 2, lazy_floats(1, 1), CHOICES, choices.groups),
        experts.combine(results, choices, None, out),
    ]
    weights, numbers = reference.route(scores, chosen, renormalised=renormalised)
    for used in (2, rows):
        choices.groups[:] = -1
        run(phases, [0] * used)
        assert_close(out[:used], torch.einsum("rk,rkoi,ri->ro", weights, weight[numbers], x)[:used])
        assert [expert for expert in choices.groups[:, 0] if expert >= 0] == numbers[:used].unique().tolist()
    routed[0] = np.nan
    run(phases, [0] * 2)
    assert np.isnan(out[:2]).all(1).tolist() == [True, False]


@pytest.mark.parametrize("heads", [recurrent.DeltaHeads(1, 3, 6, 5), recurrent.DeltaHeads(2, 2, 128, 128)])
def test_the_convolution_and_the_delta_rule_go_on_from_any_saved_state(heads):
    length, (key_count, count, key_size, size) = 40, dataclasses.astuple(heads)
    widths = [key_count * key_size] * 2 + [count * size]
    x, taps, gain = torch.randn(length, sum(widths)), torch.randn(sum(widths), 4), torch.rand(size)
    gates = [torch.randn(length, width) for width in (count * size, count, count)]
    rates, biases = torch.logspace(-3, 1, count), torch.randn(count)

    def mix(ends):
        recent = lazy_floats(length + 1, recurrent.convolution_floats(*taps.shape))
        states = lazy_floats(length + 1, count * heads.head_floats)
        recent[...] = states[...] = np.nan  # whatever an earlier sequence left must not matter
        results = []
        for start, end in itertools.pairwise([0, *ends]):
            qkv, out = lazy_floats(length, whole_pairs(sum(widths))), lazy_floats(length, count * size)
            beside = np.hsplit(padded(torch.cat(gates, 1)[start:]), [count * size, count * (size + 1)])
            vectors = (vector.numpy() for vector in (rates, biases, gain))
            phases = [
                recurrent.convolve(padded(x[start:]), taps.numpy(), None, None, recent, qkv),
                recurrent.delta_rule(qkv, beside, heads, *vectors, 0.01, states, out),
            ]
            beyond = min(length, end + 2)  # as with speculative tokens that are then rejected
            run(phases, [0] * (beyond - start), start, slots={n: n for n in (start, end, beyond) if n})
            results.append(out[: end - start])
        return np.concatenate(results)

    q, k, v = torch.nn.functional.silu(reference.convolve(x, taps)).split(widths, 1)
    decays = (-rates * torch.nn.functional.softplus(gates[2] + biases)).exp()
    q, k, v = q.unflatten(1, (key_count, -1)), k.unflatten(1, (key_count, -1)), v.unflatten(1, (count, -1))
    mixed = reference.rms_norm(reference.delta_rule(q, k, v, gates[1].sigmoid(), decays), gain, 0.01)
    assert_close(whole := mix([length]), reference.swiglu(gates[0], mixed.flatten(1)))
    assert np.array_equal(mix([1, 2, 4, 21, 39, 40]), whole)


@pytest.mark.parametrize("window", [None, 1, 21, 300])
@pytest.mark.parametrize("block_size", [1, 5, 16, 40])
@pytest.mark.parametrize("heads", [attention.Heads(2, 2, 6), attention.Heads(6, 2, 64), attention.Heads(26, 1, 20)])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_rotary_and_attention_over_scattered_blocks(heads, block_size, window, dtype):
    length, frequencies, gains = 530, torch.rand(heads.size // 2), torch.rand(2, heads.size) + 0.5
    q, k, v = (torch.randn(length, count, heads.size) for count in (heads.count, heads.kv_count, heads.kv_count))
    table = torch.randperm(length).tolist()

    def attend(splits, enough_spans=0):
        cache = lazy_floats(length, heads.kv_count, 2, heads.size * block_size, dtype=dtype)
        cache[...] = np.nan  # whatever an earlier sequence left must not matter
        cache = attention.LayerCache(cache)
        results = []
        for start, end in zip([0, *splits], [*splits, length], strict=True):
            qkv = padded(torch.cat([torch.tensor(padded(t[start:end].flatten(1))) for t in (q, k, v)], 1))
            angles, out = lazy_floats(length, heads.size), lazy_floats(end - start, heads.count * heads.size)
            phases = [
                rotary.angles(frequencies.numpy(), 1.1, angles),
                rotary.rotate_and_store(qkv, heads, angles, gains.numpy(), 1e-6, cache),
                *attention.attend(
                    qkv, heads, cache, heads.size**-0.5, window, lazy_floats(MAX_PARTIALS, *heads.partial_shape), out
                ),
            ]
            run(phases, [0] * (end - start), start, table, block_size, heads.rows_per_span, enough_spans)
            results.append(out)
        return np.concatenate(results), cache.blocks[table[: -(-length // block_size)]]

    def rotated(x, gain):
        return reference.rotate(reference.rms_norm(x, gain, 1e-6), torch.arange(length), frequencies, 1.1)

    (whole, blocks), keys = attend([]), rotated(k, gains[1])
    if dtype == "float16":  # a key near a tie may have been rounded the other way
        stored = torch.tensor(blocks[:, :, 0]).unflatten(2, (heads.size, -1)).permute(0, 3, 1, 2).flatten(0, 1)[:length]
        torch.testing.assert_close(stored.float(), keys, rtol=2**-10, atol=1e-4)
        keys, v = stored.float(), v.half().float()
    assert_close(whole, reference.attend(rotated(q, gains[0]), keys, v, window).flatten(1))
    for enough_spans in (0, 2, 1000):
        assert np.array_equal(attend([1, 2, 19, 50, 51, 255, 256, 257, 509, 514, 529], enough_spans)[0], whole)


def test_a_float16_cache_holds_the_nearest_finite_value():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    exact = np.sort(halves[np.isfinite(halves)].astype(np.float32))
    ties = (exact[1:] + exact[:-1]) / 2
    extremes = np.float32([1e-30, 7e4, -1e38, np.inf, np.nan])
    values = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties), extremes])
    rows = np.resize(values, (-(-len(values) // 32), 32))
    cache = lazy_floats(len(rows), 1, 2, 32, dtype=np.float16)
    phase = rotary.rotate_and_store(
        np.tile(rows, 3), attention.Heads(1, 1, 32), rows[:, :0], [], 0, attention.LayerCache(cache)
    )
    run([phase], [0] * len(rows), block_size=1)
    for stored in (cache[:, 0, 0], cache[:, 0, 1]):
        np.testing.assert_array_equal(stored, rows.clip(-65504, 65504).astype(np.float16))


def test_conversion_rounds_as_torch_does():
    values = torch.cat([torch.randn(5000) * 100, torch.tensor([0.0, 1.00390625, 1.01171875, float("inf")])])
    for name in ("bfloat16", "float16"):
        expected = values.to(getattr(torch, name)).float().numpy()
        assert np.array_equal(convert(convert(values.numpy(), name), "float32"), expected)


def test_float16_is_exact_on_a_cpu_without_conversion_instructions(tmp_path):
    code = """
        import numpy as np
        from array import array
        from sideloop_kernels.cpu import embedding, matrix, memory, pointers, program, team

        halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
        table = halves[np.isfinite(halves)].reshape(32, -1)
        packed = matrix.Matrix(memory.Arena(), *table.shape, table.dtype)
        packed.fill(0, table)
        out, tokens = memory.lazy_floats(*table.shape), array("q", range(32))
        batch = program.ForwardPass(num_rows=32, tokens=pointers.Ints.to(tokens))
        team.Team(1, 0).run(program.Program([embedding.embed(packed, out)]), batch)
        print(np.array_equal(out, table.astype(np.float32)))
    """
    done = run_python(code, env={"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)})
    assert done.stdout == "True\n", done.stderr


@pytest.mark.slow
def test_the_disk_cache_is_reused_and_rebuilds_itself(tmp_path):
    package = shutil.copytree(
        Path(sideloop_kernels.__file__).parent, tmp_path / "sideloop_kernels", ignore=shutil.ignore_patterns("*.nb?")
    )
    cache = tmp_path / "cache"
    code = """
        import sys
        sys.path.insert(0, sys.argv[1])
        from sideloop_kernels.cpu.rowwise import activate_kernel as kernel
        print(kernel.needs_compiling(), bool(kernel.address), int(kernel._compiled.was_on_disk))
    """

    def start():
        done = run_python(code, tmp_path, env={"NUMBA_CACHE_DIR": str(cache)})
        assert done.stderr == ""
        return done.stdout.strip()

    assert start() == "True True 0"
    assert start() == "False True 1"
    for path in cache.rglob("*.nbc"):
        path.write_bytes(path.read_bytes()[:100])
    assert start() == "True True 0"
    assert start() == "False True 1"
    with (package / "cpu" / "vectors.py").open("a") as file:  # not the file that defines the kernel
        file.write("# edited\n")
    assert start() == "True True 0"
    assert len(list(cache.rglob("*.nbc"))) == 1
