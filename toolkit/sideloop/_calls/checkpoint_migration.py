"""Taking over the rows of a checkpoint that was written in format version 1.

Their keys are hashes, so they can be found only as the same rows are asked for again. They know their model by a few
samples of its weights, which two models may share. So the first model to open the file that fits those samples becomes
their owner, and the file records that.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from sideloop_engine.errors import InvalidRequestError, LoadError
from sideloop_engine.outputs import RequestOutput

from .._bridge.background import BackgroundTask
from .checkpoint_file import CheckpointFile, outputs_of
from .row_keys import RowKeys

if TYPE_CHECKING:
    from sideloop_engine.loading.loader import LoadedModel
    from sideloop_engine.serving.request import Request


def _version_1_fingerprint(model: LoadedModel, check_cancelled: Callable[[], None]) -> str:
    from sideloop_engine.loading import version_1  # imports torch and transformers

    return version_1.fingerprint(model, check_cancelled)


class Version1Rows:
    """One batch's view of them. Raises InvalidRequestError if the model's files are needed, and have changed."""

    def __init__(self, file: CheckpointFile, model: LoadedModel, fingerprint: str) -> None:
        def recorded(key: str, find: Callable[[], str]) -> Any:
            if records := file.read(key):
                return records[0].get("value")
            value = find()
            file.append({"key": key, "value": value})
            return value

        def take_old_fingerprint() -> str:
            failure = f"{file.path} could not be brought to this release's format."
            try:
                return BackgroundTask(partial(_version_1_fingerprint, model), failure).result()
            except LoadError as error:
                raise InvalidRequestError(f"{error} Load the model again to resume from {file.path}.") from error

        old_fingerprint = recorded(f"version-1-name-of-{fingerprint}", take_old_fingerprint)
        self._is_owner = recorded(f"owner-of-{old_fingerprint}", lambda: fingerprint) == fingerprint
        self._file = file
        self._keys = RowKeys(old_fingerprint)
        self._eos_token_ids = model.rules.eos_token_ids

    def next_key(self, prompt: object, settings: Mapping[str, Any]) -> str:
        return self._keys.next_key(prompt, settings)

    def find(self, key: str, settings: Mapping[str, Any], request: Callable[[], Request]) -> Iterator[RequestOutput]:
        """The newest first. Version 1 holds replies that ran past the end of their turn, or that break their schema."""
        ends = () if "labels" in settings or settings.get("ignore_eos") else self._eos_token_ids
        for output, _ in outputs_of(self._file.read(key)[::-1] if self._is_owner else []):
            is_usable = True
            for completion in output.outputs:
                faults = request().faults(completion.raw_text, completion.finish_reason)
                completion.schema_error = faults.answer
                is_usable &= not faults.call and set(completion.token_ids[:-1]).isdisjoint(ends)
            if is_usable:
                yield output
