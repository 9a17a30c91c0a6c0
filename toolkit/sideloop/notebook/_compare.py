"""One prompt, streamed side by side across handles or settings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from sideloop_engine.outputs import RequestOutput
from sideloop_engine.protocol.checks import check

from .._calls.branches import find_branch
from .._calls.stream import Stream
from .._handle import Handle
from .._views.showing import widget
from .._views.stream_scene import StreamScene


class Comparison:
    """As a cell's last expression, it shows its streams live."""

    def __init__(self, streams: dict[str, Stream]) -> None:
        self.streams = streams

    def results(self) -> dict[str, RequestOutput]:
        return {label: stream.result() for label, stream in self.streams.items()}

    def show(self) -> None:
        """Show the streams from the cell's own thread, and return when all have ended."""
        StreamScene(self.streams, find_branch).show()
        self.results()

    def _ipython_display_(self) -> None:
        StreamScene(self.streams, find_branch).display(self)

    def _for_history_(self) -> Comparison:
        streams = {label: stream._for_history_() for label, stream in self.streams.items()}
        return self if streams == self.streams else Comparison(streams)

    def _display_(self) -> Any:
        return widget(StreamScene(self.streams, find_branch))


def compare(
    prompt: Any,
    handles: Handle | Sequence[Handle] | Mapping[str, Handle],
    settings: Sequence[Mapping[str, Any]] = ({},),
    **shared: Any,
) -> Comparison:
    """Start one stream for each handle and each dict of `settings`. `shared` keywords go to all of them."""
    listed = [handles] if isinstance(handles, Handle) else handles
    named = list(listed.items()) if isinstance(listed, Mapping) else [(getattr(h, "model_name", ""), h) for h in listed]
    if not named or not all(isinstance(handle, Handle) for _, handle in named):
        check.refuse("handles", handles, "a Handle, or a list or dict of them")
    if not settings or not all(isinstance(variant, Mapping) for variant in settings):
        check.refuse("settings", settings, "a list of dicts, such as [{'temperature': 0}, {'temperature': 1}]")
    streams: dict[str, Stream] = {}
    for name, handle in named:
        for variant in settings:
            words = [f"{key}={value!r}" for key, value in variant.items()]
            label = ", ".join([str(name), *words] if len(named) > 1 or not words else words)
            label = f"{label} ({len(streams) + 1})" if label in streams else label
            streams[label] = handle.stream(prompt, **{**shared, **variant})
    return Comparison(streams)
