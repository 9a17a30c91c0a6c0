"""What prompts need of a tokenizer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer

from . import rendering
from .messages import Message

# Arguments of `apply_chat_template`, which users expect to act and a template would ignore.
RESERVED_NAMES = frozenset(
    {
        *("conversation", "messages", "chat_template", "add_generation_prompt", "continue_final_message", "tokenize"),
        *("padding", "truncation", "max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask"),
        *("tokenizer_kwargs", "sanitize_control_tokens", "kwargs"),
    }
)


@dataclass(frozen=True)
class ChatTokenizer:
    backend: Tokenizer  # which nobody changes
    chat_template: str | dict[str, str] | None
    special_tokens: dict[str, str]  # such as "bos_token"
    response_template: Any = None  # its own description of replies
    own_rendering: Callable[..., Any] | None = None  # an `apply_chat_template` that is not transformers' usual one

    def render(self, messages: list[Message], /, **variables: Any) -> str:
        if self.own_rendering:
            return str(self.own_rendering(messages, tokenize=False, **variables))
        variables = self.special_tokens | variables
        return rendering.render(self.chat_template or "", messages, **variables)
