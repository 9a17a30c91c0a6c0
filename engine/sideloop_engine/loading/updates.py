"""Keeping a runner up to date with weights that the user may change."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from ..adapters.store import make_adapter
from ..checkpoints import embeddings
from ..checkpoints.tensors import HeldTensor, Readable
from ..errors import LoadError, UnsupportedError
from ..protocol.adapter import Adapter
from ..protocol.checks import brief
from ..runners.base import Runner
from ..runners.current import CurrentRunner
from ..system.deferred import Deferred
from .fallback import Handover

if TYPE_CHECKING:
    from ..modules.snapshot import Snapshot
    from ..modules.source import Reopen, Source


class WeightUpdater:
    """Any thread may call any method. `update` takes a lock, so it belongs on a thread of its own.

    A model from the prepared cache has no snapshot until its first update, and until then nothing here imports torch.
    """

    def __init__(
        self,
        snapshot: Deferred[Snapshot],
        current: CurrentRunner,
        stored_embeddings: dict[str, embeddings.Sketch],
        hand_over: Handover | None,
        reopen_files: Reopen | None,
    ) -> None:
        """`snapshot` is from before the runner read the weights, so a change meanwhile shows."""
        self.revision = 0  # the engine drops its cached prefixes when this moves
        self.edition = 0  # moves before an update changes anything, where `revision` moves after
        self.own_adapter: Adapter | None = None
        self.why_no_base: str | None = None
        self._snapshot, self._current, self._hand_over = snapshot, current, hand_over
        self._stored_embeddings = stored_embeddings
        self.reopen_files = reopen_files  # None for a live model
        self._locks: dict[int, threading.Lock] = {}  # by process id
        if snapshot.value:
            self._take_adapter(snapshot.value.source)

    @property
    def _runner(self) -> Runner:
        return self._current.runner

    @property
    def source(self) -> Source:
        return self._snapshot.get().source

    def is_stale(self, is_in_use: Callable[[], bool] | None = None) -> bool:
        """Whether the user's model or state dict has changed. `Snapshot.is_stale` explains the argument."""
        return (snapshot := self._snapshot.value) is not None and snapshot.is_stale(is_in_use)

    def has_kept_to(self, edition: int, until: float) -> bool:
        """Whether every step ran on that edition, from when it was current until this `time.monotonic`."""
        shared = self._snapshot.value if self._runner.shares_weights else None
        return not (shared and shared.was_stale_by(until)) and self.edition == edition

    @property
    def is_hooked(self) -> bool:
        if (snapshot := self._snapshot.value) is None:
            return False
        from ..modules.stock import has_global_hook

        return snapshot.is_hooked or (has_global_hook() and self._runner.name not in ("fused", "cuda"))

    def has_embeddings(self, tensor: Readable) -> bool:
        """Whether this is the model's own matrix of embeddings, or its head."""
        source = self.source
        held = {name: HeldTensor.of("the model", value) for name, value in source.users_tensors().items()}
        own = (self._stored_embeddings if source.model is None else {}) | embeddings.sketch_all(held)
        return embeddings.is_among(tensor, own.values())

    def describe_users_weights(self, check_cancelled: Callable[[], None]) -> tuple[list[Any], int]:
        """For a fingerprint, with the edition that they are. This takes the lock too."""
        with self._lock():
            snapshot = self._snapshot.value
            return snapshot.describe(check_cancelled) if snapshot else [], self.edition

    def refresh(self, check_cancelled: Callable[[], None], *, was_trained: bool = False) -> None:
        """With `was_trained`, whatever takes gradients counts as changed, even if no change shows."""
        with self._lock():
            if was_trained or self.is_stale():  # another caller may have got here first
                self._bind(self.source, check_cancelled, trusts_frozen=True)

    def update(self, given: object, check_cancelled: Callable[[], None]) -> None:
        from torch import nn

        from ..modules import live
        from ..modules.source import FileSource, LiveSource

        with self._lock():
            source = self.source
            if isinstance(given, nn.Module):
                source = LiveSource(live.unwrap(given))
            elif isinstance(given, Mapping):
                source = source.overlaid(live.accept_state_dict(given))
                if isinstance(source, FileSource):
                    source = source.replace(reopen=self.reopen_files)
            elif given is not None:
                raise LoadError(f"update_weights takes a model or a state dict, not {brief(given)}.")
            elif source.model is not None:
                source = LiveSource(source.model)
            elif not source.overlay:
                raise LoadError("This model was loaded from files, so update_weights needs a model or a state dict.")
            self._bind(source, check_cancelled)

    def _take_adapter(self, source: Source) -> None:
        """A live model's plain LoRA layers are served as the default adapter, so that a request can do without."""
        from ..adapters.extraction import fitted
        from ..modules.peft_layers import active_factors, inseparable_layer, is_merged, peft_layers

        model, adapter, obstacle = source.model, None, None
        if model is not None and peft_layers(model):
            obstacle = inseparable_layer(model) if self._runner.adaptable else "its runner lacks LoRA"
            if obstacle is None and (factors := active_factors(model, source.overlay)):
                adapter = make_adapter(self._runner, fitted(source.name, factors, self._runner.adaptable))
            obstacle = obstacle or is_merged(model)
        self.own_adapter, self.why_no_base = adapter, obstacle

    def _lock(self) -> threading.Lock:
        return self._locks.setdefault(os.getpid(), threading.Lock())

    def _bind(self, source: Source, check_cancelled: Callable[[], None], trusts_frozen: bool = False) -> None:
        from ..modules import live
        from ..modules.snapshot import Snapshot

        if source.model is not None:
            live.check_servable(source.model)
        snapshot = Snapshot(source)
        check_cancelled()
        earlier = self._snapshot.get()
        self.edition += 1
        keeps_base = trusts_frozen and self.own_adapter is not None and snapshot.differs_only_in_adapter(earlier)
        if not keeps_base and (not self._runner.shares_weights or snapshot.wiring != earlier.wiring):
            try:
                self._rebind(source, check_cancelled)
            except UnsupportedError as error:
                raise LoadError(f"The model has changed, and {error}. Call sideloop.load for a new handle.") from error
        self._take_adapter(source)
        # In this order: whoever finds the snapshot fresh must get the new weights, and no old prefix.
        self.revision += 1
        self._snapshot = Deferred.ready(snapshot)

    def _rebind(self, source: Source, check_cancelled: Callable[[], None]) -> None:
        if self._hand_over and (objection := self._runner.objection_to(source)):
            with contextlib.suppress(UnsupportedError):  # if there is no room for two runners, a copy may yet fit
                return self._hand_over(source, objection, check_cancelled)
        try:
            self._runner.rebind(source, check_cancelled)
        except UnsupportedError as error:
            if self._hand_over is None or source.model is None:
                raise
            self._hand_over(source, error, check_cancelled)
