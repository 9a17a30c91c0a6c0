"""A pass's steering and readings, in the form that the tap kernel reads."""

from __future__ import annotations

from array import array
from collections.abc import Mapping

from sideloop_kernels.cpu.pointers import Floats, Ints
from sideloop_kernels.cpu.taps import Tap

from ...protocol.plan import Chunk, Interior, States
from ..samples import Buffers


class PackedTaps:
    def __init__(self, interior: Interior, buffers: Buffers) -> None:
        self._interior, self._buffers = interior, buffers
        self.records: list[Tap] = []
        self.states: dict[int, States] = {}  # by the chunk's place in its plan, for the kernel to fill

    def add(self, index: int, chunk: Chunk, first_row: int) -> None:
        outs, reading, count = {}, chunk.reading, 0
        if reading and (count := max(0, chunk.end_position - max(reading.start, chunk.first_position))):
            blank = array("f", [0])
            layers = [total[:] for total in reading.sums] or [
                blank * (count * self._interior.width) for _ in reading.layers
            ]
            self.states[index], outs = States(count, layers), dict(zip(reading.layers, layers, strict=True))
        end_row, pools = first_row + len(chunk.token_ids), bool(reading and reading.sums)
        given = Floats(0) if chunk.final_states is None else Floats.to(chunk.final_states)
        tables = self._by_layer(chunk.steering), self._by_layer(outs)
        self.records.append(Tap(first_row, end_row, *tables, end_row - count, pools, given))

    def _by_layer(self, buffers: Mapping[int, array[float]]) -> Ints:
        if not buffers:
            return Ints(0)
        addresses = [0] * self._interior.num_layers
        for layer, buffer in buffers.items():
            addresses[layer] = Floats.to(buffer)
        return self._buffers.ints(addresses)
