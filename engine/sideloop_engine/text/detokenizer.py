"""Decoding tokens one at a time, to exactly the text that decoding them all at once gives."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from ..outputs import Logprob

if TYPE_CHECKING:
    from tokenizers import Tokenizer

BROKEN = "\N{REPLACEMENT CHARACTER}"
# Byte-level BPE spells a printable byte as itself, and the others, in order, from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_SPELT_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + i): byte for i, byte in enumerate(sorted(set(range(256)).difference(_PRINTABLE)))
}


class Vocabulary:
    """What decoding needs from a tokenizer. Its calls keep the GIL, and any thread may make them."""

    def __init__(self, tokenizer: Tokenizer, eos_token_ids: frozenset[int] = frozenset()) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        # Fine-tunes often add their end-of-turn marker without flagging it as special.
        self._special_ids = frozenset(i for i, token in added.items() if token.special or i in eos_token_ids)
        byte_ids = (tokenizer.token_to_id(f"<0x{byte:02X}>") for byte in range(256))
        self.byte_ids = frozenset(i for i in byte_ids if i is not None)  # SentencePiece's byte fallback
        self.anchor = tokenizer.encode("a", add_special_tokens=False).ids
        self._anchor_length = len(self.decode(self.anchor))

    def skipped_ids(self, skip_special_tokens: bool, markers: Iterable[str] = ()) -> frozenset[int]:
        """`markers` stay in the text even if they are special."""
        if not skip_special_tokens:
            return frozenset()
        kept = {self._tokenizer.token_to_id(marker) for marker in markers}
        return self._special_ids if self._special_ids.isdisjoint(kept) else self._special_ids - kept

    def knows(self, token_id: int) -> bool:
        """Models often have more output rows than their tokenizer has tokens."""
        return self._tokenizer.id_to_token(token_id) is not None

    def decode(self, token_ids: list[int]) -> str:
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=False))

    def token_text(self, token_id: int) -> str:
        """How a token reads in mid-text. Decoded alone, it could lose its leading space."""
        return self.decode([*self.anchor, token_id])[self._anchor_length :]

    def entry(self, token_id: int, logprob: float, rank: int | None) -> Logprob:
        text = self.token_text(token_id)
        return Logprob(logprob, rank, text, self._hex_bytes(token_id) if BROKEN in text else None)

    def _hex_bytes(self, token_id: int) -> str | None:
        spelt = self._tokenizer.id_to_token(token_id) or ""
        if token_id in self.byte_ids:
            return spelt[3:5].lower()
        return bytes(map(_SPELT_BYTES.__getitem__, spelt)).hex() if _SPELT_BYTES.keys() >= set(spelt) else None


class Detokenizer:
    """`text + pending` is always the decode of every token so far, and `text` only ever grows."""

    def __init__(self, vocabulary: Vocabulary, skipped_ids: frozenset[int], keeps_first_space: bool = False) -> None:
        self.text = self.pending = ""
        self._vocabulary, self._skipped_ids = vocabulary, skipped_ids
        # The window opens with tokens that are already in `text`, because decoders treat a first token specially.
        self._window: list[int] = list(vocabulary.anchor) if keeps_first_space else []
        self._num_context_tokens = len(self._window)
        self._num_taken = len(vocabulary.decode(self._window))  # characters of the window's decode that are in `text`

    def push(self, token_id: int) -> None:
        vocabulary = self._vocabulary
        if token_id in self._skipped_ids or not vocabulary.knows(token_id):
            return
        self._window.append(token_id)
        decoded = vocabulary.decode(self._window)
        in_byte_run = token_id in vocabulary.byte_ids
        # A run of byte tokens decodes as a whole: one bad byte later would spoil all of it.
        # Otherwise only a last broken character can still be completed.
        settled = self._num_taken if in_byte_run else max(self._num_taken, len(decoded) - decoded.endswith(BROKEN))
        self.text += decoded[self._num_taken : settled]
        self.pending, self._num_taken = decoded[settled:], settled
        if not self.pending and not in_byte_run:
            del self._window[: self._num_context_tokens]
            self._num_context_tokens = len(self._window)
            self._num_taken = len(vocabulary.decode(self._window))
