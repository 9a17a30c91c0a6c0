"""What a batch does with one row: generate from it, or classify it."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from sideloop_engine.errors import InvalidRequestError
from sideloop_engine.outputs import Classification, RequestOutput
from sideloop_engine.params import CONSTRAINTS
from sideloop_engine.protocol.plain import as_dict, as_list
from sideloop_engine.protocol.schemas import read_schema
from sideloop_engine.serving.mailbox import Mailbox
from sideloop_engine.structure.reply import ReplyFormat
from sideloop_engine.structure.tools import describe_tools
from sideloop_engine.text.messages import normalize_messages
from sideloop_engine.vision.images import ImageReader

from . import requests
from .settings import PromptSettings, Settings, check_settings
from .starting import Starter

if TYPE_CHECKING:
    from sideloop_engine.loading.loader import LoadedModel
    from sideloop_engine.serving.request import Request

    from .._tables.job import TableJob

BATCH_PRIORITY = 100
BATCH_MAX_TOKENS = 2048  # unless max_tokens is given: nobody watches a row, and one that never ends holds up the batch
Outcome = RequestOutput | Classification | Exception


class RowMaker:
    """It holds no starter, since a finished batch must not keep the engine alive."""

    def __init__(self, starter: Starter, params: object, labels: Any, settings: Mapping[str, Any]) -> None:
        if not isinstance(params, Iterable):
            check_settings(params, {})
        self._labels = None if labels is None else requests.check_labels(labels)
        if labels is not None and params is not None:
            raise InvalidRequestError(
                "With labels no reply is written, so SamplingParams would have no effect. Drop them."
            )
        self._settings: dict[str, Any] = {"priority": BATCH_PRIORITY} | check_settings(
            None, settings, Settings if labels is None else PromptSettings
        )
        # What is wrong with these is wrong with every row, so the call itself should say so.
        model = starter.model()
        requests.find_adapter(model, lora := self._settings.get("lora"))
        if isinstance(lora, str | os.PathLike) and lora not in model.adapters.named and os.path.isdir(lora):
            self._settings["lora"] = os.path.abspath(lora)  # later rows may start in another working directory
        self._inside = requests.inside_of(model, self._settings)
        if "images" in self._settings:
            self._settings["images"] = self._reader(starter).read_all(self._settings["images"])
        if kind := next((kind for kind in CONSTRAINTS if kind in self._settings), None):
            model.compiler().compile(kind, self._settings[kind], ReplyFormat(), self._settings.get("cache_salt", ""))

    def table_job(self, starter: Starter, table: Any, template: Any, params: object) -> TableJob:
        from .._tables.job import TableJob  # imports narwhals

        settings = self.settings(None if isinstance(params, Iterable) else params)
        chats = starter.model().prompts.has_template and not settings.get("raw")
        return TableJob(table, template, settings, classifies=self._labels is not None, chats=chats)

    def _reader(self, starter: Starter) -> ImageReader:
        return starter.images.reader(self._settings.get("allow_local_images", True))

    def with_pictures(self, starter: Starter, prompt: Any) -> Any:
        """The prompt with its images decoded, so that a checkpoint knows them by their pixels."""
        listed = as_list(prompt) if starter.images.refusal is None else []
        are_messages = isinstance(listed, list | tuple) and listed and isinstance(as_dict(listed[0]), Mapping)
        return normalize_messages(listed, None, self._reader(starter)) if are_messages else prompt

    def settings(self, params: object) -> dict[str, Any]:
        return check_settings(params, self._settings)

    def with_adapter(self, starter: Starter, settings: dict[str, Any]) -> dict[str, Any]:
        """With the adapter itself, so that a row runs on the one that its key names, even if another takes its name."""
        lora = settings.get("lora")
        return settings | {"lora": requests.find_adapter(starter.model(), lora)} if lora else settings

    def request(self, prompt: object, model: LoadedModel, request_id: str, settings: Mapping[str, Any]) -> Request:
        """A row's request, not yet started. Its `stopping` has the limits that the row runs with."""
        if self._labels:
            return requests.classifying(prompt, self._labels, model, request_id, settings)
        return requests.generation(prompt, model, request_id, settings, BATCH_MAX_TOKENS)

    def start(self, starter: Starter, prompt: object, settings: Mapping[str, Any]) -> Mailbox:
        return starter.start(partial(starter.prepare, partial(self.request, prompt), settings), lambda mailbox: mailbox)

    def by_content(self, starter: Starter, settings: Mapping[str, Any]) -> dict[str, Any]:
        """The settings for a checkpoint's key, with each class, function and adapter replaced by what it holds now."""
        if settings.get("logits_processors"):
            raise InvalidRequestError(
                "A checkpoint cannot tell whether logits_processors have changed. Drop one of the two."
            )
        if starter.model().updater.is_hooked:
            raise InvalidRequestError(
                "This model has forward hooks, and a checkpoint cannot tell whether what they do has changed. "
                "Remove the hooks, or drop checkpoint=. A checkpoint does work with steer=."
            )
        plain = {name: value for name, value in settings.items() if name not in ("lora", "steer", "hidden_states")}
        if self._inside and self._inside.steering:
            plain["steer"] = self._inside.cache_key.hex()
        if self._inside and self._inside.layers:
            plain["hidden_states"] = sorted(self._inside.layers)
        if adapter := requests.find_adapter(starter.model(), settings.get("lora")):
            plain["lora"] = adapter.identity.hex()
        if "json_schema" in plain:  # as text, since the order of its properties shapes the reply
            plain["json_schema"] = repr(read_schema("json_schema", plain["json_schema"]))
        if "tools" in plain:
            plain["tools"] = repr(describe_tools(plain["tools"]))
        if callable(plain.get("tool_choice")):
            plain["tool_choice"] = plain["tool_choice"].__name__
        return plain | ({"labels": self._labels} if self._labels else {})

    def outcome(self, output: RequestOutput, settings: Mapping[str, Any]) -> Outcome:
        for completion in output.outputs:  # a stored row has lost its Pydantic class
            completion.json_type = requests.json_type(settings)
        return requests.classification(self._labels, output) if self._labels else output

    def table(self, outcomes: list[Outcome | None], errors: Mapping[int, Exception]) -> dict[str, list[Any]]:
        """The columns of `to_pandas`."""
        outputs = [outcome for outcome in outcomes if isinstance(outcome, RequestOutput)]
        names = ["label", "probability", "probs"] if self._labels else ["text", "finish_reason"]
        names += ["parsed"] * ("json_schema" in self._settings or any(o.outputs[0].json_type for o in outputs))
        names += ["tool_calls"] * ("tools" in self._settings)
        records = [_record(outcome, position in errors) for position, outcome in enumerate(outcomes)]
        failures = [o if isinstance(o, Exception) else errors.get(position) for position, o in enumerate(outcomes)]
        columns = {name: [record.get(name) for record in records] for name in names}
        return columns | {
            "error": [None if error is None else f"{type(error).__name__}: {error}" for error in failures]
        }


