"""From a call's checked arguments to a request. All of this runs on the caller's thread."""

from __future__ import annotations

import dataclasses
import importlib
import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from sideloop_engine.adapters import LoRARequest
from sideloop_engine.errors import InvalidRequestError
from sideloop_engine.outputs import Classification, RequestOutput, Score
from sideloop_engine.params import CONSTRAINTS
from sideloop_engine.protocol import limits
from sideloop_engine.protocol.adapter import Adapter
from sideloop_engine.protocol.checks import check
from sideloop_engine.protocol.plain import as_list
from sideloop_engine.protocol.schemas import is_pydantic
from sideloop_engine.serving.inside import Inside, checked_layers
from sideloop_engine.serving.request import Request
from sideloop_engine.text.prompt import Prompt

from .._bridge.background import BackgroundTask, run_apart
from .settings import PROMPT_KEYWORDS, sampling_params

if TYPE_CHECKING:
    from sideloop_engine.loading.loader import LoadedModel

ADAPTER_NOT_LOADED = "The adapter could not be loaded."
_CUTTING_SHORT = ("stop", "stop_token_ids", "min_tokens", "ignore_eos")
_PROCESSING = "sideloop_engine.serving.logits_processors"

Given = Mapping[str, Any]


def encode(model: LoadedModel, prompt: object, given: Given) -> Prompt:
    if isinstance(prompt, Prompt):  # a conversation has encoded it, to see whether it fits
        return prompt
    keywords = {name: given[name] for name in (*PROMPT_KEYWORDS, "cache_salt") if name in given}
    return model.prompts.encode(prompt, **keywords)


def json_type(given: Given) -> type | None:
    schema = given.get("json_schema")
    return None if schema is None else schema if is_pydantic(schema) else dict


def generation(
    prompt: object, model: LoadedModel, request_id: str, given: Given, default_max_tokens: int | None = None
) -> Request:
    """With neither `max_tokens` nor `default_max_tokens`, the reply may take what the context has left."""
    encoded, params = encode(model, prompt, given), sampling_params(given)
    request = model.rules.make_request(request_id, encoded, params, given.get("priority", 0), default_max_tokens)
    if request.logits_processors and _PROCESSING not in sys.modules:  # or the engine's thread would import torch
        run_apart(partial(importlib.import_module, _PROCESSING))
    kind, tools = next((kind for kind in CONSTRAINTS if kind in given), None), encoded.reply.tools
    must_call = tools is not None and tools.choice != "auto"
    if kind is None and not must_call:
        return model.rules.starting_with(request, given["reply_start"]) if given.get("reply_start") else request
    if given.get("reply_start"):
        raise InvalidRequestError(f"{kind or 'tool_choice'} decides how the reply starts, so reply_start cannot.")
    if must_call and kind:
        raise InvalidRequestError(f"tool_choice makes the reply a call, so {kind} would have no effect. Drop one.")
    if clash := next((name for name in _CUTTING_SHORT if given.get(name)), None):
        raise InvalidRequestError(
            f"{kind or 'tool_choice'} decides where the reply ends, so {clash} cannot. Drop {clash}."
        )
    constraint = model.compiler().compile(kind, given.get(kind or ""), encoded.reply, given.get("cache_salt", ""))
    request = dataclasses.replace(request, constraint=constraint, json_type=json_type(given))
    if limiting := [name for name in ("allowed_token_ids", "logit_bias") if given.get(name)]:
        allowed, biases = set(request.sampling.allowed_token_ids), request.sampling.logit_bias
        if not constraint.can_begin(lambda token: (not allowed or token in allowed) and biases.get(token) != -math.inf):
            raise InvalidRequestError(
                f"{' and '.join(limiting)} would rule out every token with which {kind or 'tool_choice'} lets the "
                "reply begin. Allow more tokens, or drop one of these settings."
            )
    return request


def inside_of(model: LoadedModel, given: Given) -> Inside | None:
    if "hidden_states" not in given and "steer" not in given:
        return None
    interior = model.interior("hidden_states" if "hidden_states" in given else "steer")
    layers = checked_layers("hidden_states", given["hidden_states"], interior) if "hidden_states" in given else {}
    return Inside.of(interior, layers, given.get("steer"))


def with_inside(request: Request, model: LoadedModel, given: Given) -> Request:
    """Unless it has its own, as the calls that only read states do."""
    inside = None if request.inside.width else inside_of(model, given)
    return request if inside is None else dataclasses.replace(request, inside=inside)


