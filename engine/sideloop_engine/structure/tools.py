"""Tools as users give them, brought to the form that chat templates take."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from .. import limits
from ..checks import brief, check
from ..errors import InvalidRequestError
from .schemas import is_pydantic, read_schema
from .tool_calls import ToolFormat, Tools


def describe_tools(given: Any) -> list[dict[str, Any]]:
    if not isinstance(given, list | tuple) or len(given) > limits.MAX_TOOLS:
        check.refuse("tools", given, f"a list of up to {limits.MAX_TOOLS} functions or JSON schemas")
    tools = [{"type": "function", "function": _describe(f"tools[{i}]", tool)} for i, tool in enumerate(given)]
    names = [tool["function"]["name"] for tool in tools]  # type: ignore[index]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise InvalidRequestError(f"tools has two that are named {twice!r}. Rename one.")
    return tools


def _describe(label: str, tool: Any) -> dict[str, Any]:
    if is_pydantic(tool):
        tool = {"name": tool.__name__, "description": tool.__doc__ or "", "parameters": read_schema(label, tool)}
    elif callable(tool):
        tool = _describe_function(label, tool)
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str) or not function["name"]:
        check.refuse(label, tool, "a function, or a dict with a 'name' and a JSON schema in 'parameters'")
    if "input_schema" in function:
        raise InvalidRequestError(f"{label} has 'input_schema'. Name it 'parameters'.")
    described = read_schema(label, function)
    if not isinstance(described.get("parameters", {}), dict):
        check.refuse(f"{label}['parameters']", described["parameters"], "a JSON schema as a dict")
    return described


def _describe_function(label: str, function: Any) -> dict[str, Any]:
    import pydantic
    from transformers.utils import chat_template_utils

    function = inspect.unwrap(function)
    name = getattr(function, "__name__", "<lambda>")
    if name == "<lambda>":
        raise InvalidRequestError(f"{label} has no name: {brief(function)}. Define it with def.")
    try:
        parameters = pydantic.TypeAdapter(function).json_schema()
        if parameters.get("type") != "object":
            raise TypeError("every parameter must be one that can be passed by name")
    except Exception as error:
        raise InvalidRequestError(f"{label}: the parameters of {name} have no JSON schema. {error}") from error
    summary, explanations, _ = chat_template_utils.parse_google_format_docstring(inspect.getdoc(function) or "")
    parameters.pop("additionalProperties", None)
    for argument, schema in parameters.get("properties", {}).items():
        schema.pop("title", None)
        if explanations and argument in explanations:
            schema["description"] = explanations[argument]
    return {"name": name, "description": summary or "", "parameters": {"type": "object", **parameters}}


def choose_tools(tools: list[dict[str, Any]], choice: Any, tool_format: ToolFormat) -> Tools | None:
    """What a reply is parsed for. None if it may call nothing."""
    parameters = {
        function["name"]: read_schema(
            "tools", {"type": "object", **(function.get("parameters") or {"properties": {}})}, closed=True
        )
        for function in (tool["function"] for tool in tools)
    }
    if choice == "none":
        return None
    if choice is None or choice in ("auto", "required"):
        return Tools(tool_format, parameters, choice or "auto")
    name = choice.get("function", choice) if isinstance(choice, Mapping) else choice
    name = name.get("name") if isinstance(name, Mapping) else getattr(name, "__name__", name)
    if not isinstance(name, str) or name not in parameters:
        check.refuse("tool_choice", choice, f"'auto', 'required', 'none' or one of {brief(list(parameters))}")
    return Tools(tool_format, parameters, "named", name)
