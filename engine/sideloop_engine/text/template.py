"""Rendering a chat template so that control tokens come from the template alone, never from a message."""

from __future__ import annotations

import contextlib
import difflib
import json
import re
import secrets
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from os.path import commonprefix
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from ..errors import InvalidRequestError
from ..protocol.plain import check_extent
from ..structure.formats import THINK_TAGS, ToolFormat
from ..structure.reasoning import Thinking
from . import history
from .earlier_turns import EarlierTurns
from .habits import Habits
from .messages import parts_of, text_of
from .tokenizer import RESERVED_NAMES, ChatTokenizer
from .tokenizing import Encode, TurnCache, clean_cuts, tokenize

IGNORES_TOOLS = "This model's chat template ignores 'tools', so it would never see them. Use another model."


class Rendered(NamedTuple):
    text: str  # as a person would read it
    source: str  # what `encode` turns into the prompt's tokens
    encode: Encode
    thinking: Thinking
    spell: Callable[[str], str] = str  # how `source` writes one of the template's control tokens


def _any_of(strings: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(strings, key=len, reverse=True))) or "(?!)")


class ChatTemplate:
    def __init__(self, tokenizer: ChatTokenizer, encode: Encode, image_placeholder: str | None = None) -> None:
        self._tokenizer, self._encode, self._placeholder = tokenizer, encode, image_placeholder or ""
        self._secret = f"x{secrets.token_hex(12)}x"  # plain letters and digits, which pass through any filter
        self._words = set(re.findall(r"\w+", str(tokenizer.chat_template)))
        self._strict: tuple[Tokenizer, dict[int | None, int]] | None = None

        self._takes_parts = bool(image_placeholder) and self._shows_images()

        added = tokenizer.backend.get_added_tokens_decoder().values()
        sample = self._sample_conversation()
        self.habits = Habits(tokenizer, {token.content for token in added}, self._secret, self._apply_unfitted)
        form = self.thinking_format = self.habits.thinking_format or THINK_TAGS
        # Some models' turn markers are added tokens that are not flagged as special.
        written = sample + self.habits.sample_tool_use + self._placeholder
        used = [token.content for token in added if token.content.strip() and token.content in written]
        self._controls = {token.content for token in added if token.special}.union(used) - set(THINK_TAGS[:2])
        self._control_pattern = _any_of(self._controls)
        self._cuts = clean_cuts(self._control_pattern.findall(sample), added)
        self._turns, self._strict_turns = TurnCache(), TurnCache()
        self._disguise_pattern = re.compile(f"{self._secret}([0-9a-f]+)x")

        opening = sample.partition(self._secret)[0]
        markers = {*self._control_pattern.findall(opening), *re.findall(r"\[[A-Z_]+\]|<\|\w+\|>", opening)}
        end, start = map(tokenizer.special_tokens.get, ("eos_token", "bos_token"))
        self._opening_pattern = _any_of(markers - ({end} - {start}))
        self._thinks = self.habits.thinking_format is not None or sample.rstrip().endswith(form.opener)
        self._earlier = EarlierTurns(tokenizer.chat_template, self._secret, lambda some: self._apply(some, False, {}))

    def opening_marker(self, text: str) -> str | None:
        """The template's own marker at the start of `text`, a sign that it has been applied already."""
        match = self._opening_pattern.match(text[:1024].lstrip())
        return match[0] if match else None

    def render(
        self, messages: list[dict[str, Any]], variables: Mapping[str, Any], continue_final: bool, cache_salt: str = ""
    ) -> Rendered:
        """Work is saved only between chats with the same `cache_salt`, since the time taken shows what was known."""
        self._check_variables(variables)
        check_extent("chat_template_kwargs", [value for name, value in variables.items() if name != "tools"])
        variables = self._disguise(variables)

        def write(some: list[dict[str, Any]]) -> str:
            return self._apply(self._disguise(some), False, variables)

        def finish(some: list[dict[str, Any]]) -> str:
            written = self._apply(some := self._disguise(some), continue_final, variables)
            if dropped := self._dropped_role(some, variables):
                raise InvalidRequestError(
                    f"The model's chat template would leave out the message whose role is {dropped!r}. "
                    "Move its text to a 'user' message."
                )
            return written

        try:
            if continue_final:
                disguised = finish(messages)
            else:
                disguised = self._earlier.render(messages, variables, write, finish, cache_salt)
        except InvalidRequestError:
            raise
        except Exception as error:
            raise InvalidRequestError(f"The model's chat template refused these messages: {error}") from error
        text = self._reveal(disguised)
        thinking = Thinking.POSSIBLE if self._thinks else Thinking.NEVER
        opener, closer, _, answer_head = self.thinking_format
        reply = text_of(messages[-1]["content"]) if continue_final else text.rstrip()[-len(opener) :]
        if self._thinks and reply.rfind(opener) > reply.rfind(closer):
            thinking = Thinking.BEGUN
        elif continue_final and answer_head:  # which has been written
            thinking = Thinking.NEVER
        if text == disguised:
            encode = partial(self._turns.encode, self._encode, self._cuts, cache_salt=cache_salt)
            return Rendered(text, text, encode, thinking)
        source = self._reveal(self._control_pattern.sub(lambda match: self._secret_name(match[0]), disguised))
        cuts = list(map(self._secret_name, self._cuts))
        encode = partial(self._strict_turns.encode, self._encode_strictly, cuts, cache_salt=cache_salt)
        return Rendered(text, source, encode, thinking, self._secret_name)

    def tool_format(
        self, messages: list[dict[str, Any]], variables: Mapping[str, Any], cache_salt: str = ""
    ) -> ToolFormat:
        """How the template teaches the model to call the tools that are among `variables`."""
        shown = self.render(messages, variables, False, cache_salt).text
        without = None
        with contextlib.suppress(InvalidRequestError):  # some templates cannot do without tools
            without = self.render(messages, {**variables, "tools": None}, False, cache_salt).text
        if shown == without:
            raise InvalidRequestError(IGNORES_TOOLS)
        if self.habits.tool_format is None:
            raise InvalidRequestError("This model writes tool calls in a format that is not supported. Drop tools.")
        return self.habits.tool_format

    def around_a_reply(self) -> tuple[str, str]:
        """What the template writes between the generation prompt and a reply, and after the reply."""
        prompt = self._apply([{"role": "user", "content": "?"}], False, {})
        before, _, after = self._written_reply([]).partition(self._secret)
        end = self._control_pattern.search(after)
        return before[len(prompt) :] if before.startswith(prompt) else "", after[: end.end()] if end else after

    def end_of_turn(self) -> list[str]:
        """The control tokens with which the template ends a reply. Some end the whole chat with more, or with none."""
        last, earlier = self._controls_after_reply([]), self._controls_after_reply([{"role": "user", "content": "?"}])
        return list(commonprefix([last, earlier])) or last or earlier[:1]

    def _controls_after_reply(self, later: list[dict[str, Any]]) -> list[str]:
        found = []
        with contextlib.suppress(Exception):  # a template that refuses this says why at the first real request
            after = self._written_reply(later).partition(self._secret)[2].lstrip()
            while match := self._control_pattern.match(after):
                found.append(match[0])
                after = after[match.end() :]
        return found

    def _written_reply(self, later: list[dict[str, Any]]) -> str:
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": self._secret}, *later]
        return self._tokenizer.render(self._shaped(turns))

    def encode_as_text(self, text: str) -> list[int]:
        return self._encode_strictly(text) if self._control_pattern.search(text) else self._encode(text)

    def _check_variables(self, variables: Mapping[str, Any]) -> None:
        """A name that the template lacks passes, so that enable_thinking=False suits any model, unless it is a slip."""
        for name in map(str, variables):
            if name == "tools" and name not in self._words:
                raise InvalidRequestError(IGNORES_TOOLS)
            if name in RESERVED_NAMES or (name == "documents" and name not in self._words):
                raise InvalidRequestError(f"chat_template_kwargs cannot set {name!r}: the template does not take it.")
            if name not in self._words and (close := difflib.get_close_matches(name, self._words, 1, cutoff=0.85)):
                raise InvalidRequestError(f"The chat template has no variable {name!r}. Did you mean {close[0]!r}?")

    def _dropped_role(self, messages: list[dict[str, Any]], variables: Mapping[str, Any]) -> str | None:
        """Many templates skip, in silence, a role that they do not know."""
        tags = {i: f"{self._secret}{i}y" for i, m in enumerate(messages) if m["role"] not in ("user", "assistant")}
        if not tags:
            return None
        tagged = [message | {"content": tags[i]} if i in tags else message for i, message in enumerate(messages)]
        shown = set(re.findall(rf"{self._secret}\d+y", self._apply(tagged, False, variables)))
        return next((messages[i]["role"] for i, tag in tags.items() if tag not in shown), None)

    def _shaped(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Some vision models' templates take only lists of parts, and others are a text model's."""
        if not self._placeholder:
            return messages
        if self._takes_parts:
            return [m | {"content": parts_of(m["content"])} for m in messages]
        return [
            m | {"content": "".join(part.get("text", self._placeholder) for part in parts_of(m["content"]))}
            for m in messages
        ]

    def _shows_images(self) -> bool:
        turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": self._secret}]}
        with contextlib.suppress(Exception):
            text = self._tokenizer.render([turn])
            return self._secret in text and f"'{self._secret}'" not in text
        return False

    def _apply(self, messages: list[dict[str, Any]], continue_final: bool, variables: Mapping[str, Any]) -> str:
        if any(map(history.may_need_fitting, messages)):  # after the disguise, since this may write control tokens
            messages = history.fit(messages, self.habits.needs)
        return self._tokenizer.render(
            self._shaped(messages),
            add_generation_prompt=not continue_final,
            continue_final_message=continue_final,
            **variables,
        )

    def _apply_unfitted(self, messages: list[dict[str, Any]], variables: Mapping[str, Any]) -> str:
        return self._tokenizer.render(self._shaped(messages), add_generation_prompt=True, **variables)

    def _sample_conversation(self) -> str:
        turns = [{"role": role, "content": self._secret} for role in ("user", "assistant", "user")]
        with contextlib.suppress(Exception):  # a template that refuses this says why at the first real request
            return self._apply(turns, False, {})
        return ""

    def _disguise(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._control_pattern.sub(lambda match: f"{self._secret}{match[0].encode().hex()}x", value)
        if isinstance(value, Mapping):
            return {
                self._disguise_name(key): (self._disguise_name if key == "name" else self._disguise)(item)
                for key, item in value.items()
            }
        return [self._disguise(item) for item in value] if isinstance(value, list | tuple) else value

    def _disguise_name(self, name: Any) -> Any:
        """Templates put names in angle brackets, which could complete a control token."""
        if isinstance(name, str) and not name.isidentifier() and self._control_pattern.search(f"<{name}>"):
            return f"{self._secret}{name.encode(errors='replace').hex()}x"
        return self._disguise(name)

    def _reveal(self, text: str) -> str:
        return self._disguise_pattern.sub(lambda match: bytes.fromhex(match[1]).decode(), text)

    def _secret_name(self, control: str) -> str:
        return f"<{self._secret}:{control.encode().hex()}>"

    def _encode_strictly(self, source: str) -> list[int]:
        """Encode with a tokenizer that knows control tokens only by secret names. It is built when first needed."""
        if self._strict is None:
            original = self._tokenizer.backend
            definition = json.loads(original.to_str())
            true_ids = {}
            for token in definition["added_tokens"]:
                if token["content"] in self._controls:
                    token["content"] = self._secret_name(token["content"])
                true_ids[token["content"]] = token["id"]
            strict = Tokenizer.from_str(json.dumps(definition))
            self._strict = strict, {strict.token_to_id(name): true_id for name, true_id in true_ids.items()}
        strict, true_id_of = self._strict
        return [true_id_of.get(token, token) for token in tokenize(strict, source)]
