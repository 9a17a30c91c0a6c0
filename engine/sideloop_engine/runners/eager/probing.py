"""Tools for finding out what a model does."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from ...modules.copies import storage_address
from ...system.libraries import private_member

_TEXT = (
    "The ferry left at nine, and by noon we could see three islands, each with a white tower. "
    "Nobody on board knew which was ours, so the captain asked a boy who sold bread and maps."
)
PROBE_LENGTH = 12
_DISPATCH_MODE = private_member("torch.utils._python_dispatch:TorchDispatchMode")
CAN_SPY = _DISPATCH_MODE is not None


def probe_tokens(tokenizer: Any, vocab_size: int | None) -> list[int]:
    """Twice `PROBE_LENGTH` tokens of ordinary text, on which rounding matters less than on random ones."""
    tokens = [token % (vocab_size or len(tokenizer)) for token in tokenizer.backend_tokenizer.encode(_TEXT).ids] or [0]
    return (tokens * 2 * PROBE_LENGTH)[: 2 * PROBE_LENGTH]


def agree(ours: Tensor, theirs: Tensor, dtype: torch.dtype) -> bool:
    """Whether two sets of logits [rows, vocabulary] differ by no more than rounding in `dtype` explains."""
    if ours.shape != theirs.shape:
        return False
    possible = theirs > -1e30
    ours, theirs = (logits.float().where(possible, 0) for logits in (ours, theirs))
    spread = (theirs - theirs.mean(-1, keepdim=True)).norm(dim=-1)
    errors = (ours - theirs).norm(dim=-1) / spread.clamp(min=1e-20)
    if dtype.itemsize >= 4 and ours.device.type == "cpu":
        return bool(errors.max() < 1e-3)
    # Coarse rounding can send one token to another expert, so one row proves nothing. A GPU may use TF32.
    return bool(errors.isfinite().all() and errors.median() < (0.15 if dtype.itemsize < 4 else 0.02))


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip()[:300]}"


class OperationSpy(_DISPATCH_MODE or contextlib.nullcontext):  # type: ignore[misc]
    """Shows each torch operation of this thread to a function, before it runs. It sees none unless `CAN_SPY`."""

    def __init__(self, inspect: Callable[[Any, tuple[Any, ...], dict[str, Any]], None]) -> None:
        super().__init__()
        self._inspect = inspect

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import it, for a second or two

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._inspect(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))


class WritesToWeightsError(BaseException):
    """The model changes its weights as it runs, as RWKV does. This passes the handlers that catch Exception."""


def forbid_writes(storages: Collection[int]) -> OperationSpy:
    """If torch does not show what an operation writes, that counts as a write."""
    if not CAN_SPY:
        raise WritesToWeightsError

    def inspect(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not hasattr(operation, "_schema"):
            raise WritesToWeightsError
        if any(storage_address(tensor) in storages for tensor in _written(operation, args, kwargs)):
            raise WritesToWeightsError

    return OperationSpy(inspect)


def _written(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Tensor]:
    for index, argument in enumerate(operation._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            value = args[index] if index < len(args) else kwargs.get(argument.name)
            yield from (t for t in (value if isinstance(value, list | tuple) else [value]) if isinstance(t, Tensor))
