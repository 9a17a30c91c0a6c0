"""How a chat template has its model think and call tools, found by trying it out."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from typing import Any

from ..errors import InvalidRequestError
from ..protocol.checks import check
from ..structure import formats
from ..structure.formats import ThinkingFormat, ToolFormat
from ..structure.tool_calls import Tools, split_tool_calls
from . import described
from .history import Needs
from .messages import Message
from .tokenizer import ChatTokenizer

Render = Callable[[list[Message], Mapping[str, Any]], str]

# Each with the values of `reasoning_effort` that may stand for it, the nearest first.
_LEVELS = {"low": ("low", "medium", "high"), "medium": ("medium", "high"), "high": ("high", "xhigh")}
SAMPLE_QUESTION: Message = {"role": "user", "content": "?"}
_SCHEMA = {"type": "object", "properties": {}}
SAMPLE_TOOLS = [{"type": "function", "function": {"name": "f", "description": "", "parameters": _SCHEMA}}]
_BY_SAMPLE = (
    formats.QWEN_TAGS,
    formats.GLM_TAGS,
    formats.GEMMA,
    formats.MISTRAL,
    formats.MISTRAL_LIST,
    formats.HARMONY,
)


class Habits:
    """Any thread may use it."""

    def __init__(self, tokenizer: ChatTokenizer, added: Collection[str], secret: str, render: Render) -> None:
        self._source, self._description = str(tokenizer.chat_template), tokenizer.response_template
        self._secret, self._render = secret, render
        self.takes_tools = bool(re.search(r"\btools\b", self._source))
        self.sample_tool_use = self._tool_use() or self._tool_use(results=False)
        self.thinking_format = self._find_thinking_format(added)

    def _try(self, messages: list[Message], **variables: Any) -> str:
        with contextlib.suppress(Exception):
            return self._render(messages, variables)
        return ""

    def _tool_use(self, count: int = 1, call_id: str = "abcdefgh", results: bool = True, **fields: Any) -> str:
        """Empty if the template refuses it."""
        ids = [f"{call_id}{number}" for number in range(count)]
        functions = [{"name": self._secret + "z" * number, "arguments": {"a": 1}} for number in range(count)]
        calls = [{"id": i, "type": "function", "function": f} for i, f in zip(ids, functions, strict=True)]
        turns = [SAMPLE_QUESTION, {"role": "assistant", "content": "", "tool_calls": calls, **fields}]
        turns += [{"role": "tool", "content": "!?!", "tool_call_id": i} for i in ids if results]
        return self._try(turns, tools=SAMPLE_TOOLS) if self.takes_tools else ""

    def _find_thinking_format(self, added: Collection[str]) -> ThinkingFormat | None:
        if formats.CHANNELS.opener in self._source:
            return formats.CHANNELS
        if "<response></response>" in self._source:
            return formats.GRANITE_THINKING
        if own := described.thinking_format(self._description):
            return own
        known = (formats.THINK_TAGS, formats.GEMMA_THINKING, formats.MISTRAL_THINKING)
        mentioned = [form for form in known if form.closer in self._source or form.opener in self._source]
        return next(iter(mentioned + [form for form in known if form.closer in added]), None)

    @cached_property
    def _switches(self) -> list[str]:
        names = [name for name in ("enable_thinking", "thinking") if name in self._source]
        return [
            n for n in names if self._try([SAMPLE_QUESTION], **{n: True}) != self._try([SAMPLE_QUESTION], **{n: False})
        ]

    @cached_property
    def _efforts(self) -> list[str]:
        """The values of `reasoning_effort` that it takes."""
        values = ("none", "low", "medium", "high", "xhigh", "unheard of") if "reasoning_effort" in self._source else ()
        switched = dict.fromkeys(self._switches, True)
        written = {v: text for v in values if (text := self._try([SAMPLE_QUESTION], reasoning_effort=v, **switched))}
        if len(set(written.values())) < 2:
            return []
        return list(_LEVELS) if "unheard of" in written else list(written)

    @property
    def thinks(self) -> bool:
        """By its template, since many a model that never thinks has the tokens for it."""
        form = self.thinking_format
        return form is not None and (
            form.opener in self._source or form.closer in self._source or bool(self._switches or self._efforts)
        )

    def thinking_variables(self, thinking: object) -> dict[str, Any]:
        if not isinstance(thinking, str) or thinking not in _LEVELS:
            if str(thinking) not in ("True", "False") or isinstance(thinking, str):
                check.refuse("thinking", thinking, "True, False, 'low', 'medium' or 'high'")
            thinking = bool(thinking)
        if thinking and not self.thinks:
            raise InvalidRequestError(f"thinking is {thinking!r}, and this model's template has no thinking. Drop it.")
        if isinstance(thinking, str):
            wanted = _LEVELS[thinking]
        elif thinking:
            wanted = _LEVELS["high"] if "none" in self._efforts and not self._switches else ()
        else:
            wanted = () if self._switches else ("none", "low")
        effort = [{"reasoning_effort": value} for value in wanted if value in self._efforts]
        return dict.fromkeys(self._switches, bool(thinking)) | next(iter(effort), {})

    def _reads_sample(self, form: ToolFormat) -> bool:
        _, calls = split_tool_calls(self.sample_tool_use, Tools(form, {self._secret: _SCHEMA}, "auto"), final=True)
        return [call.arguments for call in calls] == [{"a": 1}]

    @cached_property
    def _writes_calls(self) -> bool:
        return re.search(r"\ba\b", self.sample_tool_use.partition(self._secret)[2]) is not None

    @cached_property
    def tool_format(self) -> ToolFormat | None:
        written, name = self.sample_tool_use, re.escape(f'"{self._secret}"')
        if re.search(rf"<tool_call>\s*{{[^<]*{name}", written):
            return formats.HERMES
        if re.search(rf'{{"name": {name}, "parameters": {{"a": 1}}}}', written):
            return formats.LLAMA
        candidates = (
            *_BY_SAMPLE,
            formats.GRANITE_LIST,
            described.tool_format(self._description, written, self._secret),
        )
        if form := next((form for form in candidates if form and self._reads_sample(form)), None):
            return formats.MISTRAL_WITH_IDS if form is formats.MISTRAL and "[CALL_ID]" in written else form
        if '"a"' in written.rpartition(self._secret)[2] or self._writes_calls:
            return None
        # It cannot write a call, so go by its instructions.
        if "<tool_call>" in self._source and not re.search("<function=|<arg_key>", self._source):
            return formats.HERMES
        if formats.GRANITE_LIST.block[0][:-1] in self._source:
            return formats.GRANITE_LIST
        return formats.LLAMA if re.search(r'\\?"parameters\\?":', self._source) else None

    @cached_property
    def needs(self) -> Needs:
        why, writes = f"{self._secret}y", self._writes_calls
        by_key = why in self._tool_use(reasoning=why)
        chunk = [{"type": "thinking", "thinking": why}]
        as_chunk = self._tool_use(content=chunk)
        return Needs(
            spelt_calls=None if writes else self.tool_format,
            single_calls=writes and f"{self._secret}z" not in self._tool_use(2),
            short_ids=bool(self._tool_use()) and not self._tool_use(call_id="call_" + 20 * "0"),
            reasoning_as_chunk=not by_key and why in as_chunk and "'thinking'" not in as_chunk,
            text_or_reasoning=by_key and not self._tool_use(reasoning=why, content="."),
            late_text=why in self._tool_use(content=why).partition("!?!")[2],
        )
