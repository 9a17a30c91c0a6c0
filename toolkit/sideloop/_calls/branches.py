"""Running a request again from a chosen token, for a token view that has only its result."""

from __future__ import annotations

import dataclasses
import sys
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from sideloop_engine.errors import ClosedError
from sideloop_engine.outputs import RequestOutput
from sideloop_engine.serving.mailbox import Mailbox
from sideloop_engine.serving.request import Request

from .._bridge.stream import MailboxStream
from .._views.showing import in_kernel

if TYPE_CHECKING:
    from sideloop_engine.loading.loader import LoadedModel

_REMEMBERED = 32
# Each starter's latest requests with logprobs, and the settings that are no part of a `Request`.
# A result is plain data, so it cannot hold them itself.
_recent: weakref.WeakKeyDictionary[Any, deque[tuple[Mailbox, Any]]] = weakref.WeakKeyDictionary()


def remember(starter: Any, mailbox: Mailbox, given: Mapping[str, Any]) -> None:
    request = mailbox.request
    # A processor may keep state, and a constraint cannot start in the middle.
    can_branch = not (request.continuations or request.constraint or request.logits_processors)
    if request.sampling.logprobs and can_branch and (in_kernel() or "marimo" in sys.modules):
        settings = {name: given[name] for name in ("lora", "cache_salt") if name in given}
        _recent.setdefault(starter, deque(maxlen=_REMEMBERED)).append((mailbox, settings))


def find_branch(output: RequestOutput) -> Callable[[Sequence[int]], MailboxStream] | None:
    """What it returns does not keep the handle alive."""
    steps = output.logprobs or ()
    for starter in filter(None, [reference() for reference in _recent.keyrefs()]):
        for mailbox, settings in _recent[starter].copy():
            own = mailbox.view()[0][0].logprobs
            if 0 < len(steps) <= len(own) and own[len(steps) - 1] is steps[-1]:  # ids repeat from handle to handle
                return partial(_start, weakref.ref(starter), mailbox.request, settings)
    return None


def _start(reference: Callable[[], Any], request: Request, settings: Any, tokens: Sequence[int]) -> MailboxStream:
    if (starter := reference()) is None:
        raise ClosedError("The handle that wrote this reply is gone. Load the model, and run the cell again.")

    def make(model: LoadedModel, request_id: str, _: object) -> Request:
        return model.rules.starting_with(dataclasses.replace(request, id=request_id, n=1), tuple(tokens))

    stream: MailboxStream = starter.start(partial(starter.prepare, make, settings, streamed=True), MailboxStream)
    return stream
