"""How models write thinking and calls of tools. These descriptions drive both the parser and the grammars."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

NAME = "\0"  # in what a format writes, the place of a tool's or an argument's name
MARKER = re.compile(r"<[^<>\s\0]+>|\[/?[A-Z_]+\]")  # what may be a token of its own


class ThinkingFormat(NamedTuple):
    opener: str
    closer: str
    silent: tuple[str, ...] = ()  # markup around the answer
    answer_head: str = ""  # what must come before any answer


THINK_TAGS = ThinkingFormat("<think>", "</think>")
GRANITE_THINKING = THINK_TAGS._replace(silent=("<response>", "</response>"))
GEMMA_THINKING = ThinkingFormat("<|channel>thought", "<channel|>")
MISTRAL_THINKING = ThinkingFormat("[THINK]", "[/THINK]")
CHANNELS = ThinkingFormat(  # gpt-oss
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant",
    (
        *(f"<|channel|>{name}<|message|>" for name in ("final", "commentary", "analysis")),
        *(f"<|channel|>final {kind}<|message|>" for kind in ("json", "<|constrain|>json", "<|constrain|>JSON")),
        *("<|start|>assistant", "<|end|>"),
    ),
    "<|channel|>final<|message|>",
)


class Tags(NamedTuple):
    """Arguments one by one, with strings unquoted. Only a schema tells 1 from "1"."""

    opener: str  # a pattern with the group "key"
    closer: str  # a pattern
    head: str
    tail: str


@dataclass(frozen=True)
class ToolFormat:
    """A block is the opener, calls with the separator between them, and the closer. Those three are patterns."""

    opener: str  # with the group "name", unless a call is a JSON object that holds its name
    closer: str
    # What a forced call is written with.
    head: str
    tail: str = ""
    between: str | None = ""  # None if a reply has only one call
    block: tuple[str, str] = ("", "")

    separator: str | None = None
    arguments: Literal["object", "json"] | Tags = "json"
    quote: str = ""  # of strings, in a JSON whose keys are bare
    is_bare: bool = False  # nothing but its keys sets a call apart from an answer
    markers: tuple[str, ...] = ()  # further ones that it may be written with
    end: str | None = None  # a token with which the model waits for the results

    @property
    def written(self) -> tuple[str, ...]:
        tags = (self.arguments.head, self.arguments.tail) if isinstance(self.arguments, Tags) else ()
        return self.head, self.tail, *self.block, self.quote, *tags, *self.markers


def _object(key: str = "arguments") -> str:
    return f'{{"name": "{NAME}", "{key}": '


def _listing(marker: str) -> ToolFormat:
    opener = re.escape(marker) + r"\s*\[\s*"
    return ToolFormat(opener, r"\s*\]", _object(), "}", ", ", (f"{marker}[", "]"), r"\s*,\s*", "object")


HERMES = ToolFormat(  # Qwen2.5 and 3, SmolLM3 and Granite 4 too
    r"<tool_call>\s*", r"\s*</tool_call>", f"<tool_call>\n{_object()}", "}\n</tool_call>", "\n", arguments="object"
)
LLAMA = ToolFormat(
    r"\A\s*(?:<\|python_tag\|>\s*)?(?=\{)",
    r"[\s;,]*",
    _object("parameters"),
    "}",
    None,
    separator=r"[\s;,]*(?=\{)",
    arguments="object",
    is_bare=True,
    markers=("<|python_tag|>", "<tool_call>", "</tool_call>"),
)
QWEN_TAGS = ToolFormat(
    r"<tool_call>\s*<function=(?P<name>[^<>\n]+)>",
    r"\s*</function>\s*</tool_call>",
    f"<tool_call>\n<function={NAME}>\n",
    "</function>\n</tool_call>",
    "\n",
    arguments=Tags(
        r"\s*<parameter=(?P<key>[^<>\n]+)>\n?", r"\n?</parameter>", f"<parameter={NAME}>\n", "\n</parameter>\n"
    ),
)
GLM_TAGS = ToolFormat(
    r"<tool_call>(?P<name>[^<\s]+)",
    r"\s*</tool_call>",
    f"<tool_call>{NAME}",
    "</tool_call>",
    arguments=Tags(
        r"\s*<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>",
        "</arg_value>",
        f"<arg_key>{NAME}</arg_key><arg_value>",
        "</arg_value>",
    ),
)
GEMMA = ToolFormat(
    r"<\|tool_call>call:(?P<name>[^{<\s]+)",
    r"\s*<tool_call\|>",
    f"<|tool_call>call:{NAME}",
    "<tool_call|>",
    quote='<|"|>',
    end="<|tool_response>",
)
MISTRAL = ToolFormat(
    r"\[TOOL_CALLS\]\s*(?P<name>[^\[\s]+)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*",
    "",
    f"[TOOL_CALLS]{NAME}[ARGS]",
    markers=("[CALL_ID]",),
)
MISTRAL_WITH_IDS = replace(MISTRAL, head=f"[TOOL_CALLS]{NAME}[CALL_ID]a1b2c3d4e[ARGS]")
MISTRAL_LIST = _listing("[TOOL_CALLS]")
GRANITE_LIST = _listing("<|tool_call|>")
HARMONY = ToolFormat(  # gpt-oss names the tool before its channel or after it
    r"(?:<\|channel\|>\w+)? ?to=functions\.(?P<name>[^\s<]++)(?:[\w ]|<\|(?:channel|constrain)\|>)*<\|message\|>\s*",
    "",
    f"<|channel|>commentary to=functions.{NAME} <|constrain|>json<|message|>",
    between=None,
    end="<|call|>",
)
