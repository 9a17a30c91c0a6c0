"""Keeping a runner up to date with weights that the user may change."""

from __future__ import annotations

import hashlib
import json
import os
import threading
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from ..adapters.extraction import fitted
from ..adapters.store import make_adapter
from ..checkpoints import embeddings
from ..checkpoints.tensors import HeldTensor, Readable
from ..errors import LoadError, UnsupportedError
from ..modules import live
from ..modules.peft_layers import active_factors, inseparable_layer, is_merged, peft_layers
from ..modules.snapshot import Snapshot, settings_of
from ..modules.source import LiveSource, Source, digest_of
from ..modules.stock import has_global_hook
from ..protocol.checks import brief
from ..runners.base import Runner
from ..runners.current import CurrentRunner
from .fallback import Handover


class WeightUpdater:
    """Any thread may call any method. `update` takes a lock, so it belongs on a thread of its own."""

    def __init__(
        self, snapshot: Snapshot, current: CurrentRunner, description: list[Any], hand_over: Handover | None
    ) -> None:
        """`snapshot` is from before the runner read the weights, so a change meanwhile shows."""
        self.revision = 0  # the engine drops its cached prefixes when this moves
        self._snapshot, self._current, self._description, self._hand_over = snapshot, current, description, hand_over
        source = snapshot.source
        self._stored = "" if isinstance(source, LiveSource) else source.stored.fingerprint(description)
        self._stored_embeddings = {} if isinstance(source, LiveSource) else embeddings.sketch_all(source.stored.tensors)
        self._take_adapter(source)
        self._locks: dict[int, threading.Lock] = {}  # by process id

    @property
    def _runner(self) -> Runner:
        return self._current.runner

    def is_stale(self) -> bool:
        return self._snapshot.is_stale()

    @property
    def is_hooked(self) -> bool:
        return self._snapshot.is_hooked or (has_global_hook() and self._runner.name != "fused")

    def has_embeddings(self, tensor: Readable) -> bool:
        """Whether this is the model's own matrix of embeddings, or its head."""
        source = self._snapshot.source
        held = {name: HeldTensor.of("the model", value) for name, value in source.users_tensors().items()}
        own = (self._stored_embeddings if source.model is None else {}) | embeddings.sketch_all(held)
        return embeddings.is_among(tensor, own.values())

    def fingerprint(self) -> str:
        source = self._snapshot.source
        if not (tensors := source.users_tensors()):
            return self._stored
        base = self._stored if source.model is None else [self._description, _portable(settings_of(source.model))]
        return hashlib.sha256(json.dumps([base, digest_of(tensors)], sort_keys=True).encode()).hexdigest()

    def refresh(self, check_cancelled: Callable[[], None]) -> None:
        with self._lock():
            if self.is_stale():  # another caller may have got here first
                self._bind(self._snapshot.source, check_cancelled)

    def update(self, given: object, check_cancelled: Callable[[], None]) -> None:
        with self._lock():
            source = self._snapshot.source
            if isinstance(given, nn.Module):
                source = LiveSource(live.unwrap(given))
            elif isinstance(given, Mapping):
                source = source.overlaid(live.accept_state_dict(given))
            elif given is not None:
                raise LoadError(f"update_weights takes a model or a state dict, not {brief(given)}.")
            elif source.model is not None:
                source = LiveSource(source.model)
            elif not source.overlay:
                raise LoadError("This model was loaded from files, so update_weights needs a model or a state dict.")
            self._bind(source, check_cancelled)

    def _take_adapter(self, source: Source) -> None:
        """A live model's plain LoRA layers are served as the default adapter, so that a request can do without."""
        model, adapter, obstacle = source.model, None, None
        if model is not None and peft_layers(model):
            obstacle = inseparable_layer(model) if self._runner.adaptable else "its runner lacks LoRA"
            if obstacle is None and (factors := active_factors(model, source.overlay)):
                adapter = make_adapter(self._runner, fitted(source.name, factors, self._runner.adaptable))
            obstacle = obstacle or is_merged(model)
        self.own_adapter, self.why_no_base = adapter, obstacle

    def _lock(self) -> threading.Lock:
        return self._locks.setdefault(os.getpid(), threading.Lock())

    def _bind(self, source: Source, check_cancelled: Callable[[], None]) -> None:
        if source.model is not None:
            live.check_servable(source.model)
        snapshot = Snapshot(source)
        check_cancelled()
        if not self._runner.shares_weights or snapshot.wiring != self._snapshot.wiring:
            try:
                self._rebind(source, check_cancelled)
            except UnsupportedError as error:
                raise LoadError(f"The model has changed, and {error}. Call sideloop.load for a new handle.") from error
        self._take_adapter(source)
        # In this order: whoever finds the snapshot fresh must get the new weights, and no old prefix.
        self.revision += 1
        self._snapshot = snapshot

    def _rebind(self, source: Source, check_cancelled: Callable[[], None]) -> None:
        try:
            self._runner.rebind(source, check_cancelled)
        except UnsupportedError as error:
            if self._hand_over is None:
                raise
            self._hand_over(source, error, check_cancelled)


def _portable(settings: list[Any]) -> list[Any]:
    return [entry for entry in settings if entry[0] != "name_or_path"]
