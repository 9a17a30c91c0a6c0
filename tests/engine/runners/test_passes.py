"""How a long context's attention is dealt out to threads."""

import pytest

from sideloop_engine.protocol.plan import Interior
from sideloop_engine.runners.fused.passes import Shape, _split
from sideloop_kernels.cpu.attention import Span


@pytest.mark.parametrize(("window", "starts"), [(0, [0, 8, 16, 24]), (512, [0, 8, 16, 24, 29, 30, 31])])
def test_a_context_is_cut_evenly_and_a_window_by_segment(window, starts):
    pieces, [split] = _split([Span(0, 1, 0, 0)], [8000], Shape(Interior(1, 1), 16, 1, 4, window))
    assert [piece.segment for piece in pieces] == [piece.partial for piece in pieces] == starts
    assert [piece.end_segment for piece in pieces] == [*starts[1:], split.num_partials]
