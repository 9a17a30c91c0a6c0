"""`score`, `classify` and `embed`. Each is written once, as a generator of the streams that it waits for."""

from __future__ import annotations

import time
from collections.abc import Generator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from sideloop_engine.checks import check
from sideloop_engine.outputs import Classification, RequestOutput, Score

from . import _requests
from ._settings import PromptSettings, QueueSettings, check_settings
from ._stream import Stream

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from ._handle import Handle

T = TypeVar("T")
Reading = Generator[Stream, RequestOutput, T]

_TEXTS_PER_REQUEST = 512


def run(reading: Reading[T]) -> T:
    try:
        stream = next(reading)
        while True:
            stream = reading.send(stream.result())
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]


async def arun(reading: Reading[T]) -> T:
    try:
        stream = next(reading)
        while True:
            stream = reading.send(await stream)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]


def score(handle: Handle, prompt: object, continuations: Any, settings: Mapping[str, Any]) -> Reading[list[Score]]:
    given = check_settings(None, settings, PromptSettings)
    continuations = _requests.listed("continuations", continuations, "a list of strings, or of lists of token ids")
    output = yield handle._start(partial(_requests.scoring, prompt, continuations), given, Stream)
    return _requests.scores(continuations, output)


def classify(handle: Handle, prompt: object, labels: Any, settings: Mapping[str, Any]) -> Reading[Classification]:
    given, labels = check_settings(None, settings, PromptSettings), _requests.check_labels(labels)
    output = yield handle._start(partial(_requests.classifying, prompt, labels), given, Stream)
    return _requests.classification(labels, output)


def embed(
    handle: Handle, texts: Any, pooling: str, normalize: bool, settings: Mapping[str, Any]
) -> Reading[NDArray[Any]]:
    import numpy as np

    given, normalize = check_settings(None, settings, QueueSettings), check.flag("normalize", normalize)
    if pooling not in ("mean", "last"):
        check.refuse("pooling", pooling, "'mean' or 'last'")
    texts, rows = _requests.listed("texts", texts, "a list of texts, even for one", float("inf")), []
    if not texts:
        check.refuse("texts", texts, "a list with at least one text")
    for first in range(0, len(texts), _TEXTS_PER_REQUEST):
        started, part = time.monotonic(), texts[first : first + _TEXTS_PER_REQUEST]
        stream = handle._start(partial(_requests.embedding, part, first, pooling), given, Stream)
        yield stream
        rows.append(np.array([progress.pooled for progress in stream._mailbox.view()[0]], np.float32))
        if "timeout" in given:
            given["timeout"] = max(0.0, given["timeout"] - (time.monotonic() - started))
    result = np.concatenate(rows)
    return result / np.linalg.norm(result, axis=1, keepdims=True).clip(1e-30) if normalize else result
