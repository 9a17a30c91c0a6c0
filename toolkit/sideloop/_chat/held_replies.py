"""The replies that the page's server holds: those in the making, and finished ones that no tab has yet fetched.

A reply runs for as long as some tab has a lease on it. Silence ends a lease only slowly, since a tab may be offline,
asleep or throttled. A tab that closes says so, and its lease then has just enough left for a reload.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import secrets
import zlib
from typing import Any

from sideloop_engine.system.latch import Latch

from .._bridge.off_loop import off_the_loop
from .._bridge.waiting import wait_async
from .patches import patches
from .records import Reply
from .replying import Replying

SILENT_SECONDS = 1800.0
RELOAD_SECONDS = 20.0
LINGER_SECONDS = 30.0  # after a reply's end, for every tab that is awake to see it
MAX_UNFETCHED_BYTES = 64 << 20
_TICK_SECONDS = 0.5
_UPDATE_SECONDS = 0.04
_KEPT_VERSIONS = 64  # a few for each of many tabs


async def until(latch: Latch[Any], seconds: float | None = None) -> None:
    with contextlib.suppress(asyncio.TimeoutError):
        await asyncio.wait_for(wait_async(latch.is_set, [latch.listeners]), seconds)


class _Held:
    def __init__(self, replying: Replying, tab: str) -> None:
        self.replying = replying
        self.seconds_left = {tab: SILENT_SECONDS}  # by tab
        self.closed_tabs: set[str] = set()
        self.sent: dict[int, Reply] = {}  # the latest few, since each tab is at a version of its own
        self.version = 0
        self.is_fetched = False
        self.why_stopped = ""

    def state(self) -> Reply:
        state = self.replying.state()
        return {**state, "note": f"{state['note']} {self.why_stopped}".strip()}

    def packed(self) -> bytes:
        return zlib.compress(json.dumps(self.state()).encode(), level=1)

    async def run_while_leased(self) -> None:
        """Leases run down by ticks and not by the clock, so time in which this server was suspended does not count."""
        while not self.replying.ended.is_set():
            if all(left <= 0 for left in self.seconds_left.values()):
                silence = f"was not heard from for {SILENT_SECONDS / 60:.0f} minutes"
                fate = "was closed" if self.closed_tabs.issuperset(self.seconds_left) else silence
                self.why_stopped = f"The reply was stopped, since its tab {fate}."
                return
            self.seconds_left = {tab: left - _TICK_SECONDS for tab, left in self.seconds_left.items() if left > 0}
            await until(self.replying.ended, _TICK_SECONDS)


class HeldReplies:
    """Its methods run on the server's loop. A reply's id is a secret between it and the browser that asked."""

    def __init__(self) -> None:
        self._held: dict[str, _Held] = {}
        self._unfetched: dict[str, bytes] = {}  # compressed, and the oldest first
        self._tasks: set[asyncio.Task[None]] = set()

    def add(self, replying: Replying, tab: str) -> str:
        reply_id = secrets.token_urlsafe()
        self._held[reply_id] = _Held(replying, tab)
        task = asyncio.create_task(self._hold(reply_id))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return reply_id

    async def news(self, reply_id: str, tab: str, version: int | None) -> dict[str, Any]:
        """What has changed since `version`. A tab that has no recent one gets the whole reply.

        It does not wait for news, since all of a browser's tabs share six connections.
        """
        if packed := self._unfetched.get(reply_id):
            state = await off_the_loop(lambda: json.loads(zlib.decompress(packed)))
            return {"patches": list(patches(None, state, [])), "version": None}
        if (held := self._held.get(reply_id)) is None:
            return {"gone": True}
        if tab not in held.closed_tabs:  # a tab's last question can arrive after its farewell
            held.seconds_left[tab] = SILENT_SECONDS
        await until(held.replying.ended, _UPDATE_SECONDS)
        state = await off_the_loop(held.state)
        found = list(patches(None if version is None else held.sent.get(version), state, []))
        if not found:
            return {"patches": [], "version": version}
        held.version += 1
        held.sent[held.version] = state
        held.sent.pop(held.version - _KEPT_VERSIONS, None)
        return {"patches": found, "version": held.version}

    def stop(self, reply_id: str, *, is_fetched: bool) -> None:
        """One that `is_fetched` need not be kept, once the other tabs have had time to see its end."""
        if held := self._held.get(reply_id):
            held.replying.stop()
            held.is_fetched |= is_fetched
        elif is_fetched:
            self._unfetched.pop(reply_id, None)

    def leave(self, tab: str) -> None:
        for held in self._held.values():
            if tab in held.seconds_left:
                held.seconds_left[tab] = RELOAD_SECONDS
                held.closed_tabs.add(tab)

    async def _hold(self, reply_id: str) -> None:
        held = self._held[reply_id]
        try:
            await held.run_while_leased()
        finally:  # also when the server closes, which cancels its tasks
            held.replying.stop()
        await asyncio.sleep(LINGER_SECONDS)
        try:
            if not held.is_fetched:
                self._keep(reply_id, await off_the_loop(held.packed))
        finally:
            del self._held[reply_id]

    def _keep(self, reply_id: str, packed: bytes) -> None:
        self._unfetched[reply_id] = packed
        while sum(map(len, self._unfetched.values())) > MAX_UNFETCHED_BYTES:
            del self._unfetched[next(iter(self._unfetched))]
