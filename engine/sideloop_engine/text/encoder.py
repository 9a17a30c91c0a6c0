"""Turning each form of prompt into tokens. This runs on the caller's thread, and takes no lock."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

from ..errors import InvalidRequestError, PromptTooLongError
from ..protocol import limits
from ..protocol.checks import brief, check
from ..protocol.plain import as_dict, as_list
from ..structure.formats import HARMONY, MARKER, THINK_TAGS
from ..structure.reasoning import Thinking
from ..structure.reply import ReplyFormat
from ..structure.tools import choose_tools, describe_tools
from ..vision.images import ImagePolicy
from ..vision.layout import ImageExpander
from ..vision.picture import Picture
from .habits import SAMPLE_QUESTION, SAMPLE_TOOLS
from .messages import Message, attach, image_parts, normalize_messages, text_of
from .prompt import PartlyLiteral, Prompt
from .template import ChatTemplate
from .tokenizer import ChatTokenizer
from .tokenizing import Encode, tokenize

_FORMS = "a string, a list of messages, a list of token ids or {'prompt_token_ids': [...]}"
_CHARACTERS_PER_TOKEN = 8  # more than ordinary text has, so that a prompt that fits is tokenized once
_SAMPLE_CHARACTERS = 2**12  # from which the tokens of a text that is far too long are estimated
_CUT_SLACK = 64  # cutting a text in mid-word can add a few tokens


class PromptEncoder:
    def __init__(
        self,
        tokenizer: ChatTokenizer,
        context_length: int,
        how_to_lengthen: str,
        images: ImagePolicy,
        expander: ImageExpander | None,
        always_as_processor: bool = True,
    ) -> None:
        """A chat with images is written as an image processor would, and with `always_as_processor` any other too."""
        self._backend = backend = tokenizer.backend
        self._context_length, self._how_to_lengthen = context_length, how_to_lengthen
        # The template gets a function that does not hold `self`, so that no cycle keeps the tokenizer alive.
        self._encode: Encode = partial(tokenize, backend)
        self._images, self._expander = images, expander
        placeholder = expander.marks.placeholder if expander else None
        self._template = ChatTemplate(tokenizer, self._encode, placeholder) if tokenizer.chat_template else None
        self._image_template, self._always_as_processor = self._template, bool(expander) and always_as_processor
        if self._template and expander and not always_as_processor:
            self._template = ChatTemplate(tokenizer, self._encode)
        sample = backend.encode("a")
        self._bos = sample.ids[: len(list(itertools.takewhile(bool, sample.special_tokens_mask)))]
        closer = self._template.thinking_format.closer if self._template else ""
        closing = f"\n{closer}" if closer == THINK_TAGS.closer else closer
        self._closing_tokens = tuple(self._in_mid_text(closing, self._encode))

    @property
    def has_template(self) -> bool:
        return self._template is not None

    @property
    def thinks(self) -> bool:
        return self._template is not None and self._template.habits.thinks

    @property
    def takes_tools(self) -> bool:
        with contextlib.suppress(InvalidRequestError):
            return bool(self._template and self._template.tool_format([SAMPLE_QUESTION], {"tools": SAMPLE_TOOLS}))
        return False

    def encode(
        self,
        prompt: Any,
        *,
        raw: bool = False,
        system: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        tools: Any = None,
        tool_choice: Any = None,
        thinking: Any = None,
        images: Any = None,
        allow_local_images: bool = True,
        cache_salt: str = "",
    ) -> Prompt:
        described = [] if tools is None else describe_tools(tools)
        if tool_choice == "none" and not (self._template and self._template.habits.takes_tools):
            described = []  # the model could neither see them nor call them
        if not described and tool_choice not in (None, "none", "auto"):
            raise InvalidRequestError(f"tool_choice is {brief(tool_choice)}, and there are no tools. Pass tools=.")
        raw, continue_final = check.flag("raw", raw), check.flag("continue_final_message", continue_final_message)
        prompt, reader = _unwrap(prompt), self._images.reader(allow_local_images)
        pictures = reader.read_all(images)
        if pictures and prompt == "" and not raw:
            prompt = [{"role": "user", "content": ""}]

        def from_messages(given: Sequence[Any]) -> Prompt:
            attach(messages := normalize_messages(given, system, reader), pictures)
            return self._from_messages(
                messages, chat_template_kwargs, continue_final, described, tool_choice, thinking, cache_salt
            )

        if not len(prompt):
            raise InvalidRequestError(f"The prompt is empty. Pass {_FORMS}.")
        if not isinstance(prompt, str) and isinstance(prompt[0], str):
            raise InvalidRequestError(
                "The prompt is a list of strings, and a call takes one prompt. For several, use handle.batch(prompts)."
            )
        if isinstance(prompt[0], list | tuple):
            check.refuse("The prompt", prompt, _FORMS)
        if isinstance(as_dict(prompt[0]), Mapping):
            if raw:
                raise InvalidRequestError("raw=True continues a string, and the prompt is a list of messages.")
            return from_messages(prompt)
        if isinstance(prompt, str) and self._template and not raw:
            if marker := self._template.opening_marker(prompt):
                raise InvalidRequestError(
                    f"The prompt starts with {marker!r}, so the chat template seems to be applied already. "
                    "Pass raw=True to send it as it is, or pass a list of messages."
                )
            return from_messages([{"role": "user", "content": prompt}])

        if system is not None or chat_template_kwargs or continue_final or described:
            name = "system" if system is not None else "tools" if described else "chat_template_kwargs"
            reason = "this prompt is raw text or tokens" if self._template else "this model has none"
            raise InvalidRequestError(
                f"{'continue_final_message' if continue_final else name} needs a chat template, and {reason}. Drop it."
            )
        if thinking:
            raise InvalidRequestError(
                f"thinking is {brief(thinking)}, and only a chat template can ask for it. Drop it."
            )
        if not isinstance(prompt, str):
            return self._with_images(self._from_tokens(prompt), pictures)
        return self._with_images(self._from_text(prompt, bool(pictures)), pictures)

    def end_of_turn(self) -> list[int]:
        markers = self._template.end_of_turn() if self._template else []
        return [token for token in map(self._backend.token_to_id, markers) if token is not None]

    def _with_images(self, prompt: Prompt, pictures: Sequence[Picture]) -> Prompt:
        if not pictures or self._expander is None:
            return prompt
        tokens, placed = self._expander.expand(prompt.token_ids, pictures, self._encode)
        if len(tokens) >= self._context_length:
            self._refuse_length(f"{len(tokens):,} tokens, {len(tokens) - len(prompt.token_ids):,} of them for images")
        return dataclasses.replace(prompt, token_ids=tuple(tokens), images=placed)

    def _with_bos(self, tokens: list[int]) -> list[int]:
        return tokens if tokens[: len(self._bos)] == self._bos else self._bos + tokens

    def _from_tokens(self, tokens: Sequence[Any]) -> Prompt:
        self._check_length(len(tokens))
        exact = (t if type(t) is int else check.integer("Each token id of the prompt", t) for t in tokens)
        return Prompt(tuple(exact))

    def _with_margins(self, text: str, written: Callable[[str], str] = str) -> str:
        """Before tokenizing, since a margin may join the text beside it. `written` gives a control token's spelling."""
        assert self._expander is not None
        marker, margin = written(self._expander.marks.marker), self._expander.marks.margin
        return text.replace(marker, margin + marker + margin)

    def _from_text(self, text: str, has_images: bool) -> Prompt:
        tokens = self._tokenize(self._with_margins(text) if has_images else text, self._encode)
        if isinstance(text, PartlyLiteral) and not self._control_ids.isdisjoint(tokens):
            tokens = self._sparing_literals(text) or tokens
        self._check_length(len(tokens := self._with_bos(tokens)))
        return Prompt(tuple(tokens), str(text))

    @functools.cached_property
    def _control_ids(self) -> frozenset[int]:
        added = self._backend.get_added_tokens_decoder().items()
        return frozenset(i for i, token in added if token.special or MARKER.fullmatch(token.content))

    def _sparing_literals(self, text: PartlyLiteral) -> list[int] | None:
        """None if they spell no control token."""
        encoding, tokens = self._backend.encode(text, add_special_tokens=False), []
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            # A token may take in the spaces around it, and the template's own is no cell's for that.
            low, high = end - len(text[start:end].lstrip()), start + len(text[start:end].rstrip())
            if token in self._control_ids and any(low < stop and first < high for first, stop in text.spans):
                tokens += [part for letter in text[start:end] for part in self._in_mid_text(letter, self._encode)]
            else:
                tokens.append(token)
        return None if tokens == encoding.ids else tokens

    def _from_messages(
        self,
        messages: list[Message],
        variables: Mapping[str, Any] | None,
        continue_final: bool,
        tools: list[dict[str, Any]],
        tool_choice: Any,
        thinking: Any,
        cache_salt: str,
    ) -> Prompt:
        if self._template is None:
            raise InvalidRequestError("This model has no chat template, so it cannot take messages. Pass a string.")
        if variables is not None and not isinstance(variables, Mapping):
            check.refuse("chat_template_kwargs", variables, "a dict")
        self._check_characters([text_of(message["content"]) for message in messages])
        pictures = [part.pop("image") for part in image_parts(messages)]  # the template sees only where they go
        template, chosen = (pictures and self._image_template) or self._template, None
        if thinking is not None:
            variables = {**template.habits.thinking_variables(thinking), **(variables or {})}
        if tools and template.habits.tool_format is HARMONY:  # its template insists on what is optional
            tools = [tool | {"function": {"description": ""} | tool["function"]} for tool in tools]
        if tools:
            variables = {**(variables or {}), "tools": tools}
            if tool_choice != "none":
                chosen = choose_tools(tools, tool_choice, template.tool_format(messages, variables, cache_salt))
        rendered = template.render(messages, variables or {}, continue_final, cache_salt)
        source = self._with_margins(rendered.source, rendered.spell) if pictures else rendered.source
        tokens = self._tokenize(source, rendered.encode)
        if pictures or self._always_as_processor:  # unlike a tokenizer, a processor adds it to what the template wrote
            tokens = self._with_bos(tokens)
        self._check_length(len(tokens))
        end = self._backend.token_to_id(chosen.format.end) if chosen and chosen.format.end else None
        ends, may_think = frozenset(() if end is None else (end,)), thinking is None or bool(thinking)
        reply = ReplyFormat(rendered.thinking, template.thinking_format, chosen, self._closing_tokens, may_think, ends)
        return self._with_images(Prompt(tuple(tokens), rendered.text, reply, True), pictures)

    def encode_continuation(self, name: str, given: Any, prompt: Prompt) -> tuple[int, ...]:
        """Tokens as they would stand in mid-text. After a templated prompt, control tokens stay text."""
        if not isinstance(given, str):
            if not (isinstance(given, list | tuple) or hasattr(given, "shape")) or not len(given):
                check.refuse(name, given, "a string or a list of token ids, and not empty")
            return self._from_tokens(_unwrap(given)).token_ids
        encode = self._template.encode_as_text if self._template and prompt.templated else self._encode
        return tuple(self._in_mid_text(given, encode)) or check.refuse(
            name, given, "a text that has at least one token"
        )

    def _in_mid_text(self, text: str, encode: Encode) -> list[int]:
        """SentencePiece puts a space before any text, but not after a line break."""
        anchor, joined = encode("\n"), self._tokenize("\n" + text, encode)
        return joined[len(anchor) :] if joined[: len(anchor)] == anchor else encode(text)

    def encode_labels(
        self, prompt: Prompt, labels: Sequence[str], continuing: bool
    ) -> tuple[Prompt, list[tuple[int, ...]]]:
        """Each label as a whole reply: past any thinking block, and with the end of the turn."""
        if not prompt.templated or self._template is None:
            return prompt, [self.encode_continuation("Each label", label, prompt) for label in labels]
        before, after = self._template.around_a_reply()
        form = prompt.reply.thinking_format
        if prompt.reply.thinking is Thinking.BEGUN:
            before = f"\n{form.closer}\n\n"
        elif continuing or (not form.answer_head and (prompt.text or "").rstrip().endswith(form.closer)):
            before = ""
        lead, end = before.rstrip(" "), self._after_text(after)
        prompt = dataclasses.replace(prompt, token_ids=prompt.token_ids + self._after_text(lead))
        space = before[len(lead) :]
        return prompt, [self.encode_continuation("Each label", space + label, prompt) + end for label in labels]

    def _after_text(self, markup: str) -> tuple[int, ...]:
        return self.encode_continuation("The template's text", markup, Prompt(())) if markup else ()

    def _tokenize(self, text: str, encode: Encode) -> list[int]:
        """Tokenize, but refuse a huge text as soon as its beginning overflows the context."""
        self._check_characters([text])
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequestError(
                f"The prompt has a lone surrogate, {text[error.start]!a}, which is no character. "
                "Decode its source with the right encoding."
            ) from None
        length = _CHARACTERS_PER_TOKEN * (self._context_length + _CUT_SLACK)
        while length < len(text):
            if (num_tokens := len(encode(text[:length]))) > self._context_length + _CUT_SLACK:
                self._refuse_length(_about(num_tokens * len(text) / length))
            length *= 2
        return encode(text)

    def _check_length(self, num_tokens: int) -> None:
        if not num_tokens:
            raise InvalidRequestError("The prompt is empty: the tokenizer makes no token of it.")
        if num_tokens >= self._context_length:
            self._refuse_length(f"{num_tokens:,} tokens")

    def _refuse_length(self, size: str) -> NoReturn:
        raise PromptTooLongError(
            f"The prompt is too long: it has {size}, and the context holds {self._context_length:,} tokens, "
            f"the reply included. Shorten the prompt{self._how_to_lengthen}.",
            size,
        )

    def _check_characters(self, texts: Sequence[str]) -> None:
        """Tokenizing takes about a second for a million characters, even if they make few tokens."""
        by_context = max(limits.ALWAYS_TOKENIZED_CHARACTERS, limits.MAX_CHARACTERS_PER_TOKEN * self._context_length)
        if (count := sum(map(len, texts))) > (limit := min(by_context, limits.MAX_PROMPT_CHARACTERS)):
            sample = max(texts, key=len)[:_SAMPLE_CHARACTERS].encode(errors="replace").decode()
            raise PromptTooLongError(
                f"The prompt is too long: it has {count:,} characters, and the limit is {limit:,} for a context of "
                f"{self._context_length:,} tokens. Shorten it.",
                f"{_about(len(self._encode(sample)) * count / len(sample))} in {count:,} characters",
            )


def _about(num_tokens: float) -> str:
    """An estimate, to three digits and never rounded down to a size that would fit."""
    step = 10 ** max(0, len(str(int(num_tokens))) - 3)
    return f"about {math.ceil(num_tokens / step) * step:,} tokens"


def _unwrap(prompt: Any) -> Sequence[Any]:
    """Reduce a prompt to a string or a list."""
    if isinstance(prompt, str):
        return prompt
    if isinstance(prompt, Mapping):
        tokens = prompt.get("prompt_token_ids")
        if len(prompt) != 1 or isinstance(tokens, str | Mapping | None):
            check.refuse("The prompt", prompt, _FORMS)
        prompt = tokens
    if hasattr(prompt, "tolist") and len(getattr(prompt, "shape", ())) > 1:
        raise InvalidRequestError(
            f"The prompt has the shape {tuple(prompt.shape)}, and token ids must be 1-D. Pass one row: ids[0]."
        )
    if not isinstance(prompt := as_list(prompt), str | list | tuple | range):
        check.refuse("The prompt", prompt, _FORMS)
    return prompt
