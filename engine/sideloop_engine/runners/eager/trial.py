"""Making a source's model copy, and trying it out before it serves."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from ...errors import LoadError
from ...modules.copies import ModelCopy
from ...modules.mps import one_thread_at_a_time
from ...modules.source import Source
from .context import DeviceContext, hook_layers
from .probing import PROBE_LENGTH, WritesToWeightsError, forbid_writes


@dataclass(frozen=True)
class Trial:
    """Its context is not the engine's: a capture takes in whatever any thread queues on its stream."""

    context: DeviceContext
    tokens: list[int]
    check_cancelled: Callable[[], None] | None

    def cancellable_by(self, check_cancelled: Callable[[], None] | None) -> Trial:
        return dataclasses.replace(self, check_cancelled=check_cancelled)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self.context.running(self.check_cancelled):
            yield
        self.context.synchronize()

    def model_copy(self, source: Source, dtype: torch.dtype | None, earlier: ModelCopy | None = None) -> ModelCopy:
        with one_thread_at_a_time(self.context.device):
            model_copy = source.model_copy(self.context.device, dtype, earlier)
        if model_copy.borrowed and self._writes_to_weights(model_copy):
            with one_thread_at_a_time(self.context.device):
                model_copy = source.model_copy(self.context.device, dtype, earlier, private=True)
        hook_layers(model_copy.module)
        if self.context.stream is not None:  # the copies were queued on this thread's usual stream
            self.context.stream.wait_stream(torch.cuda.current_stream(self.context.device))
        return model_copy

    def successor(self, model_copy: ModelCopy, source: Source) -> ModelCopy:
        """A model copy to take another's place."""
        successor = self.model_copy(source, model_copy.cast_to, model_copy)
        old, new = model_copy.outline(), successor.outline()
        if difference := next((name for name in sorted(old | new) if old.get(name) != new.get(name)), None):
            raise LoadError(
                f"The new weights are of another model: {difference} is {new.get(difference, 'missing')}, "
                f"and was {old.get(difference, 'missing')}. Call sideloop.load for a new handle."
            )
        return successor

    def _writes_to_weights(self, model_copy: ModelCopy) -> bool:
        # A model that fails is judged later, with its reason.
        try:
            with self.running(), contextlib.suppress(Exception), forbid_writes(model_copy.borrowed):
                model_copy.module(input_ids=torch.tensor([self.tokens[:PROBE_LENGTH]], device=model_copy.device))
        except WritesToWeightsError:
            return True
        return False
