"""When our kernels cannot serve a model: saying so, and handing a live one over if that comes about after its load."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..errors import LoadError, UnsupportedError
from ..protocol.options import LoadOptions
from ..runners.current import CurrentRunner
from ..system.progress import notify

if TYPE_CHECKING:
    from ..modules.source import Source

_COSTS = {
    "fused": "That is on the CPU, which is far slower.",
    "paged": "That is several times slower, and more so beside a busy thread.",
    "native": "That is several times slower, and has neither batching nor a prefix cache.",
}


def announce(name: str, current: CurrentRunner) -> None:
    runner = current.runner.name
    cost = "That is slower." if runner == "paged" and current.runner.device.startswith("cuda") else _COSTS[runner]
    notify(f"{name!r} runs on {runner}, since {current.reason}. {cost}")


def outline_of(config: Any) -> list[object]:
    keys = ("model_type", "vocab_size", "hidden_size", "num_hidden_layers")
    return [getattr(config.get_text_config(decoder=True), key, None) for key in keys]


class Handover:
    def __init__(
        self,
        current: CurrentRunner,
        outline: list[object],
        options: LoadOptions,
        context_length: int,
        probe_tokens: list[int],
    ) -> None:
        self._current, self._outline, self._probe_tokens = current, outline, probe_tokens
        self._options = dataclasses.replace(options, tokenizer=None, max_model_len=context_length)

    def __call__(self, source: Source, error: UnsupportedError, check_cancelled: Callable[[], None]) -> None:
        """Raises `error` again if the source is another model, or if no other runner is left that can take over."""
        import torch

        from .eager import load_eager

        if (runner := self._current.runner) is not self._current.first or outline_of(source.config) != self._outline:
            raise error
        try:
            placement = load_eager(
                source, self._options, torch.device(runner.device), self._probe_tokens, check_cancelled
            )
        except LoadError as failure:  # such as a context that only `fused` can hold
            raise error from failure
        reason = ", and ".join(filter(None, (str(error), placement.reason)))
        self._current.hand_over(placement.runner, placement.scheduling, reason)
        announce(source.name, self._current)
