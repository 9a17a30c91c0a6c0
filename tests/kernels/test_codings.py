"""Weights in codes: their values against the `gguf` package's, and their products against torch's."""

import gguf
import numpy as np
import pytest
import torch

from running import assert_close, padded, run
from sideloop_engine.checkpoints.gguf.blocks import BLOCK_TYPES
from sideloop_kernels import reference
from sideloop_kernels.cpu import embedding, linear, quantize
from sideloop_kernels.cpu.codings import Coded, Coding
from sideloop_kernels.cpu.matrix import Matrix
from sideloop_kernels.cpu.memory import Arena, lazy_floats
from sideloop_kernels.cpu.records import records_for
from sideloop_kernels.cpu.rounding import round_to
from tiny_gguf import random_blocks


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def packed(coded, inputs=None):
    matrix = Matrix(Arena(), len(coded.codes), inputs or coded.codes.shape[1], coded.coding)
    matrix.fill(0, coded)
    return matrix


def looked_up(matrix, outputs):
    run([embedding.embed(matrix, table := lazy_floats(outputs, matrix.depth))], range(outputs))
    return table[:, : matrix.inputs]


def assert_serves(matrix, weight):
    """Its rows are exactly the weight's, and its products are right and ignore the number of rows."""
    (outputs, inputs), x = weight.shape, torch.randn(61, matrix.inputs)
    assert np.array_equal(looked_up(matrix, outputs), weight)
    x[1], x[2], x[3] = 1, -1, 0  # the largest sums that bytes can have, and a row of none
    matrix.bias[:outputs] = bias = torch.randn(outputs)
    out, rounded = lazy_floats(61, matrix.width), records_for(61, inputs)
    run(linear.linear(padded(x), matrix, out, 3, rounded), [0] * 61)
    assert_close(out, (reference.round_to_int8(x).double() @ weight.double().T + bias).float())
    for rows in range(1, 15):
        fewer = lazy_floats(*out.shape)
        run(linear.linear(padded(x), matrix, fewer, 1, rounded), [0] * rows)
        assert np.array_equal(fewer[:rows], out[:rows])
        assert not fewer[rows:].any()
    x[0, 0], x[1, -1] = float("nan"), float("inf")
    run(linear.linear(padded(x), matrix, out, 1, rounded), [0] * 3)
    assert np.isnan(out[:3, :outputs]).all(1).tolist() == [True, True, False]


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (33, 17), (70, 96), (700, 201)])
def test_int8_is_right(outputs, inputs):
    weight = torch.randn(outputs, inputs) * torch.logspace(-6, 0, outputs)[:, None]
    weight[-1] = -1
    assert_serves(packed(quantize.round_to_int8(weight.numpy()), inputs), reference.round_to_int8(weight))


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_each_gguf_type_keeps_its_size_and_its_values(kind):
    block, blocks = BLOCK_TYPES[kind], random_blocks(kind, 310, 1280, spread=0.02)
    for row, octet in enumerate((0x00, 0x7F, 0x80, 0xFF)):  # the ends of every range
        blocks.view(block.layout)[row][f"f{2 if kind == 'Q6_K' else block.layout.count(',')}"] = octet
    blocks.view(block.layout)[3][f"f{0 if kind == 'Q6_K' else block.layout.count(',')}"] = 0xFF
    exact, matrix = gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind]), packed(block.decode(blocks))
    assert np.array_equal(block.decode(blocks).floats(), exact)
    assert matrix.panels.nbytes == matrix.width * blocks.shape[1]
    assert_serves(matrix, torch.from_numpy(exact))


def test_every_exponent_of_mxfp4():
    blocks = np.full((256, 17), 0x91, np.uint8)
    blocks[:, 0] = range(256)
    exact = gguf.dequantize(blocks, gguf.GGMLQuantizationType.MXFP4)
    assert np.array_equal(looked_up(packed(BLOCK_TYPES["MXFP4"].decode(blocks)), 256), exact)


@pytest.mark.parametrize(("middle", "span"), [(8, 128), (128, 64)])
def test_codes_with_zeros(middle, span):
    codes, zeros = torch.randint(0, 2 * middle, (40, 640)), torch.randint(0, 2 * middle, (40, 640 // span))
    scales = (torch.rand(zeros.shape) / middle / 20).half()
    coding = Coding(range(-middle, middle), span, offset="zero")
    coded = Coded(coding, codes.byte().numpy(), scales.numpy(), (zeros - middle).char().numpy())
    assert_serves(packed(coded), (codes - zeros.repeat_interleave(span, 1)) * scales.float().repeat_interleave(span, 1))


@pytest.mark.parametrize(
    "coding", [BLOCK_TYPES[kind].coding for kind in ("Q4_1", "Q4_K", "Q5_K")], ids=lambda c: c.span
)
def test_rounding_beats_the_nearest_code_and_minds_what_is_important(coding):
    weight, even = torch.randn(70, 512).numpy() / 50, np.ones(512, np.float32)
    weight[0], weight[1], weight[2], weight[3, 32:] = 0, 0.25, -0.25, 0
    errors = round_to(coding, weight, even).floats() - weight
    assert abs(errors[:3]).max() < 1e-3
    steps = np.ptp(weight[4:].reshape(-1, 32), axis=1) / coding.values[-1]
    assert (errors[4:] ** 2).mean() < 0.9 * (steps**2).mean() / 12
    uneven = np.where(np.arange(512) % 16, 1, 100).astype(np.float32)
    minded = round_to(coding, weight, uneven).floats() - weight
    assert (minded[:, ::16] ** 2).mean() < 0.4 * (errors[:, ::16] ** 2).mean()
    assert np.array_equal(round_to(coding, weight[20:23], even).floats() - weight[20:23], errors[20:23])
