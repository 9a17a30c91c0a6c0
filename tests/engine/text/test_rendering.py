"""Our own running of chat templates and reading of docstrings, against transformers'."""

import enum

import jinja2
import numpy as np
import pytest
from transformers.utils.chat_template_utils import parse_google_format_docstring

from sideloop_engine.loading.configs import chat_tokenizer
from sideloop_engine.structure.tools import _read_docstring
from tiny import TEMPLATE, make_tokenizer

TOOL = {"type": "function", "function": {"name": "f", "description": "<\u00e9>", "parameters": {"b": 1, "a": [2]}}}
CHAT = [{"role": "user", "content": " Hi <b> "}, {"role": "assistant", "content": "So, "}]
PARTS = [CHAT[0], {"role": "assistant", "content": [{"type": "text", "text": "So, "}, {"type": "image"}]}]
EACH = "{% for m in messages %}\n  "
TEMPLATES = [
    TEMPLATE,
    EACH + "{% generation %}\n{% set x = 1 %}[{{ m.content | trim }}]{% endgeneration %}{{ x }}\n{% endfor %}\n",
    EACH + "{% if loop.first %}{% continue %}{% endif %}{{ bos_token + m.content }}|{% break %}{% endfor %}",
    "{{ tools | tojson }}{{ tools | tojson(indent=2, sort_keys=true) }}{{ documents }}{{ messages[-1].content }}",
    "{% set n = namespace(self=0) %}" + EACH + "{% set n.self = n.self + 1 %}{{ n.self ~ m.content }}{% endfor %}",
    "{{ dict(a=1) }}{{ dict.fromkeys('ab') }}{{ strftime_now('%Y') | length }}{{ level }}{{ messages[1].content }}",
    {"default": "plain {{ messages[1].content }}", "tool_use": "tools {{ messages[1].content }}"},
]


def clock(zone: str):
    """Tell the time.

    Args:
        zone: Where.
    """


@pytest.mark.parametrize("template", TEMPLATES, ids=range(len(TEMPLATES)))
@pytest.mark.parametrize(
    "variables",
    [{"add_generation_prompt": True}, {"continue_final_message": True}, {"tools": [TOOL, clock], "level": 3}],
    ids=lambda variables: next(iter(variables)),
)
def test_a_template_writes_what_it_does_in_transformers(template, variables):
    theirs = make_tokenizer(template=template)
    assert chat_tokenizer(theirs).render(CHAT, **variables) == theirs.apply_chat_template(
        CHAT, tokenize=False, **variables
    )


def render(template, messages=CHAT, **variables):
    return chat_tokenizer(make_tokenizer(template=template)).render(messages, **variables)


def test_a_final_message_in_parts_is_continued_and_left_as_it_was():
    assert render("{{ messages[1].content[0].text }}!", PARTS, continue_final_message=True) == "So, "
    assert PARTS[1]["content"][0]["text"] == "So, "
    with pytest.raises(jinja2.TemplateError, match="leaves out"):
        render("{{ messages[0].content }}", continue_final_message=True)


def test_nulls_go_and_reasoning_has_each_of_its_names():
    message = {"role": "assistant", "content": None, "reasoning": "hm"}
    template = "{% set m = messages[0] %}{{ 'content' in m }} {{ m.thinking }} {{ m.reasoning_content }}"
    assert render(template, [message]) == "False hm hm"


def test_a_template_gets_only_plain_values(tmp_path):
    level = enum.Enum("Level", {"LOW": "low"}, type=str).LOW
    assert render("{{ a }} {{ b }} {{ c }}", a=level, b=np.bool_(False), c=np.zeros(2)) == "low False <ndarray>"
    for template in ("{{ path.touch() }}", "{{ dict.clear(messages[0]) }}", "{{ namespace(__html__=1) }}"):
        with pytest.raises(jinja2.TemplateError):
            render(template, path=tmp_path / "made")
    assert not (tmp_path / "made").exists()


def test_a_tokenizers_own_way_of_rendering_is_kept(tiny_folder, load):
    tokenizer = make_tokenizer()

    class Own(type(tokenizer)):
        def apply_chat_template(self, messages, **variables):
            return "own " + super().apply_chat_template(messages, **variables)

    tokenizer.__class__ = Own
    assert load(tiny_folder, tokenizer=tokenizer).generate("Hi", max_tokens=1).prompt.startswith("own ")


@pytest.mark.parametrize(
    "docstring",
    [
        "",
        "One line.",
        "Two\nlines.\n\nReturns:\n    x: not an argument",
        "Do.\n\nArgs:\n    a: The first,\n        which goes on.\n\n    b:\n        Next.\n\nRaises:\n    Error: no",
    ],
)
def test_a_docstring_reads_as_in_transformers(docstring):
    assert _read_docstring(docstring) == parse_google_format_docstring(docstring)[:2]


def test_a_docstring_may_have_types_and_colons():
    docstring = "Do.\n\nArgs:\n    a (int): Count.\n        note: even\n    b: A URL: any."
    assert _read_docstring(docstring) == ("Do.", {"a": "Count. note: even", "b": "A URL: any."})
