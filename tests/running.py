"""Running kernels without an engine."""

from array import array

import torch

from sideloop_engine.protocol.plan import Chunk, Interior
from sideloop_engine.runners.fused.passes import PackedPlan, Shape
from sideloop_kernels.cpu.matrix import whole_pairs
from sideloop_kernels.cpu.memory import lazy_floats
from sideloop_kernels.cpu.program import Program
from sideloop_kernels.cpu.team import Team


def run(phases, tokens, first_position=0, table=None, block_size=16, rows_per_span=1, enough_spans=0, **fields):
    program = Program(phases)
    chunk = Chunk(array("q", tokens), first_position, table or range(10_000), None, **fields)
    packed = PackedPlan([chunk], Shape(Interior(1, 1), block_size, rows_per_span, enough_spans))
    Team(1, program.scratch_floats).run(program, *packed.forwards)


def padded(tensor):
    buffer = lazy_floats(len(tensor), whole_pairs(tensor.shape[1]))
    buffer[:, : tensor.shape[1]] = tensor.numpy()
    return buffer


def assert_close(buffer, expected):
    torch.testing.assert_close(torch.tensor(buffer[:, : expected.shape[1]]), expected, atol=5e-5, rtol=1e-5)
