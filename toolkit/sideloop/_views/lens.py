"""A logit lens: what each layer would predict if it were the last."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import TYPE_CHECKING, Any

from sideloop_engine.outputs import Logprob

from .tokens import token_text

if TYPE_CHECKING:
    from numpy.typing import NDArray

_MOST_SHOWN = 48  # positions, since a notebook's file holds every cell's alternatives
_CELL = "padding:2px 6px;max-width:7em;overflow:hidden;text-overflow:ellipsis;white-space:pre;text-align:center"
_VISIBLE = str.maketrans({"\n": "↵", "\r": "␍", "\t": "⇥"})


@dataclass(frozen=True, repr=False, eq=False)
class Lens:
    """At [layer, position], the likeliest next tokens from that layer's output, likeliest first."""

    token_ids: list[int]
    """The prompt's."""
    tokens: list[str]
    top_ids: NDArray[Any]
    """[layers, positions, top_k], as are the next two."""
    top_tokens: NDArray[Any]
    top_probs: NDArray[Any]

    @classmethod
    def of(cls, token_ids: list[int], names: Sequence[Logprob], steps: Sequence[Mapping[int, Logprob]]) -> Lens:
        """`steps` are layer by layer."""
        import numpy as np

        shape, entries = (-1, len(token_ids), len(steps[0])), [entry for step in steps for entry in step.values()]
        return cls(
            token_ids,
            list(map(token_text, names)),
            np.array([token for step in steps for token in step]).reshape(shape),
            np.array(list(map(token_text, entries)), object).reshape(shape),
            np.array([math.exp(entry.logprob) for entry in entries], np.float32).reshape(shape),
        )

    def to_records(self) -> list[dict[str, Any]]:
        """A row for each layer, position and rank, for any library of tables."""
        import numpy as np

        return [
            {
                "layer": layer,
                "position": position,
                "input": self.tokens[position],
                "rank": rank + 1,
                "token": self.top_tokens[layer, position, rank],
                "token_id": int(self.top_ids[layer, position, rank]),
                "probability": float(self.top_probs[layer, position, rank]),
            }
            for layer, position, rank in np.ndindex(self.top_ids.shape)
        ]

    def to_pandas(self) -> Any:
        import pandas

        return pandas.DataFrame(self.to_records())

    def __repr__(self) -> str:
        layers, positions, _ = self.top_ids.shape
        return f"<sideloop.Lens: {layers} layers by {positions} positions, and then {self.top_tokens[-1, -1, 0]!r}>"

    def _repr_html_(self) -> str:
        """Plain HTML with inline styles, so that it reads the same from a saved notebook."""
        shown = range(len(self.tokens))[-_MOST_SHOWN:]
        inputs = "".join(f'<th style="{_CELL}" title="Position {i}">{_shown(self.tokens[i])}</th>' for i in shown)
        rows = "".join(
            f'<tr style="background:none"><th style="{_CELL};opacity:.6">{layer}</th>'
            f"{''.join(self._cells(layer, shown))}</tr>"
            for layer in reversed(range(len(self.top_ids)))
        )
        note = f" These are the last {len(shown)} of {len(self.tokens):,} positions." * (shown.start > 0)
        return (
            '<div class="tex2jax_ignore mathjax_ignore"><div style="overflow-x:auto">'
            '<table style="margin:0;border-collapse:collapse;font:12px ui-monospace,monospace;table-layout:auto">'
            f'<thead><tr><th style="{_CELL}">Layer</th>{inputs}</tr></thead><tbody>{rows}</tbody></table></div>'
            '<div style="opacity:.65;font-size:.85em">The next token by each layer. Deeper blue is likelier, and bold '
            f"agrees with the last layer. Hover for the alternatives.{note}</div></div>"
        )

    def _cells(self, layer: int, positions: range) -> Iterator[str]:
        for position in positions:
            tokens, probs = self.top_tokens[layer, position], self.top_probs[layer, position]
            hover = "\n".join(f"{prob:.1%}  {token!r}" for token, prob in zip(tokens, probs, strict=True))
            bold = ";font-weight:700" * bool(self.top_ids[layer, position, 0] == self.top_ids[-1, position, 0])
            style = f"{_CELL};background:rgba(60,140,255,{0.75 * probs[0]:.2f}){bold}"
            yield f'<td style="{style}" title="{escape(hover)}">{_shown(tokens[0])}</td>'


def _shown(token: str) -> str:
    return escape(token.translate(_VISIBLE) if token.strip(" ") else "␣" * len(token))
