"""What `Conversation.run` does between replies: calling the user's functions, and deciding whether to go on."""

from __future__ import annotations

import contextlib
import functools
import inspect
import json
import logging
import warnings
from collections.abc import Awaitable, Callable, Iterator, Mapping
from functools import partial
from typing import Any

from sideloop_engine.errors import InvalidRequestError
from sideloop_engine.outputs import RequestOutput, ToolCall
from sideloop_engine.protocol.checks import brief, check
from sideloop_engine.protocol.plain import as_json, as_list

from .._bridge.user_code import on_a_loop, on_a_thread

Function = Callable[..., Any]

MAX_TURNS = 8
_NOT_CALLED = "Error: the run was stopped, so this call was not made."
_INTERRUPTED = "Error: this call was interrupted before it gave a result. It may have had an effect."
_logger = logging.getLogger("sideloop")


def unanswered(call: ToolCall) -> dict[str, Any]:
    return {"role": "tool", "tool_call_id": call.id, "name": call.name, "content": _NOT_CALLED}


def is_unanswered(result: Mapping[str, Any]) -> bool:
    return result["content"] in (_NOT_CALLED, _INTERRUPTED)


def are_functions(tools: Any) -> bool:
    """As against descriptions of tools, which the caller answers."""
    return all(map(_is_function, as_list(tools) or ()))


def _is_function(tool: object) -> bool:
    return callable(tool) and not isinstance(tool, type) and not inspect.isasyncgenfunction(tool)


class ToolLoop:
    def __init__(self, settings: dict[str, Any], max_turns: int) -> None:
        self.settings = settings  # of the next reply
        self.results: list[dict[str, Any]] = []  # the history's messages for the last reply's calls, to be filled in
        self.is_over = self.is_out_of_turns = False
        self._max_turns = self._turns_left = check.integer("max_turns", max_turns, 1)
        self._functions = _by_name(settings.get("tools"))

    def call_functions(self, output: RequestOutput) -> None:
        for result, function, arguments in self._calls(output):
            text = _call(function, arguments)
            result["content"] = text if isinstance(text, str) else on_a_loop(partial(_awaited, function, text))

    async def acall_functions(self, output: RequestOutput) -> None:
        for result, function, arguments in self._calls(output):
            call = partial(_call, function, arguments)
            text = call() if inspect.iscoroutinefunction(function) else await on_a_thread(call)
            result["content"] = text if isinstance(text, str) else await _awaited(function, text)

    def goes_on(self, output: RequestOutput) -> bool:
        self._turns_left -= 1
        is_waiting = bool(output.tool_calls) and not self._is_stopped(output)
        self.is_over = not (is_waiting and self._turns_left)
        self.is_out_of_turns = is_waiting and self.is_over
        self.settings.pop("images", None)
        self.settings.pop("reply_start", None)
        self.settings["tool_choice"] = "auto"  # a model that must always call could never answer
        return not self.is_over

    def warn_if_out_of_turns(self) -> None:
        if self.is_out_of_turns:
            warnings.warn(
                f"The model is still calling tools after max_turns={self._max_turns}. Call run() to go on.",
                stacklevel=3,
            )

    def _is_stopped(self, output: RequestOutput) -> bool:
        return self.is_over or output.finish_reason == "abort"

    def _calls(self, output: RequestOutput) -> Iterator[tuple[dict[str, Any], Function, dict[str, Any]]]:
        """One at a time, since a later call may count on what an earlier one did."""
        for call, result in zip(output.tool_calls, self.results, strict=False):
            if self._is_stopped(output):
                return
            result["content"] = _INTERRUPTED
            yield result, self._functions[call.name], call.arguments


def _by_name(tools: Any) -> dict[str, Function]:
    if not isinstance(tools := as_list(tools), list | tuple | None):
        check.refuse("tools", tools, "a list of functions")
    for i, tool in enumerate(tools or ()):
        if not _is_function(tool):
            raise InvalidRequestError(
                f"tools[{i}] is {brief(tool)}, and run needs a function that returns a result. "
                "Pass one, or use generate and answer its tool_calls yourself."
            )
    return {getattr(inspect.unwrap(tool), "__name__", ""): tool for tool in tools or ()}


def _call(function: Function, arguments: Mapping[str, Any]) -> str | Awaitable[Any]:
    """The text for the model, unless the function has left something to await."""
    import pydantic

    # It stands in, so that errors in the arguments differ from those of the function itself.
    collect: Any = functools.wraps(function)(lambda *positional, **named: partial(function, *positional, **named))

    try:
        bound = pydantic.TypeAdapter(collect).validate_json(json.dumps(arguments))
    except pydantic.ValidationError as error:
        faults = [f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors()]
        return _encodable(f"Error: invalid arguments. {'; '.join(faults)}")
    except Exception as error:  # from a validator
        return _failure(function, error)
    try:
        returned = bound()
        return returned if inspect.isawaitable(returned) else _as_text(returned)
    except Exception as error:
        return _failure(function, error)


async def _awaited(function: Function, pending: Awaitable[Any]) -> str:
    try:
        return _as_text(await pending)
    except Exception as error:
        return _failure(function, error)


def _failure(function: Function, error: Exception) -> str:
    _logger.info("The tool %s raised an error, which goes to the model.", brief(function), exc_info=error)
    return _encodable(f"Error: {type(error).__name__}: {error}".removesuffix(": "))


def _as_text(returned: Any) -> str:
    import pydantic_core

    if isinstance(returned, Iterator):  # a generator runs now, and its error is the function's
        returned = list(returned)
    if not isinstance(returned, str):
        with contextlib.suppress(ValueError, TypeError):  # such as a cycle, or bytes that are no text
            returned = json.dumps(pydantic_core.to_jsonable_python(returned, fallback=_plain), ensure_ascii=False)
    return _encodable(str(returned))


def _plain(value: Any) -> Any:
    if hasattr(value, "reset_index"):  # pandas, whose index may hold a group's key, and whose nulls are of many kinds
        if any(value.index.names) or value.index.dtype.kind != "i":
            value = value.reset_index()
        value = value.astype(object).where(value.notna(), None)
    try:
        return as_json(value)
    except TypeError:
        return str(value)


def _encodable(text: str) -> str:
    """A file's name can hold a lone surrogate, which no later prompt could."""
    return text.encode(errors="replace").decode()
