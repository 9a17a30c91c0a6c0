"""The speed targets, and the table that sets measured speeds against them."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from figures import Figure
from timing import median_ratio

Speeds = dict[str, list[float]]  # by engine: tokens a second in each round
Runs = dict[str, Speeds]  # by `Row.run`
Results = dict[str, dict[str, Runs]]  # by machine, and then by model

STORED = "16 bits"


class Row(NamedTuple):
    name: str
    target: float | None
    job: str
    weights: str
    against: tuple[str, ...]  # how the names of the engines begin, of which the fastest counts
    engine: str = "sideloop"

    @property
    def run(self) -> str:
        return f"{self.job}, {self.weights}"

    def figure(self, runs: Runs) -> Figure | None:
        speeds = runs.get(self.run, {})
        others = [values for name, values in speeds.items() if name.startswith(self.against)]
        if not others:
            return None
        return Figure(self.name, self.target, min(median_ratio(speeds[self.engine], values) for values in others))

    def cell(self, runs: Runs) -> str:
        if figure := self.figure(runs):
            return f"{figure.cell()} ({statistics.median(runs[self.run][self.engine]):,.1f})"
        return "not supported" if self.run in runs else ""


def _rows() -> Iterator[Row]:
    llama, others = ("llama.cpp",), ("CTranslate2", "OpenVINO")
    for weights, target in ((STORED, 0.9), ("Q8_0", 0.9), ("Q4_0", 0.8), ("Q4_K_M", 0.8)):
        yield Row(f"Chat in {weights}, of memory bandwidth", target, "bandwidth", weights, ("memory's limit",))
    for weights, target in (("Q4_0", 1.15), ("Q4_K_M", 1.3)):
        yield Row(f"Chat in {weights}, against llama.cpp", target, "chat", weights, llama)
    yield Row("Chat with a draft model, against without", 1.6, "draft", STORED, ("without",))
    yield Row("Chat with a draft model, against llama.cpp F16", 1.6, "draft", STORED, llama)
    yield Row("Sampling with a draft model, against greedy without", None, "draft", STORED, ("without",), "sampling")
    for title, against, target in (("llama.cpp", llama, 2.0), ("CTranslate2 or OpenVINO", others, 1.3)):
        for weights in ("Q8_0", "Q4_K_M"):
            yield Row(f"Prefill in {weights}, against {title}", target, "prefill", weights, against)
    yield Row("A batch of 16, against llama.cpp", 2.0, "batch", "Q4_K_M", llama)
    yield Row("Decode at 8,000 tokens, against llama.cpp", 1.3, "context", "Q4_K_M", llama)
    yield Row("Chat beside a busy Python thread, of idle", 0.75, "busy-thread", "Q4_K_M", ("idle",))
    for work in ("chat", "prefill"):
        for engine in ("sideloop", "llama.cpp"):
            name = f"{engine}'s {work} with a core shared, of idle"
            yield Row(name, None, "shared-core", "Q4_K_M", (f"idle {engine} {work}",), f"{engine} {work}")


ROWS = tuple(_rows())


def table(models: Mapping[str, Runs]) -> str:
    lines = [f"| Work (tokens/s in brackets) | Target | {' | '.join(models)} |", f"|---|---|{'---|' * len(models)}"]
    for row in ROWS:
        if any(cells := [row.cell(runs) for runs in models.values()]):
            lines.append(f"| {row.name} | {f'{row.target:g}' if row.target else ''} | {' | '.join(cells)} |")
    return "\n".join(lines)
