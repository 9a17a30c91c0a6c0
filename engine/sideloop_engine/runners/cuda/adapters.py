"""An adapter as the CUDA step reads it."""

from __future__ import annotations

import torch

from ...families.spec import ModelSpec
from ...protocol.adapter import Factors
from ..packed.adapters import by_slot, by_spec_name
from ..paged.packing import PlacedAdapter


class DeviceAdapter(PlacedAdapter):
    """Its modules are the spec's slots. It keeps the factors as they came, for a runner that takes over."""

    def __init__(self, spec: ModelSpec, factors: Factors, device: torch.device) -> None:
        slots = {str(slot): pair for slot, pair in enumerate(by_slot(spec, factors))}
        super().__init__({slot: pair for slot, pair in slots.items() if pair}, slots, device)
        self.factors = by_spec_name(factors)
