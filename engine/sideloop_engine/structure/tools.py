"""Tools as users give them, brought to the form that chat templates take."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping
from typing import Any

import regex

from ..errors import InvalidRequestError
from ..protocol import limits
from ..protocol.checks import brief, check
from ..protocol.plain import as_dict, as_list
from ..protocol.schemas import drop_nulls, is_pydantic, read_schema
from .formats import NAME, ToolFormat
from .tool_calls import Tools

_SCHEMA_KEYS = ("inputSchema", "input_schema", "parameters_json_schema")  # MCP's, Anthropic's and others' names
_RESULT_KEYS = ("return", "returns", "response", "outputSchema", "output_schema")


def describe_tools(given: Any) -> list[dict[str, Any]]:
    given = as_list(given)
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
    tool = as_dict(tool)
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str) or not function["name"]:
        check.refuse(label, tool, "a function, or a dict with a 'name' and a JSON schema in 'parameters'")
    described = read_schema(label, function if function.get("parameters") else _with_parameters(label, function))
    if not isinstance(described.get("parameters", {}), dict):
        check.refuse(f"{label}['parameters']", described["parameters"], "a JSON schema as a dict")
    drop_nulls(described.get("parameters"))
    return described


def _with_parameters(label: str, function: Mapping[str, Any]) -> Mapping[str, Any]:
    """For a tool whose schema goes by another name, or that takes nothing."""
    schema = next((function[key] for key in _SCHEMA_KEYS if function.get(key) is not None), None)
    if schema is None:
        for key, value in function.items():
            holds_schema = isinstance(value, Mapping) and "properties" in value
            if key != "parameters" and (key == "properties" or (holds_schema and key not in _RESULT_KEYS)):
                raise InvalidRequestError(f"{label} has {brief(key)} and no 'parameters'. Put its JSON schema there.")
        if function.get("parameters", {}) is not None:
            return function
        schema = {"type": "object", "properties": {}}
    return {"name": function["name"], "description": function.get("description") or "", "parameters": schema}


def _describe_function(label: str, function: Any) -> dict[str, Any]:
    import pydantic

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
    summary, explanations = _read_docstring(inspect.getdoc(function) or "")
    parameters.pop("additionalProperties", None)
    for argument, schema in parameters.get("properties", {}).items():
        schema.pop("title", None)
        if argument in explanations:
            schema["description"] = explanations[argument]
    return {"name": name, "description": summary, "parameters": {"type": "object", **parameters}}


def _read_docstring(docstring: str) -> tuple[str, dict[str, str]]:
    """In Google's style: what the function does, and what each argument is."""
    summary, *sections = re.split(r"(Args|Returns|Raises):", docstring)
    explanations: dict[str, list[str]] = {}
    lines: list[str] = []
    indent = len(docstring)
    for line in dict(zip(sections[::2], sections[1::2], strict=True)).get("Args", "").splitlines():
        entry = re.fullmatch(r"(\s*)(\w+)\s*(?:\([^()]*\))?:(.*)", line)
        if entry and len(entry[1]) <= indent:  # a deeper line goes on with the entry before it
            indent, line, lines = len(entry[1]), entry[3], explanations.setdefault(entry[2], [])
        lines.append(line.strip())
    return summary.strip(), {name: " ".join(filter(None, own)) for name, own in explanations.items()}


def choose_tools(tools: list[dict[str, Any]], choice: Any, tool_format: ToolFormat) -> Tools:
    """What a reply is parsed for."""
    declared = {
        function["name"]: {"type": "object", **(function.get("parameters") or {"properties": {}})}
        for function in (tool["function"] for tool in tools)
    }
    parameters = {name: read_schema("tools", schema, closed=True) for name, schema in declared.items()}
    for name in parameters if tool_format.arguments != "object" else ():
        head = regex.match(tool_format.opener, tool_format.head.replace(NAME, name) + "<")
        if head is None or head["name"] != name:
            raise InvalidRequestError(f"This model's format cannot spell the tool {name!r}. Use letters, digits and _.")
    if choice is None or choice in ("auto", "required"):
        return Tools(tool_format, parameters, choice or "auto", declared=declared)
    name = choice.get("function", choice) if isinstance(choice, Mapping) else choice
    name = name.get("name") if isinstance(name, Mapping) else getattr(name, "__name__", name)
    if not isinstance(name, str) or name not in parameters:
        check.refuse("tool_choice", choice, f"'auto', 'required', 'none' or one of {brief(list(parameters))}")
    return Tools(tool_format, parameters, "named", name, declared=declared)
