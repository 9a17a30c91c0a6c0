"""The settings that a chat's user can change, and what the front end is told of the model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from sideloop_engine.protocol.checks import check_keywords

from .._calls import requests
from .._calls.starting import starter_of
from .._documents.reading import MAX_FILE_BYTES
from .._handle import Handle

_ALTERNATIVES = 5


class Controls:
    def __init__(self, handle: Handle, system: str, defaults: Mapping[str, Any]) -> None:
        self.handle, self.defaults = handle, dict(defaults)
        handle.conversation(**defaults)  # a bad keyword fails here, and not at the first message
        resolved = starter_of(handle).resolved(defaults)
        self.start: dict[str, Any] = {name: resolved[name] for name in ("temperature", "top_p", "max_tokens")}
        self.start["system"] = system
        if defaults.get("tools"):
            self._encoded(tools=defaults["tools"])  # so does a tool that this model cannot be given
        if handle.thinks:
            given = defaults.get("thinking")
            self.start["thinking"] = self._thinks_unasked() if given is None else bool(given)

    def about(self) -> dict[str, Any]:
        handle = self.handle
        limits = {"context": handle.max_model_len, "max_file_bytes": MAX_FILE_BYTES}
        return {"model": handle.model_name, "takes_images": handle.takes_images, "settings": self.start, **limits}

    def settings(self, chosen: Mapping[str, Any]) -> tuple[str | None, dict[str, Any]]:
        """The system prompt, and the keywords that go over the defaults."""
        check_keywords(chosen, [*self.start, "thinking"], {})
        settings = {name: start if chosen.get(name) is None else chosen[name] for name, start in self.start.items()}
        # Left unset, max_tokens keeps room for an answer after thinking, and thinking keeps its level.
        for name in ("max_tokens", "thinking"):
            if name in settings and settings[name] == self.start[name]:
                del settings[name]
        system = str(settings.pop("system") or "")
        return system if system.strip() else None, settings

    def watched(self, chosen: Mapping[str, Any]) -> tuple[str | None, dict[str, Any]]:
        """As `settings`, for a reply whose tokens can be looked at."""
        system, settings = self.settings(chosen)
        return system, settings | {"logprobs": self.defaults.get("logprobs") or _ALTERNATIVES}

    def _encoded(self, **settings: Any) -> tuple[int, ...]:
        given = {"chat_template_kwargs": self.defaults.get("chat_template_kwargs"), **settings}
        return requests.encode(starter_of(self.handle).model(), "Hi", given).token_ids

    def _thinks_unasked(self) -> bool:
        unasked = self._encoded()
        return unasked != self._encoded(thinking=False) or unasked == self._encoded(thinking=True)
