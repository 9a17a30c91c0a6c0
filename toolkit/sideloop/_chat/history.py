"""Between a chat's turns and a conversation's messages."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from sideloop_engine.text.messages import image_parts, text_of

from .._views import markup
from .attachments import picture_file
from .records import Call, Reply, Round, Turn

Message = dict[str, Any]


def reply_messages(rounds: Sequence[Round]) -> list[Message]:
    """What the model sees of an earlier reply: no call without its result, and thinking only beside calls."""
    messages: list[Message] = []
    for written in rounds:
        calls = [call for call in written["calls"] if call["result"] is not None]
        if calls:
            asked = {"tool_calls": list(map(_tool_call, calls)), "reasoning": written["reasoning"] or None}
            messages.append({"role": "assistant", "content": written["text"], **asked})
            messages += [
                {"role": "tool", "tool_call_id": call["id"], "name": call["name"], "content": call["result"]}
                for call in calls
            ]
        elif written["text"]:
            messages.append({"role": "assistant", "content": written["text"]})
    return messages


def _tool_call(call: Call) -> dict[str, Any]:
    return {"id": call["id"], "type": "function", "function": {"name": call["name"], "arguments": call["arguments"]}}


def arguments_text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False, default=str)


def turn_of(messages: Sequence[Message]) -> Turn:
    """From a user's message, if it has one, and those that follow it."""
    asked = [message for message in messages[:1] if message["role"] == "user"]
    results = [text_of(message["content"]) for message in messages if message["role"] == "tool"]
    rounds = []
    for message in (message for message in messages if message["role"] == "assistant"):
        text, calls = text_of(message["content"]), []
        for call in message.get("tool_calls") or ():
            function = call.get("function", call)
            name, arguments = function.get("name", ""), arguments_text(function.get("arguments"))
            calls.append(Call(id="", name=name, arguments=arguments, result=results.pop(0) if results else None))
        rounds.append(Round(reasoning="", text=text, calls=calls, html=[markup.markdown_html(text)]))
    files = [picture_file("A picture", part["image"]) for part in image_parts(asked) if "image" in part]
    return Turn(text=text_of(asked[0]["content"]) if asked else "", files=files, reply=Reply(rounds=rounds, done=True))