def error_of(outcome: Outcome, job: TableJob | None) -> Exception | None:
    """Why a row has no usable answer: it failed, or its JSON was cut short, or refused by its class or a column."""
    try:
        if isinstance(outcome, RequestOutput):
            job.cells(outcome) if job is not None else outcome.parsed
    except Exception as error:
        return error.with_traceback(None)
    return outcome if isinstance(outcome, Exception) else None


def without_tokens(outcome: Outcome, max_tokens: int | None) -> Outcome:
    """Prompts and token ids are most of a finished row's memory. Logprobs that were asked for keep theirs.

    So does a reply that was cut by another limit than `max_tokens`, since its tokens tell which limit that was.
    """
    if not isinstance(outcome, RequestOutput):
        return outcome
    if any(c.finish_reason == "length" and len(c.token_ids) != max_tokens for c in outcome.outputs):
        return outcome
    outputs = [dataclasses.replace(c, token_ids=c.token_ids if c.logprobs else []) for c in outcome.outputs]
    prompt_token_ids = outcome.prompt_token_ids if outcome.prompt_logprobs else []
    return dataclasses.replace(outcome, prompt=None, prompt_token_ids=prompt_token_ids, outputs=outputs)


def _record(outcome: Outcome | None, has_error: bool) -> dict[str, Any]:
    if outcome is None:
        return {"finish_reason": "abort"}
    if isinstance(outcome, Exception):
        return {"finish_reason": "error"}
    if isinstance(outcome, Classification):
        return {"label": outcome.label, "probability": outcome.probs[outcome.label], "probs": outcome.probs}
    record = {"text": outcome.text, "finish_reason": outcome.finish_reason, "tool_calls": outcome.tool_calls}
    return record if has_error else record | {"parsed": outcome.parsed}
