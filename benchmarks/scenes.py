"""Jobs that only sideloop runs: speculation, and a chat beside a long prompt."""

from __future__ import annotations

import itertools
import statistics
import time

import sideloop
from timing import random_prompt

_PASSAGES = (
    "The harbour town wakes early. By five the boats are back, and the crews unload their catch onto the wet stones "
    "while gulls circle overhead. Buyers from the inland restaurants walk along the crates, lifting a gill here and "
    "pressing a flank there. Prices are agreed in a few words. By eight the quay has been hosed down, and the only "
    "sign of the morning's trade is a smell of salt and diesel.",
    "To reset the router, hold the small button on its back for ten seconds, until the light turns amber. Wait two "
    "minutes for it to start again. Then join the network whose name is printed on the label, open a browser, and "
    "follow the steps on the page that appears. Your old settings will be gone, so have your account number at hand "
    "before you begin.",
)
REWRITES = [f"Rewrite this passage, fixing any spelling mistakes:\n\n{passage}" for passage in _PASSAGES]
FREE_PROSE = ["Write a story about a lighthouse keeper.", "What should I think about before adopting a dog?"]


def reply_speed(handle: sideloop.Handle, prompts: list[str]) -> float:
    """New tokens a second, the prompts' time included."""
    started, count = time.perf_counter(), 0
    for prompt in prompts:
        stream = handle.stream(prompt, max_tokens=96)
        for _ in stream:
            pass
        count += len(stream.result().token_ids)
    return count / (time.perf_counter() - started)


def p99_gap_beside_long_prompt(handle: sideloop.Handle, length: int) -> float:
    """Seconds between a stream's deltas, for as long as another request's prompt takes."""
    with handle.stream(FREE_PROSE[0], ignore_eos=True) as chat:
        next(chat)
        times, long = [time.perf_counter()], handle.submit(random_prompt(length), max_tokens=1)
        while not long.done():
            next(chat)
            times.append(time.perf_counter())
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    return statistics.quantiles(gaps, n=100, method="inclusive")[-1]
