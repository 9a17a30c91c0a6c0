"""A chat template for a tekken.json that comes without one. The file's version says how Mistral lays out a chat."""

from __future__ import annotations

from collections.abc import Collection

_VERSIONS = (3, 7, 11, 13)
_UNKNOWN_VERSION = (
    "{{ raise_exception('sideloop has no chat layout for this version of tekken.json. "
    "Save a chat_template.jinja beside it, or pass raw=True to continue a text.') }}"
)

# Neighbours of one role are one message. No line's indentation or end is part of the template.
_LAYOUT = r"""
{{ bos_token }}
{% set turns = TURNS %}
{% set asked = namespace(at=[]) %}
{% for m in turns %}
  {% if m.role == 'user' and (loop.first or loop.previtem.role != 'user') %}
    {% set asked.at = asked.at + [loop.index] %}
  {% endif %}
{% endfor %}
{% for m in turns %}
  {% set goes_on = not loop.last and loop.nextitem.role == m.role %}
  {% if m.role == 'user' %}
    {% if tools and loop.index == asked.at[TOOLS_AT] %}
      [AVAILABLE_TOOLS][
      {% for tool in tools %}
        {% set f = tool.function %}
        {% set shown = {'name': f.name, 'description': f.description or '', 'parameters': f.parameters or {}} %}
        {{ {'type': 'function', 'function': shown} | tojson }}{{ '' if loop.last else ', ' }}
      {% endfor %}
      ][/AVAILABLE_TOOLS]
    {% endif %}
    {% if loop.index in asked.at %}[INST]{% endif %}
    BEFORE_QUESTION{{ m.content }}{{ '\n\n' if goes_on else '[/INST]' }}
  {% elif m.role == 'assistant' %}
    THOUGHT{{ m.content if goes_on else m.content.rstrip(' ') }}
    {% for call in m.tool_calls or [] %}ID_CHECKONE_CALL{% endfor %}
    {{ '\n\n' if goes_on and not m.tool_calls else eos_token }}
  {% elif m.role == 'tool' %}
    [TOOL_RESULTS]ONE_RESULT[/TOOL_RESULTS]
  SYSTEM_TURN
  {% endif %}
{% endfor %}
"""
_SYSTEM_TURN = "{% elif m.role == 'system' %}[SYSTEM_PROMPT]{{ m.content }}[/SYSTEM_PROMPT]"
_SYSTEM_IN_LAST_QUESTION = r"""
{% if loop.index == asked.at[-1] %}
  {% for s in messages if s.role == 'system' and s.content %}{{ s.content + '\n\n' }}{% endfor %}
{% endif %}
"""
_CALL_IN_A_LIST = """
{{ '[TOOL_CALLS][' if loop.first else ', ' }}
{{ dict(name=call.function.name, arguments=call.function.arguments, **({'id': call.id} if call.id else {})) | tojson }}
{{ ']' if loop.last else '' }}
"""
_CALL_BY_NAME = "[TOOL_CALLS]{{ call.function.name }}CALLS_ID[ARGS]{{ call.function.arguments | tojson }}"
# A result that is JSON goes in unquoted. Jinja cannot parse one, so this goes by its look.
_RESULT_AS_JSON = """
{% set text = m.content %}
{% set is_json = text[:2] in ('{"', '{}', '["', '[{', '[[', '[]') and text[-1] in '}]' %}
{% set is_json = is_json or text[:1] == '[' and text[1:2] in '-0123456789' and text[-1] == ']' %}
{% set is_json = is_json or text.lstrip('-').isdigit() and text == text | int | string %}
{% set is_json = is_json or text[-1:].isdigit() and text == text | float | string %}
{% set is_json = is_json or text in ('true', 'false', 'null') %}
{"content": {{ text if is_json else text | tojson }}, "call_id": {{ (m.tool_call_id or '') | tojson }}}
"""
# These models have seen no other ids. The refusal is how the engine learns to shorten them.
_ID_CHECK = "{% if call.id and call.id | length != 9 %}{{ raise_exception('an id must have 9 characters') }}{% endif %}"
_THOUGHT = "{% if m.reasoning_content %}[THINK]{{ m.reasoning_content }}[/THINK]{% endif %}"


def tekken_template(version: int, controls: Collection[str]) -> str:
    if version not in _VERSIONS:
        return _UNKNOWN_VERSION
    result = "{{ m.tool_call_id }}[TOOL_CONTENT]" * (version < 13) + "{{ m.content }}"
    parts = {
        "TURNS": "messages" if version >= 7 else "messages | rejectattr('role', 'eq', 'system') | list",
        "TOOLS_AT": "0" if version >= 13 else "-1",
        "SYSTEM_TURN": _SYSTEM_TURN if version >= 7 else "",
        "BEFORE_QUESTION": "" if version >= 7 else _SYSTEM_IN_LAST_QUESTION,
        "THOUGHT": _THOUGHT if "[THINK]" in controls else "",
        "ID_CHECK": _ID_CHECK if version < 13 else "",
        "ONE_CALL": _CALL_BY_NAME if version >= 11 else _CALL_IN_A_LIST,
        "CALLS_ID": "{% if call.id %}[CALL_ID]{{ call.id }}{% endif %}" if version == 11 else "",
        "ONE_RESULT": result if version >= 7 else _RESULT_AS_JSON,
    }
    template = _LAYOUT
    for name, part in parts.items():
        template = template.replace(name, part)
    return "".join(map(str.strip, template.splitlines()))
