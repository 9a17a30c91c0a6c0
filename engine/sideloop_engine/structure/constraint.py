"""Compiling a constraint on the caller's thread, and following it on the engine's."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer

from ..errors import InvalidRequestError
from ..protocol.schemas import read_schema
from .call_grammars import whole_grammar
from .formats import MARKER, ThinkingFormat
from .grammars import PARSER_LIMITS, answer_grammar
from .pydantic_schemas import ExactSchema
from .reasoning import Thinking
from .reply import ReplyFormat
from .schema_check import SchemaCheck

_REMEMBERED_GRAMMARS = 32


class Compiler:
    """Any thread may use it. Making one takes a moment, which grows with the vocabulary."""

    def __init__(self, backend: Tokenizer, vocab_size: int, eos_token_ids: frozenset[int]) -> None:
        self._backend, self.vocab_size, self.eos_token_ids = backend, vocab_size, eos_token_ids
        size = max(vocab_size, max(self._backend.get_vocab().values()) + 1)
        try:
            self.tokenizer = LLTokenizer(self._backend.to_str(), size, sorted(eos_token_ids) or None)
        except ValueError as error:
            raise InvalidRequestError(f"Constrained output does not work with this tokenizer: {error}") from None
        self._matchers: dict[tuple[str, str], LLMatcher] = {}  # by a cache salt and a grammar
        self.blank_lines = [tokens[0] for text in ("\n", "\n\n") if len(tokens := self.spell(text)) == 1]

    def spell(self, text: str) -> list[int]:
        tokens: list[int] = []
        for piece in filter(None, re.split(f"({MARKER.pattern})", text)):
            token = self._backend.token_to_id(piece)
            tokens += [token] if token is not None else self.tokenizer.greedy_tokenize(piece)
        return tokens

    def _special_id(self, text: str) -> int | None:
        token = self._backend.token_to_id(text)
        return token if token is not None and self.tokenizer.is_special_token(token) else None

    def compile(self, kind: str | None, value: Any, reply: ReplyFormat, cache_salt: str = "") -> Constraint:
        tools, head = reply.tools, "" if reply.thinking is Thinking.NEVER else reply.thinking_format.answer_head
        if kind == "json_schema":
            value = read_schema(kind, value, schema_generator=ExactSchema)
        grammar = whole_grammar(answer_grammar(kind, value) if kind else None, head, tools, self._special_id)
        matcher = self._matchers.get((cache_salt, grammar))
        if matcher is None:
            matcher = LLMatcher(self.tokenizer, grammar, log_level=0, limits=PARSER_LIMITS)
            trial = matcher.deep_copy()
            if allowed := int.from_bytes(trial.compute_bitmask(), "little"):
                trial.consume_token(allowed.bit_length() - 1)  # an error in forced text shows only now
            # A warning means that some keyword would be ignored.
            if problem := trial.get_error() or "; ".join(matcher.get_grammar_warnings()):
                name = " with ".join(filter(None, [kind, "tools" if tools else None]))
                raise InvalidRequestError(f"{name} cannot be enforced: {_brief(problem)}")
            self._matchers = dict([*self._matchers.items(), ((cache_salt, grammar), matcher)][-_REMEMBERED_GRAMMARS:])
        schema = value if kind == "json_schema" else None
        if schema is None and tools is None:
            return Constraint(matcher, self)
        from .validation import find_fault  # imports jsonschema, which no reader of the reply should have to wait for

        return Constraint(matcher, self, SchemaCheck(find_fault, schema, tools))


def _brief(problem: str) -> str:
    """llguidance goes on to quote the grammar, which is ours and not the user's."""
    return " ".join(line.strip() for line in problem.splitlines() if "|" not in line[:8]).replace("<non-verbose/>", "")[
        :400
    ]


@dataclass(frozen=True)
class Constraint:
    matcher: LLMatcher  # never advanced
    compiler: Compiler
    schema_check: SchemaCheck | None = None

    def can_begin(self, is_permitted: Callable[[int], bool]) -> bool:
        """Whether the grammar has a first token among those that are permitted."""
        mask = self.matcher.deep_copy().compute_bitmask()
        return any(
            mask[token // 8] >> token % 8 & 1 and is_permitted(token) for token in range(self.compiler.vocab_size)
        )

    def guide(self, reply: ReplyFormat) -> Guide:
        return Guide(self.matcher.deep_copy(), self.compiler, reply.thinking, reply.thinking_format)


class Guide:
    """One completion's way through a grammar, which starts after any thinking block. `mask` is for the next token."""

    def __init__(self, matcher: LLMatcher, compiler: Compiler, thinking: Thinking, form: ThinkingFormat) -> None:
        self.complete = False
        self._matcher, self._compiler = matcher, compiler
        self._opener, self._closer = compiler.spell(form.opener), form.closer
        # Where thinking and answers open with the same token, the model is one that always thinks.
        must_think = thinking is Thinking.POSSIBLE and bool(form.answer_head)
        self._thinking = thinking is Thinking.BEGUN or must_think
        self._forced = self._opener * must_think
        self._update(self._opener[:1] if thinking is Thinking.POSSIBLE and not must_think else [])

    @property
    def forced(self) -> int | None:
        """The next token, if it is part of a marker of thinking."""
        return self._forced[0] if self._forced else None

    def advance(self, token_id: int, text: str) -> None:
        """`text` is the whole reply, this token included."""
        compiler, detours = self._compiler, []
        if self._forced:
            del self._forced[0]
        elif token_id in self._detours:
            self._thinking = token_id not in compiler.blank_lines
            self._forced = self._opener[1:] if self._thinking else []
        elif not self._thinking:
            self._matcher.consume_token(token_id)
        if self._thinking and self._closer in text:
            self._thinking, detours = False, compiler.blank_lines
            if overshoot := text.partition(self._closer)[2].lstrip("\n"):  # a token that closed the block and went on
                self._matcher.consume_tokens(compiler.spell(overshoot))
        elif self._thinking and text.endswith(self._closer[:-1]):
            self._forced = compiler.spell(self._closer[-1])
        self._update(detours)

    def _update(self, detours: Iterable[int]) -> None:
        """`detours` are allowed besides the grammar's tokens, and do not count towards it."""
        compiler, matcher = self._compiler, self._matcher
        ends = sum(1 << token for token in compiler.eos_token_ids)
        self._detours: list[int] = []
        if self._forced:
            allowed = 1 << self._forced[0]
        elif self._thinking:
            allowed = (1 << compiler.vocab_size) - 1 - ends
        else:
            allowed = int.from_bytes(matcher.compute_bitmask(), "little") & (1 << compiler.vocab_size) - 1
            if matcher.is_error():
                raise InvalidRequestError(f"the constraint could not be followed: {_brief(matcher.get_error())}")
            self.complete = matcher.is_stopped() or (matcher.is_accepting() and not allowed & ~ends)
            # The first piece of a marker that is spelt out, such as "<", may as well begin the answer.
            ambiguous = self._opener[:1] if len(self._opener) > 1 else []
            self._detours = [token for token in detours if token not in ambiguous or not allowed >> token & 1]
            allowed |= sum(1 << token for token in set(self._detours))
        self.mask = allowed.to_bytes(-(-compiler.vocab_size // 64) * 8, "little")
