"""The items of a conversation, each of which becomes a piece of a chat message.

Clients send back whole items, so fields that are unknown here are ignored.
"""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

import sideloop

from ..fields import Entries, text_as
from ..turn import Message, image_part, text_part, tool_call


class _Text(BaseModel):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str

    def part(self) -> dict[str, Any]:
        return text_part(self.text)


class _Refusal(BaseModel):
    type: Literal["refusal"]
    refusal: str

    def part(self) -> dict[str, Any]:
        return text_part(self.refusal)


class _Image(BaseModel):
    type: Literal["input_image"]
    image_url: str | None = None

    def part(self) -> dict[str, Any]:
        if self.image_url is None:
            raise sideloop.InvalidRequestError("An input_image needs an image_url: this server keeps no files.")
        return image_part(self.image_url)


_Content = Annotated[Entries[Annotated[_Text | _Refusal | _Image, Field(discriminator="type")]], text_as("text")]


class _Message(BaseModel):
    type: Literal["message"]
    role: Literal["user", "assistant", "system", "developer"]
    content: _Content | None
    tool_calls: Any = None

    def piece(self) -> Message:
        if self.tool_calls:
            raise sideloop.InvalidRequestError("A message here has no tool_calls. Send each as a function_call item.")
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": [part.part() for part in self.content or ()]}


class _Reasoning(BaseModel):
    type: Literal["reasoning"]
    content: Entries[_Text] | None = None
    summary: Entries[_Text] | None = None

    def piece(self) -> Message:
        return {"role": "assistant", "reasoning": "\n".join(part.text for part in self.content or self.summary or ())}


class _Call(BaseModel):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str

    def piece(self) -> Message:
        return {"role": "assistant", "tool_calls": [tool_call(self.call_id, self.name, self.arguments)]}


class _Result(BaseModel):
    type: Literal["function_call_output"]
    call_id: str
    output: _Content

    def piece(self) -> Message:
        return {"role": "tool", "tool_call_id": self.call_id, "content": [part.part() for part in self.output]}


class Reference(BaseModel):
    type: Literal["item_reference"]
    id: str


def _with_type(item: Any) -> Any:
    if isinstance(item, dict) and item.get("type") is None:
        return item | {"type": "item_reference" if item.keys() - {"type"} == {"id"} else "message"}
    return item


Item = Annotated[
    _Message | _Reasoning | _Call | _Result | Reference, Field(discriminator="type"), BeforeValidator(_with_type)
]
