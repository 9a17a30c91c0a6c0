"""`hidden_states`, `steering` and `lens`, each as the requests to make and what to make of their results."""

from __future__ import annotations

import dataclasses
import itertools
import math
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from sideloop_engine.errors import InvalidRequestError, PromptTooLongError
from sideloop_engine.protocol import limits
from sideloop_engine.protocol.checks import check
from sideloop_engine.protocol.plan import Sampling
from sideloop_engine.serving.inside import Inside, checked_layer, checked_layers
from sideloop_engine.serving.mailbox import Mailbox
from sideloop_engine.serving.request import Request
from sideloop_engine.steering import Steering
from sideloop_engine.text.prompt import Prompt

from .._views.lens import Lens
from . import requests
from .scoring import RequestSeries
from .settings import PromptSettings, check_settings

if TYPE_CHECKING:
    from sideloop_engine.loading.loader import LoadedModel

    from .starting import MakeRequest

T = TypeVar("T")
Given = Mapping[str, Any]
_PROMPTS_PER_REQUEST = 512
_ROWS_PER_UNEMBEDDING = 64


def _listed(name: str, prompts: Any) -> list[tuple[str, Any]]:
    if not (listed := requests.listed(name, prompts, "a list of prompts, even for one", math.inf)):
        check.refuse(name, prompts, "a list with at least one prompt")
    return [(f"{name}[{index}]", prompt) for index, prompt in enumerate(listed)]


def _reading(
    named: Sequence[tuple[str, Any]], inside: Inside, model: LoadedModel, request_id: str, given: Given
) -> Request:
    prompts = []
    for name, prompt in named:
        try:
            prompts.append(requests.encode(model, prompt, given))
        except InvalidRequestError as error:
            raise type(error)(f"{name}: {error}") from None
    shared, own = (prompts[0], [()]) if len(prompts) == 1 else (Prompt(()), [each.token_ids for each in prompts])
    request = model.rules.make_scoring(request_id, shared, own, given.get("priority", 0), None)
    return dataclasses.replace(request, inside=inside)


def _readings(model: LoadedModel, named: list[tuple[str, Any]], inside: Inside, given: Given) -> Iterator[MakeRequest]:
    """A request has one set of images, so a prompt that may hold some goes alone."""

    def may_have_images(entry: tuple[str, Any]) -> bool:
        return model.tower is not None and ("images" in given or not isinstance(entry[1], str))

    for goes_alone, run in itertools.groupby(named, may_have_images):
        while group := list(itertools.islice(run, 1 if goes_alone else _PROMPTS_PER_REQUEST)):
            yield partial(_reading, group, inside)


def _each_prompt(
    model: LoadedModel,
    named: list[tuple[str, Any]],
    inside: Inside,
    given: Given,
    take: Callable[[int, dict[int, Any]], None],
    result: Callable[[], T],
) -> RequestSeries[T]:
    """`take` gets each prompt's place and its states, so that no more than one request's are held twice."""
    places = itertools.count()

    def take_request(mailbox: Mailbox) -> None:
        for progress in mailbox.view()[0]:
            take(next(places), inside.arrays(progress.states))

    return RequestSeries(list(_readings(model, named, inside, given)), given, take_request, lambda _: result())


def hidden_states(
    model: LoadedModel, prompts: Any, layers: Any, pooling: str | None, settings: Given
) -> RequestSeries[dict[int, Any]]:
    import numpy as np

    given, interior = check_settings(None, settings, PromptSettings), model.interior("hidden_states")
    if pooling not in ("last", "mean", None):
        check.refuse("pooling", pooling, "'last', 'mean' or None")
    inside = Inside.of(interior, checked_layers("layers", layers, interior), given.get("steer"), pooling)
    count = len(named := _listed("prompts", prompts))
    found: dict[int, Any] = {
        layer: np.empty((count, interior.width), np.float32) if pooling else [None] * count for layer in inside.layers
    }

    def take(place: int, states: dict[int, Any]) -> None:
        for layer, rows in states.items():
            found[layer][place] = rows

    return _each_prompt(model, named, inside, given, take, lambda: found)


def steering(model: LoadedModel, positive: Any, negative: Any, layer: Any, settings: Given) -> RequestSeries[Steering]:
    import numpy as np

    given, interior = check_settings(None, settings, PromptSettings), model.interior("steering")
    inside = Inside.of(interior, {0: checked_layer("layer", layer, interior)}, given.get("steer"), "last")
    sides, sums = (_listed("positive", positive), _listed("negative", negative)), np.zeros((2, interior.width))

    def take(place: int, states: dict[int, Any]) -> None:
        sums[int(place >= len(sides[0]))] += states[0]

    def result() -> Steering:
        return Steering(sums[0] / len(sides[0]) - sums[1] / len(sides[1]), layer)

    return _each_prompt(model, [*sides[0], *sides[1]], inside, given, take, result)


def lens(model: LoadedModel, prompt: Any, top_k: int, settings: Given) -> RequestSeries[Lens]:
    """One request reads every layer, and a second puts those rows through the model's final norm and head."""
    given, interior = check_settings(None, settings, PromptSettings), model.interior("lens")
    top_k = min(check.integer("top_k", top_k, 1, limits.MAX_LENS_ALTERNATIVES), model.rules.vocab_size)
    inside = Inside.of(interior, {layer: layer for layer in range(interior.num_layers)}, given.get("steer"))
    mailboxes: list[Mailbox] = []

    def reading(model: LoadedModel, request_id: str, given: Given) -> Request:
        request = _reading([("The prompt", requests.encode(model, prompt, given))], inside, model, request_id, given)
        if (length := len(request.prompt.token_ids)) > limits.MAX_LENS_TOKENS:
            raise PromptTooLongError(f"The prompt has {length:,} tokens, and a lens takes {limits.MAX_LENS_TOKENS:,}.")
        return request

    def unembedding(model: LoadedModel, request_id: str, given: Given) -> Request:
        (progress,), rows = mailboxes[0].view()[0], array("f")
        for layer in progress.states.layers if progress.states else ():
            rows += layer
        size = min(_ROWS_PER_UNEMBEDDING, model.rules.context_length) * interior.width
        parts = tuple(rows[start : start + size] for start in range(0, len(rows), size))
        changes: Any = {"n": len(parts), "final_states": parts, "sampling": Sampling(logprobs=top_k)}
        blank = model.rules.make_scoring(request_id, Prompt(()), [], given.get("priority", 0), None)
        return dataclasses.replace(blank, inside=Inside(interior.width), **changes)

    def result(_: object) -> Lens:
        tokens = list(mailboxes[0].request.prompt.token_ids)
        steps = [step for progress in mailboxes[1].view()[0] for step in progress.logprobs]
        names = [model.vocabulary.entry(token, 0.0, None) for token in tokens]
        return Lens.of(tokens, names, steps)

    return RequestSeries([reading, unembedding], given, mailboxes.append, result)
