"""The runner that serves a model now. `fused` or `cuda` hands over if a live model changes beyond its reach."""

from __future__ import annotations

import weakref
from typing import Any

from ..checkpoints.nesting import language_name
from ..errors import InvalidRequestError
from ..protocol.adapter import Adapter
from ..protocol.plan import Plan
from ..scheduling.scheduler import SchedulerConfig
from .base import Runner


class CurrentRunner:
    """Any thread may read it. The engine's thread starts a successor, and closes the runner before it."""

    def __init__(self, runner: Runner, scheduling: SchedulerConfig, reason: str | None = None) -> None:
        self.setup, self.reason = (runner, scheduling), reason  # one attribute, so that the two always match
        self.first: Any = runner  # which can unpack its adapters, if it has had a successor
        self._repacked: weakref.WeakKeyDictionary[Adapter, Adapter] = weakref.WeakKeyDictionary()

    @property
    def runner(self) -> Runner:
        return self.setup[0]

    @property
    def scheduling(self) -> SchedulerConfig:
        return self.setup[1]

    def hand_over(self, runner: Runner, scheduling: SchedulerConfig, reason: str) -> None:
        self.reason = reason
        self.setup = runner, scheduling  # last, since this is what the engine's thread watches

    def repack(self, plan: Plan) -> Plan:
        """With the adapters that were packed for the first runner in the successor's form."""
        if any(chunk.pooled_rows for chunk in plan) and not self.runner.embeds:
            raise InvalidRequestError(f"the {self.runner.name} runner lacks embed for this model")
        return [chunk._replace(adapter=chunk.adapter and self._repack(chunk.adapter)) for chunk in plan]

    def _repack(self, adapter: Adapter) -> Adapter:
        if adapter not in self._repacked:
            if (factors := self.first.unpack_adapter(adapter.packed)) is None:
                return adapter
            names = {language_name(module) or module: module for module in self.runner.adaptable}
            if missing := factors.keys() - names.keys():
                raise InvalidRequestError(f"the {self.runner.name} runner lacks LoRA on {min(missing)}")
            packed = self.runner.pack_adapter({names[module]: pair for module, pair in factors.items()})
            self._repacked[adapter] = Adapter(adapter.identity, packed)
        return self._repacked[adapter]

    def interrupt(self) -> None:
        for runner in {self.first, self.runner}:
            runner.interrupt()

    def close(self) -> None:
        for runner in {self.first, self.runner}:
            runner.close()
