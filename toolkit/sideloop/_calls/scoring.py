"""`score`, `classify` and `embed`. Each is written once, as the requests to make and what to make of their results."""

from __future__ import annotations

import operator
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from sideloop_engine.outputs import Classification, Score
from sideloop_engine.protocol.checks import check
from sideloop_engine.serving.mailbox import Mailbox

from .._bridge.off_loop import off_the_loop
from .._bridge.stream import MailboxStream, mailbox_of
from . import requests
from .settings import PromptSettings, QueueSettings, check_settings
from .starting import Prepared, Starter

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from .starting import MakeRequest

T = TypeVar("T")

_TEXTS_PER_REQUEST = 512


class RequestSeries(Generic[T]):
    """Requests that run one after another, within one timeout. `take` reads each, and `join` makes one result."""

    def __init__(
        self,
        makers: list[MakeRequest],
        given: Mapping[str, Any],
        take: Callable[[Mailbox], Any],
        join: Callable[[list[Any]], T] = operator.itemgetter(0),
    ) -> None:
        self._makers, self._given, self._take, self._join = makers, given, take, join
        self._started = time.monotonic()

    def run(self, starter: Starter) -> T:
        parts = []
        for make in self._makers:
            with starter.start(partial(self._prepare, starter, make), MailboxStream) as stream:
                stream.result()
            parts.append(self._take(mailbox_of(stream)))
        return self._join(parts)

    async def arun(self, starter: Starter) -> T:
        parts = []
        for make in self._makers:
            with await starter.astart(partial(self._prepare, starter, make), MailboxStream) as stream:
                await stream
            parts.append(await off_the_loop(partial(self._take, mailbox_of(stream))))
        return self._join(parts)

    def _prepare(self, starter: Starter, make: MakeRequest, now: float) -> Prepared:
        given = dict(self._given)
        if "timeout" in given and make is not self._makers[0]:
            given["timeout"] = max(0.0, given["timeout"] - (now - self._started))
        return starter.prepare(make, given, now)


def score(prompt: object, continuations: Any, settings: Mapping[str, Any]) -> RequestSeries[list[Score]]:
    given = check_settings(None, settings, PromptSettings)
    continuations = requests.listed("continuations", continuations, "a list of strings, or of lists of token ids")
    make = partial(requests.scoring, prompt, continuations)
    return RequestSeries([make], given, lambda mailbox: requests.scores(continuations, mailbox.output()))


def classify(prompt: object, labels: Any, settings: Mapping[str, Any]) -> RequestSeries[Classification]:
    given, labels = check_settings(None, settings, PromptSettings), requests.check_labels(labels)
    make = partial(requests.classifying, prompt, labels)
    return RequestSeries([make], given, lambda mailbox: requests.classification(labels, mailbox.output()))


def embed(texts: Any, pooling: str, normalize: bool, settings: Mapping[str, Any]) -> RequestSeries[NDArray[Any]]:
    import numpy as np

    given, normalize = check_settings(None, settings, QueueSettings), check.flag("normalize", normalize)
    if pooling not in ("mean", "last"):
        check.refuse("pooling", pooling, "'mean' or 'last'")
    if not (texts := requests.listed("texts", texts, "a list of texts, even for one", float("inf"))):
        check.refuse("texts", texts, "a list with at least one text")
    firsts = range(0, len(texts), _TEXTS_PER_REQUEST)
    makers: list[MakeRequest] = [
        partial(requests.embedding, texts[first : first + _TEXTS_PER_REQUEST], first, pooling) for first in firsts
    ]
    return RequestSeries(makers, given, partial(_pooled, normalize), np.concatenate)


def _pooled(normalize: bool, mailbox: Mailbox) -> NDArray[Any]:
    import numpy as np

    rows = np.array([progress.pooled for progress in mailbox.view()[0]], np.float32)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-30) if normalize else rows
