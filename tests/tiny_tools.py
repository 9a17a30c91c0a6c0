"""A tiny model whose template has tools, and a tool and a class to use with it."""

from typing import Annotated, Literal

import pydantic
import pytest

from tiny import make_tokenizer, save_model


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    age: Annotated[int, pydantic.Field(ge=0, le=30)]


_TURNS = (
    "{{ bos_token }}{% if tools %}<|turn|>system\n{{ tools | tojson }}</s>{% endif %}{% for m in messages %}"
    "<|turn|>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls or [] %}CALL{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}{# </think> #}"
)


_CALLS = {
    "hermes": '<tool_call>\n{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }} }'
    "\n</tool_call>",
    "llama": '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}{{ "}" }}',
    "other": "<tool_call><function={{ c.function.name }}>{{ c.function.arguments | tojson }}</function></tool_call>",
}


MARKERS = ["<tool_call>", "</tool_call>", "<|python_tag|>", "<think>", "</think>"]


LAMP = {"name": "lamp", "parameters": {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}}


@pytest.fixture
def serve(tmp_path, load):
    def serve(style, markers="special", **options):
        tokenizer = make_tokenizer(template=_TURNS.replace("CALL", _CALLS[style]))
        if markers != "spelt out":
            tokenizer.add_tokens(MARKERS, special_tokens=markers == "special")
        return load(save_model(tmp_path, tokenizer=tokenizer, max_position_embeddings=4096), **options)

    return serve


def calls_of(output):
    return [(call.name, call.arguments) for call in output.tool_calls]


OSLO = '{"name": "weather", "arguments": {"city": "Oslo </tool_call>"}}'
