"""The runner that the engine sees: it hands each plan to the stages, and returns at once."""

from __future__ import annotations

import os
import socket
import weakref
from collections.abc import Awaitable, Callable, Generator, Sequence

from ..errors import LoadError
from ..modules.source import Source
from ..protocol.adapter import Adapter, Factors
from ..protocol.plan import ChunkResult, Plan, Routing
from ..runners.base import RunnerDefaults, RunnerDiedError, Spawn
from . import codec
from .links import Links
from .wire import Message


class PipelineRunner(RunnerDefaults):
    shares_weights, interior = False, None

    def __init__(self, links: Links, stages: list[Message], patience: float) -> None:
        self.name: str = stages[0]["runner"]
        self.device = ", ".join(stage["device"] for stage in stages)
        self.depth, self.embeds = len(stages), bool(stages[-1]["embeds"])
        self.attention_parity = float(stages[0]["attention_parity"])
        self.routing = Routing(*stages[0]["routing"])
        self.adaptable = {path: (shape[0], shape[1]) for s in stages for path, shape in s["adaptable"].items()}
        self.stages, self._links, self._patience, self._process_id = stages, links, patience, os.getpid()
        self._shipped: dict[str, weakref.ref[Adapter]] = {}  # the adapters that the stages hold

    def start(self, spawn: Spawn) -> None:
        if os.getpid() != self._process_id:
            raise RunnerDiedError("a pipeline's stages belong to the process that loaded it. Load after the fork")

    def execute(self, plan: Plan) -> Awaitable[Sequence[ChunkResult]]:
        self._ship_adapters(plan)
        message = {"kind": "plan", "chunks": codec.pack_plan(plan)}
        for link in self._links.links[:-1]:
            link.send(message)
        self._links.links[-1].send(message | {"samples": codec.pack_samples(plan)})
        return _Later(self._results)

    def _results(self) -> Sequence[ChunkResult]:
        return codec.unpack_results(self._replies()[-1]["results"], self._links.links[-1].name)

    def _replies(self) -> list[Message]:
        replies = self._links.replies(self._patience)
        for link, reply in zip(self._links.links, replies, strict=True):
            if "error" in reply:
                raise codec.unpack_error(reply["error"], link.name)
        return replies

    def _tell_all(self, message: Message) -> None:
        for link in self._links.links:
            link.send(message, answered=False)

    def _ship_adapters(self, plan: Plan) -> None:
        for name in [name for name, reference in self._shipped.items() if reference() is None]:
            del self._shipped[name]
            self._tell_all({"kind": "forget_adapter", "name": name})
        for chunk in plan:
            if chunk.adapter and (name := chunk.adapter.identity.hex()) not in self._shipped:
                self._shipped[name] = weakref.ref(chunk.adapter)
                for link, factors in zip(self._links.links, chunk.adapter.packed, strict=True):
                    link.send({"kind": "adapter", "name": name, "factors": factors}, answered=False)

    def pack_adapter(self, factors: Factors) -> list[Message]:
        """Each stage's part."""
        return [
            codec.pack_factors({p: pair for p, pair in factors.items() if p in s["adaptable"]}) for s in self.stages
        ]

    def alarms(self) -> list[socket.socket]:
        self._links.check()
        return [link.connection for link in self._links.links]

    def sleep(self) -> None:
        for link in self._links.links:
            link.send({"kind": "sleep"})
        self._replies()

    def rebind(self, source: Source, check_cancelled: Callable[[], None]) -> None:
        raise LoadError("A pipeline lacks update_weights. Save the weights, and load them again.")

    def interrupt(self) -> None:
        self._links.interrupt()

    def close(self) -> None:
        self._links.close()


class _Later:
    """Unlike a coroutine, it may be dropped without being awaited."""

    def __init__(self, result: Callable[[], Sequence[ChunkResult]]) -> None:
        self._result = result

    def __await__(self) -> Generator[None, None, Sequence[ChunkResult]]:
        yield from ()
        return self._result()
