"""Waiting on a request's mailbox, as streams, futures and `generate` all do."""

from __future__ import annotations

import math
import os

from sideloop_engine.errors import EngineError
from sideloop_engine.protocol.checks import check
from sideloop_engine.serving.mailbox import Mailbox
from sideloop_engine.system.latch import Listeners

from .host import leave_quietly_at_exit
from .waiting import Condition, wait, wait_async


def refuse_if_inherited(mailbox: Mailbox) -> None:
    if mailbox.process_id != os.getpid() and not mailbox.ending.is_set():
        raise EngineError(
            f"Request {mailbox.request.id} belongs to the process that this one was forked from. "
            "The handle works here: submit the request again."
        )


def _prepare(mailbox: Mailbox, progressed: Condition | None) -> tuple[Condition, list[Listeners]]:
    refuse_if_inherited(mailbox)
    ended = mailbox.ending.is_set
    if progressed is None:
        return ended, [mailbox.ending.listeners]
    return lambda: ended() or progressed(), [mailbox.ending.listeners, mailbox.progress_listeners]


def wait_for(mailbox: Mailbox, progressed: Condition | None = None, timeout: float | None = None) -> bool:
    """Wait until the request ends or `progressed()`. An interrupt cancels it; running out of time does not."""
    if timeout is not None:
        timeout = check.number("timeout", timeout, lambda seconds: not math.isnan(seconds), "of seconds")
    ready, sources = _prepare(mailbox, progressed)
    try:
        return wait(ready, sources, timeout)
    except EngineError:  # the wait was refused, not interrupted
        raise
    except BaseException:
        mailbox.cancel()
        raise


async def await_for(mailbox: Mailbox, progressed: Condition | None = None) -> None:
    """Like `wait_for`. Cancelling the task cancels the request."""
    ready, sources = _prepare(mailbox, progressed)
    try:
        await wait_async(ready, sources)
    except BaseException:
        mailbox.cancel()
        raise


def raise_if_failed(mailbox: Mailbox) -> None:
    if error := mailbox.error():
        leave_quietly_at_exit()
        raise error
