"""A reply's raw text, cut at its first stop string."""

from __future__ import annotations

from os.path import commonprefix

from ..structure.markers import partial_marker_length
from .detokenizer import BROKEN, Detokenizer, Vocabulary


class Transcript:
    """`text` is safe to show. `held_text` may be half a character or the start of a stop string."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        skipped_ids: frozenset[int],
        stops: tuple[str, ...],
        include_stop: bool,
        keeps_first_space: bool = False,
    ) -> None:
        self.text = self.held_text = ""
        self._detokenizer = Detokenizer(vocabulary, skipped_ids, keeps_first_space)
        self._stops, self._include_stop = stops, include_stop

    def push(self, token_id: int, *, may_stop: bool) -> str | None:
        """Add a token. If that completes a stop string, cut the text there and return the string."""
        source = self._detokenizer
        settled_before, pending_before = len(source.text), source.pending.removesuffix(BROKEN)
        source.push(token_id)
        if self._stops and may_stop:
            # Pending text counts: a newline is a byte token in many vocabularies, and must stop the reply at once.
            whole = source.text + source.pending.removesuffix(BROKEN)
            searched = settled_before + len(commonprefix([pending_before, whole[settled_before:]]))
            if match := self._first_stop(whole, searched):
                end, start = match
                self.text, self.held_text = whole[: end if self._include_stop else start], ""
                return whole[start:end]
        held = 0 if self._include_stop else max((partial_marker_length(source.text, s) for s in self._stops), default=0)
        safe = len(source.text) - held
        self.text, self.held_text = source.text[:safe], source.text[safe:] + source.pending
        return None

    def _first_stop(self, text: str, searched: int) -> tuple[int, int] | None:
        """The end and start of the match that ends first, which does not depend on how tokens split the text."""
        starts = ((stop, text.find(stop, max(0, searched - len(stop) + 1))) for stop in self._stops)
        return min(((start + len(stop), start) for stop, start in starts if start >= 0), default=None)
