"""A load that a page can show."""

from __future__ import annotations

import os
from typing import Any

from sideloop_engine.protocol.options import parse_options
from sideloop_engine.system import progress
from sideloop_engine.system.latch import Latch

from .._handle import Handle
from .._loading import load


class Loading:
    """Stands in for a handle in `chat_interface`, so that the page is up while `run` downloads and loads the model."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        parse_options(options)
        self._model, self._options = model, options
        self.step = progress.Step("Loading the model")
        self.outcome: Latch[Handle | str] = Latch()  # or why there is none

    @property
    def model_name(self) -> str:
        return os.fspath(self._model)

    def run(self) -> Handle:
        """As `sideloop.load`. The page shows its progress, and its error."""
        try:
            with progress.watched(self._watch):
                handle = load(self._model, **self._options)
        except BaseException as error:
            self.outcome.set(str(error) or "The load was interrupted.")
            raise
        self.outcome.set(handle)
        return handle

    def _watch(self, step: progress.Step | None) -> None:
        self.step = step or progress.Step("Loading the model")