def listed(name: str, items: Any, wanted: str, limit: float = limits.MAX_CONTINUATIONS) -> list[Any]:
    if isinstance(items, str | bytes | Mapping) or not hasattr(items, "__iter__") or hasattr(type(items), "columns"):
        check.refuse(name, items, wanted)
    if len(items := list(as_list(items))) > limit:
        raise InvalidRequestError(f"{name} has {len(items):,} entries, and the limit is {limit:,}.")
    return items  # type: ignore[no-any-return]


def check_labels(given: Any) -> list[str]:
    labels = listed("labels", given, "a list of strings")
    if not labels or not all(isinstance(label, str) and label for label in labels) or len(set(labels)) < len(labels):
        check.refuse("labels", given, "one or more different strings that are not empty")
    return list(map(str, labels))


def scoring(prompt: object, continuations: Sequence[Any], model: LoadedModel, request_id: str, given: Given) -> Request:
    if not continuations:
        raise InvalidRequestError("continuations is empty. Pass at least one.")
    encoded = encode(model, prompt, given)
    tokens = [model.prompts.encode_continuation(f"continuations[{i}]", c, encoded) for i, c in enumerate(continuations)]
    return model.rules.make_scoring(request_id, encoded, tokens, given.get("priority", 0), None)


def scores(continuations: Sequence[Any], output: RequestOutput) -> list[Score]:
    return [
        Score(
            given if isinstance(given, str) else scored.token_ids,
            scored.cumulative_logprob or 0.0,
            scored.token_ids,
            [step[token].logprob for token, step in zip(scored.token_ids, scored.logprobs or (), strict=True)],
        )
        for given, scored in zip(continuations, output.outputs, strict=True)
    ]


def classifying(prompt: object, labels: Sequence[str], model: LoadedModel, request_id: str, given: Given) -> Request:
    encoded, continuing = encode(model, prompt, given), bool(given.get("continue_final_message"))
    encoded, tokens = model.prompts.encode_labels(encoded, labels, continuing)
    return model.rules.make_scoring(request_id, encoded, tokens, given.get("priority", 0), None)


def classification(labels: Sequence[str], output: RequestOutput) -> Classification:
    logprobs = [scored.cumulative_logprob or 0.0 for scored in output.outputs]
    peak = max(logprobs)
    weights = [math.exp(logprob - peak) for logprob in logprobs]
    total = math.fsum(weights)
    return Classification(labels[logprobs.index(peak)], {k: w / total for k, w in zip(labels, weights, strict=True)})


def embedding(
    texts: Sequence[Any], first: int, pooling: str, model: LoadedModel, request_id: str, given: Given
) -> Request:
    tokens = []
    for index, text in enumerate(texts, first):
        try:
            tokens.append(model.prompts.encode(text, raw=isinstance(text, str)).token_ids)
        except InvalidRequestError as error:
            raise type(error)(f"texts[{index}]: {error}") from None
    return model.rules.make_scoring(request_id, Prompt(()), tokens, given.get("priority", 0), pooling)


def find_adapter(
    model: LoadedModel, lora: object, finish: Callable[[BackgroundTask[Any]], Any] = BackgroundTask.result
) -> Adapter | None:
    """The adapter that `lora=` selects. One in a folder or on the Hub is loaded if need be."""
    if isinstance(lora, Adapter):  # a batch has found it already
        return lora
    if lora is None:
        return model.default_adapter or model.updater.own_adapter
    if obstacle := model.updater.why_no_base:
        raise InvalidRequestError(f"lora= cannot replace the live model's own adapter: {obstacle}.")
    if lora is False:
        return None
    source: str | os.PathLike[str]
    if isinstance(lora, LoRARequest):
        source, name = lora.lora_path or lora.lora_name, None if lora.lora_path else lora.lora_name
    elif isinstance(lora, str | os.PathLike):
        source, name = lora, lora if isinstance(lora, str) else None
    else:
        check.refuse("lora", lora, "a name from load_lora, a PEFT folder, a Hub name, a LoRARequest or False")
    if adapter := model.adapters.named.get(name or "") or model.adapters.find(source):
        return adapter
    if name is not None and "/" not in name and not os.path.isdir(name):
        raise InvalidRequestError(
            f"lora={name!r} is neither a folder nor a loaded adapter: {list(model.adapters.named)}."
        )
    loaded: Adapter = finish(BackgroundTask(partial(model.adapters.load, source, None), ADAPTER_NOT_LOADED))
    return loaded
