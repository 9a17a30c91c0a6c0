"""How far rounded weights move the model's predictions, on real text."""

from __future__ import annotations

import pydoc_data.topics
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import sideloop
from contenders import OURS_INT8, REFERENCE, Contenders

_PASSAGES, _LENGTH = 8, 256


def passages(tokenizer: Any) -> list[list[int]]:
    """The starts of the longest chapters of Python's language reference, which comes with Python."""
    chapters = sorted(set(pydoc_data.topics.topics.values()), key=len)[-_PASSAGES:]
    return [tokenizer.encode(" ".join(chapter.split()[:_LENGTH]))[:_LENGTH] for chapter in chapters]


def our_logits(handle: sideloop.Handle, texts: list[list[int]]) -> list[Tensor]:
    """A logits processor notes each row, and makes the model follow the text."""

    def follow(text: list[int], rows: list[Tensor]) -> Any:
        def processor(_: Sequence[int], logits: Tensor) -> Tensor:
            rows.append(logits.clone())
            return torch.full_like(logits, -torch.inf).index_fill(0, torch.tensor(text[len(rows) % len(text)]), 0)

        return handle.submit(text[:1], max_tokens=len(text), ignore_eos=True, logits_processors=[processor])

    noted: list[list[Tensor]] = [[] for _ in texts]
    for future in list(map(follow, texts, noted)):
        future.result()
    return [torch.stack(rows) for rows in noted]


def mean_divergence(exact: list[Tensor], rounded: list[Tensor]) -> float:
    """KL(exact || rounded) for each token, in nats, from each passage's logits."""
    pairs = ((p.log_softmax(-1), q.log_softmax(-1)) for p, q in zip(exact, rounded, strict=True))
    return float(torch.cat([(p.exp() * (p - q)).sum(-1) for p, q in pairs]).mean())


def mean_divergences(all_: Contenders) -> dict[str, float]:
    """Of each 8-bit engine from float32."""
    texts = passages(all_.handles[OURS_INT8].tokenizer)
    logits = {
        name: [torch.from_numpy(peer.logits(text)) for text in texts]
        for name, peer in all_.peers.items()
        if "Q8_0" in name or name == REFERENCE
    }
    exact = logits.pop(REFERENCE)
    logits[OURS_INT8] = our_logits(all_.handles[OURS_INT8], texts)
    return {name: mean_divergence(exact, rows) for name, rows in logits.items()}
