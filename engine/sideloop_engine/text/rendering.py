"""Running a chat template in the Jinja dialect that transformers defines, without importing transformers."""

from __future__ import annotations

import dataclasses
import datetime
import functools
import json
from collections.abc import Mapping
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox
import numpy as np

from .messages import REASONING_KEYS, Message

_END_MARK = "SIDELOOP_END_OF_TEXT"


class _GenerationTag(jinja2.ext.Extension):
    """It marks the text that training learns from, and writes nothing of its own."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Namespace(jinja2.utils.Namespace):
    """Python looks up underscored attributes itself, past the sandbox, so a template may set none."""

    def __init__(self, /, *pairs: Any, **values: Any) -> None:
        jinja2.utils.Namespace.__init__(self)
        for name, value in dict(*pairs, **values).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            _fail(f"a namespace cannot have the attribute {name!r}")
        jinja2.utils.Namespace.__setitem__(self, name, value)


class _DictMaker:
    """`dict` itself would hand a template the methods that change things."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *pairs: Any, **values: Any) -> dict[Any, Any]:
        return dict(*pairs, **values)


def _fail(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@functools.lru_cache(maxsize=32)
def _compiled(template: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    functions = {"raise_exception": _fail, "strftime_now": lambda form: datetime.datetime.now().strftime(form)}
    return environment.from_string(template, functions | {"namespace": _Namespace, "dict": _DictMaker()})


def _inert(value: Any) -> Any:
    """A copy in JSON's types. The sandbox would let a template call any other object's methods."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, Mapping):
        return {_inert(key): _inert(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_inert, value))
    if isinstance(value, np.generic):
        return _inert(value.item())
    if isinstance(value, str | int | float):
        return json.loads(json.dumps(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: _inert(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return _inert(value.model_dump()) if hasattr(value, "model_dump") else f"<{type(value).__name__}>"


def _as_templates_read_it(given: Message) -> Message:
    message = {key: value for key, value in _inert(given).items() if value is not None}
    for key in filter(message.__contains__, REASONING_KEYS):
        return {"thinking": message[key]} | message | {"reasoning_content": message[key]}
    return message


def _choose(templates: str | Mapping[str, str], has_tools: bool) -> str:
    if isinstance(templates, str):
        return templates
    name = "tool_use" if has_tools and "tool_use" in templates else "default"
    return templates.get(name) or _fail(f"of its templates {sorted(templates)}, none is named 'default'")


def _schema_of(tool: Any) -> Any:
    if not callable(tool):
        return tool
    from transformers.utils.chat_template_utils import get_json_schema

    return get_json_schema(tool)


def render(
    templates: str | Mapping[str, str],
    given: list[Message],
    /,
    *,
    add_generation_prompt: bool = False,
    continue_final_message: bool = False,
    **variables: Any,
) -> str:
    tools = variables.get("tools")
    variables = _inert({"documents": None, **variables, "tools": tools and list(map(_schema_of, tools))})
    template, messages = _compiled(_choose(templates, tools is not None)), list(map(_as_templates_read_it, given))
    last_text = _mark_the_end(messages[-1]) if continue_final_message else None
    text = template.render(messages=messages, add_generation_prompt=add_generation_prompt, **variables)
    if last_text is None:
        return text
    before, mark, after = text.rpartition(_END_MARK)
    if not mark or last_text.strip() not in before:
        _fail("it leaves out some of the final message, which then cannot be continued")
    return before if after.startswith(" ") else before.rstrip()


def _mark_the_end(message: Message) -> str:
    """The text as it was. A space follows the mark, and shows whether the template trims."""
    holder, key = message, "content"
    if isinstance(message.get(key), list):
        holder, key = next((part for part in reversed(message[key]) if "text" in part), {}), "text"
    if key not in holder:
        _fail("the final message has no text to continue")
    text: str = holder[key]
    holder[key] = f"{text}{_END_MARK} "
    return text
