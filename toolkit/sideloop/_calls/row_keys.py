"""Naming a batch's rows in its checkpoint. Stored files of every format version depend on this recipe."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

from sideloop_engine.protocol.plain import as_json
from sideloop_engine.vision.picture import Picture

_WITHOUT_EFFECT = ("cache_salt", "priority", "request_id", "timeout")


class RowKeys:
    """The keys of one batch's rows. `image_processor` joins the key of each row that has a picture."""

    def __init__(self, model: str, image_processor: str = "") -> None:
        self.model = model
        self._image_processor = image_processor
        self._occurrences: Counter[str] = Counter()

    def next_key(self, prompt: object, settings: Mapping[str, Any]) -> str:
        """It uses the prompt as given, because some templates write today's date into the tokens."""
        effective = {name: value for name, value in settings.items() if name not in _WITHOUT_EFFECT}
        identity = json.dumps([self.model, prompt, effective], sort_keys=True, default=self._plain)
        digest = hashlib.sha256(identity.encode()).hexdigest()[:32]
        self._occurrences[digest] += 1  # equal rows are separate samples
        return f"{digest}-{self._occurrences[digest]}"

    def _plain(self, value: Any) -> Any:
        if isinstance(value, Picture):
            return repr(value) + self._image_processor
        with contextlib.suppress(TypeError):
            return as_json(value)
        return list(value) if isinstance(value, range) else repr(value)
