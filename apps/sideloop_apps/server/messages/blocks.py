"""The blocks of a message's content, each of which becomes a piece of a chat message.

Clients send back whole blocks, with marks for caching, so fields that are unknown here are ignored.
"""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from ..fields import Entries, text_as
from ..turn import Message, image_part, text_part, tool_call


class _Part(BaseModel):
    def part(self) -> dict[str, Any]:
        raise NotImplementedError

    def piece(self, role: str) -> Message:
        return {"role": role, "content": [self.part()]}


class Text(_Part):
    type: Literal["text"]
    text: str

    def part(self) -> dict[str, Any]:
        return text_part(self.text)


class _Base64(BaseModel):
    type: Literal["base64"]
    media_type: str
    data: str


class _Url(BaseModel):
    type: Literal["url"]
    url: str


class _Image(_Part):
    type: Literal["image"]
    source: Annotated[_Base64 | _Url, Field(discriminator="type")]

    def part(self) -> dict[str, Any]:
        source = self.source
        return image_part(source.url if isinstance(source, _Url) else f"data:{source.media_type};base64,{source.data}")


class _PlainText(BaseModel):
    type: Literal["text"]
    data: str


class _Document(_Part):
    type: Literal["document"]
    source: _PlainText
    title: str | None = None
    context: str | None = None

    def part(self) -> dict[str, Any]:
        return text_part("\n".join(filter(None, (self.title, self.context, self.source.data))))


class _Thinking(BaseModel):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""

    def piece(self, role: str) -> Message:
        return {"role": "assistant", "reasoning": self.thinking}


class _ToolUse(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]

    def piece(self, role: str) -> Message:
        return {"role": "assistant", "tool_calls": [tool_call(self.id, self.name, self.input)]}


_Parts = Annotated[Entries[Annotated[Text | _Image | _Document, Field(discriminator="type")]], text_as("text")]


class _ToolResult(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: _Parts | None = None
    is_error: bool | None = None

    def piece(self, role: str) -> Message:
        parts = [text_part("Error: ")] if self.is_error else []  # templates have no flag for it
        parts += [block.part() for block in self.content or ()]
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": parts}


_Block = Annotated[Text | _Image | _Document | _Thinking | _ToolUse | _ToolResult, Field(discriminator="type")]
Blocks = Annotated[Entries[_Block], text_as("text")]
