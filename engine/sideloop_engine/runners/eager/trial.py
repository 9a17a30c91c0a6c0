"""Making a source's twin, and trying it out before it serves."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from ...errors import LoadError
from ...modules.copies import Twin
from ...modules.mps import one_thread_at_a_time
from ...modules.source import Source
from .context import Place, hook_layers
from .probing import PROBE_LENGTH, WritesToWeightsError, forbid_writes


@dataclass(frozen=True)
class Trial:
    """Its place is not the engine's: a capture takes in whatever any thread queues on its stream."""

    place: Place
    tokens: list[int]
    check_cancelled: Callable[[], None] | None

    def cancellable_by(self, check_cancelled: Callable[[], None] | None) -> Trial:
        return dataclasses.replace(self, check_cancelled=check_cancelled)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self.place.running(self.check_cancelled):
            yield
        self.place.synchronize()

    def twin(self, source: Source, dtype: torch.dtype | None, earlier: Twin | None = None) -> Twin:
        with one_thread_at_a_time(self.place.device):
            twin = source.twin(self.place.device, dtype, earlier)
        if twin.borrowed and self._writes_to_weights(twin):
            with one_thread_at_a_time(self.place.device):
                twin = source.twin(self.place.device, dtype, earlier, private=True)
        hook_layers(twin.module)
        if self.place.stream is not None:  # the copies were queued on this thread's usual stream
            self.place.stream.wait_stream(torch.cuda.current_stream(self.place.device))
        return twin

    def successor(self, twin: Twin, source: Source) -> Twin:
        """A twin to take another's place."""
        successor = self.twin(source, twin.cast_to, twin)
        old, new = twin.outline(), successor.outline()
        if difference := next((name for name in sorted(old | new) if old.get(name) != new.get(name)), None):
            raise LoadError(
                f"The new weights are of another model: {difference} is {new.get(difference, 'missing')}, "
                f"and was {old.get(difference, 'missing')}. Call sideloop.load for a new handle."
            )
        return successor

    def _writes_to_weights(self, twin: Twin) -> bool:
        # A model that fails is judged later, with its reason.
        try:
            with self.running(), contextlib.suppress(Exception), forbid_writes(twin.borrowed):
                twin.module(input_ids=torch.tensor([self.tokens[:PROBE_LENGTH]], device=twin.device))
        except WritesToWeightsError:
            return True
        return False
