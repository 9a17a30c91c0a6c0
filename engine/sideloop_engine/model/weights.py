"""Keeping a runner up to date with weights that the user may change."""

from __future__ import annotations

import hashlib
import json
import os
import threading
from collections.abc import Mapping
from typing import Any

from torch import nn

from ..checks import brief
from ..errors import LoadError
from ..runners.base import Runner, UnsupportedError
from . import live
from .snapshot import Snapshot, settings_of
from .source import LiveSource, Source, digest_of


class Weights:
    """Any thread may call any method. `update` takes a lock, so it belongs on a thread of its own."""

    def __init__(self, snapshot: Snapshot, runner: Runner, description: list[Any]) -> None:
        """`snapshot` is from before the runner read the weights, so a change meanwhile shows."""
        self.revision = 0  # the engine drops its cached prefixes when this moves
        self._snapshot, self._runner, self._description = snapshot, runner, description
        source = snapshot.source
        self._stored = "" if isinstance(source, LiveSource) else source.stored.fingerprint(description)
        self._locks: dict[int, threading.Lock] = {}  # by process id

    def is_stale(self) -> bool:
        return self._snapshot.is_stale()

    def fingerprint(self) -> str:
        source = self._snapshot.source
        if not (tensors := source.users_tensors()):
            return self._stored
        base = self._stored if source.model is None else [self._description, _portable(settings_of(source.model))]
        return hashlib.sha256(json.dumps([base, digest_of(tensors)], sort_keys=True).encode()).hexdigest()

    def refresh(self) -> None:
        with self._lock():
            if self.is_stale():  # another caller may have got here first
                self._bind(self._snapshot.source)

    def update(self, given: object) -> None:
        with self._lock():
            source = self._snapshot.source
            if isinstance(given, nn.Module):
                source = LiveSource(live.unwrap(given))
            elif isinstance(given, Mapping):
                source = source.overlaid(live.accept_state_dict(given))
            elif given is not None:
                raise LoadError(f"update_weights takes a model or a state dict, not {brief(given)}.")
            elif not source.users_tensors():
                raise LoadError("This model was loaded from files, so update_weights needs a model or a state dict.")
            self._bind(source)

    def _lock(self) -> threading.Lock:
        return self._locks.setdefault(os.getpid(), threading.Lock())

    def _bind(self, source: Source) -> None:
        if source.model is not None:
            live.check_servable(source.model)
        snapshot = Snapshot(source)
        if not self._runner.shares_weights or snapshot.wiring != self._snapshot.wiring:
            try:
                self._runner.rebind(source)
            except UnsupportedError as error:
                raise LoadError(f"The model has changed, and {error}. Call sideloop.load for a new handle.") from error
        # In this order: whoever finds the snapshot fresh must get the new weights, and no old prefix.
        self.revision += 1
        self._snapshot = snapshot


def _portable(settings: list[Any]) -> list[Any]:
    return [entry for entry in settings if entry[0] != "name_or_path"]
