"""One batch's use of a checkpoint: naming its rows, finding those that are done, and claiming the others."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from sideloop_engine.outputs import RequestOutput
from sideloop_engine.system.latch import Latch

from .._bridge.waiting import wait
from .checkpoint_file import CheckpointFile, outputs_of
from .checkpoint_migration import Version1Rows
from .row_keys import RowKeys
from .rows import RowMaker
from .starting import Starter

if TYPE_CHECKING:
    from sideloop_engine.serving.request import Request


class Claim(NamedTuple):
    """A batch's hold on one row, which keeps other batches off it."""

    key: str
    position: int
    limits: dict[str, int | None]  # what decides how long its reply may get
    is_models_own: Callable[[float], bool]  # whether, up to that moment, the weights were those that the key names
    find_in_version_1: Callable[[Callable[[], Request]], Iterator[RequestOutput]]


class SavedRows:
    """Opened on the caller's thread, after which one thread claims and finds rows, and another saves them.

    It holds no starter, since a finished batch must not keep the engine alive.
    """

    def __init__(self, path: str | os.PathLike[str], starter: Starter, maker: RowMaker) -> None:
        self._maker = maker
        self._fingerprint = starter.fingerprint()
        self._keys = RowKeys(self._fingerprint.model, self._fingerprint.image_processor)
        maker.by_content(starter, maker.settings(None))  # fails here, and not in every row
        self.path = Path(os.path.realpath(os.path.expanduser(path)))
        self._file = CheckpointFile.open(self.path, self)
        self._version_1: Version1Rows | None = None
        try:
            if self._file.has_version_1_rows:
                self._version_1 = Version1Rows(self._file, starter.model(), self._fingerprint.model)
        except BaseException:
            self.close()
            raise

    def claim(
        self, starter: Starter, position: int, prompt: object, settings: Mapping[str, Any], cancelled: Latch[bool]
    ) -> Claim | None:
        """Wait until no other batch is doing this row, and keep others off it until `release`. None on a cancel."""
        model = starter.model()
        if model.updater.edition != self._fingerprint.edition:
            self._follow_update(starter)
        content = self._maker.by_content(starter, settings)
        # A reply that ended by itself is the same under any limit that it fits, so `find` looks at max_tokens instead.
        key = self._keys.next_key(prompt, {name: value for name, value in content.items() if name != "max_tokens"})
        earlier = self._version_1
        claim = Claim(
            key,
            position,
            {"max_tokens": settings.get("max_tokens"), "max_model_len": model.rules.context_length},
            partial(model.updater.has_kept_to, self._fingerprint.edition),
            partial(earlier.find, earlier.next_key(prompt, content), content) if earlier else lambda _: iter(()),
        )
        wait(lambda: cancelled.is_set() or self._file.claim(key, self), [cancelled.listeners, self._file.claim_ended])
        return None if cancelled.is_set() else claim

    def _follow_update(self, starter: Starter) -> None:
        before, self._fingerprint = self._fingerprint, starter.fingerprint()
        if self._fingerprint != before:
            self._keys.model = self._fingerprint.model
            self._version_1 = None

    def release(self, claim: Claim) -> None:
        self._file.release(claim.key, self)

    def find(self, claim: Claim, make_request: Callable[[], Request]) -> Iterator[RequestOutput]:
        """The saved replies that this row could get now. `make_request` is slow, and is called only if need be."""
        request = cache(make_request)
        saved = list(outputs_of(self._file.read(claim.key)))
        for output, record in saved:
            if record.get("limits") == claim.limits or _suits(output, request(), record.get("thinking_tokens")):
                yield output
        if any(record.get("limits") == claim.limits for _, record in saved):
            return  # so any row of version 1 has been taken over already
        for output in claim.find_in_version_1(request):
            if _suits(output, request(), request().stopping.thinking_tokens):
                self._append(claim, request(), output)
                yield output

    def save(self, claim: Claim, request: Request, output: RequestOutput, ended_by: float) -> None:
        """A row that was under way as the weights changed is of neither model, and is left out."""
        try:
            is_models_own = claim.is_models_own(ended_by)
        except RuntimeError:  # of torch's, as the user changes the model. The batch must still get the row
            is_models_own = False
        if is_models_own:
            self._append(claim, request, output)

    def _append(self, claim: Claim, request: Request, output: RequestOutput) -> None:
        place = {"key": claim.key, "position": claim.position}
        limits = {"limits": claim.limits, "thinking_tokens": request.stopping.thinking_tokens}
        self._file.append(place | limits | {"output": output.to_dict()})

    def close(self) -> None:
        self._file.leave(self)


def _suits(output: RequestOutput, request: Request, thinking_tokens: int | None) -> bool:
    """Whether this request's limits would leave the output as it is. Its own thinking had up to `thinking_tokens`."""
    if request.continuations:  # labels are scored, and no limit cuts them
        return True
    stopping = request.stopping
    budgets = {thinking_tokens, stopping.thinking_tokens}
    for completion in output.outputs:
        length = len(completion.token_ids)
        if length > stopping.max_tokens or (completion.finish_reason == "length" and length < stopping.max_tokens):
            return False
        if completion.reasoning and len(budgets) > 1 and any(each is not None and length > each for each in budgets):
            return False  # one of the budgets may close its thinking where the other does not
    return True
