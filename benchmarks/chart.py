"""The comparison as a picture: a row of panels for each model."""

from __future__ import annotations

import statistics
from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from contenders import OURS, is_8_bit

_COLOURS = {(True, False): "#1f5fa8", (False, False): "#a9c4e2", (True, True): "#c2570c", (False, True): "#f0c5a0"}

Speeds = Mapping[str, Mapping[str, list[float]]]  # by job, and then by engine


def draw(models: Mapping[str, Speeds], path: Path) -> None:
    columns = max(map(len, models.values()))
    figure = Figure(figsize=(3.2 * columns + 2.5, 3.7 * len(models) + 0.4), layout="constrained")
    panels = figure.subplots(len(models), columns, sharey=True, squeeze=False)
    every = {name for jobs in models.values() for speeds in jobs.values() for name in speeds}
    names = sorted(every, key=lambda name: (is_8_bit(name), not name.startswith(OURS), name.lower()))
    for row, (model, jobs) in zip(panels, models.items(), strict=True):
        for panel, (job, speeds) in zip(row, jobs.items(), strict=True):
            for name, values in speeds.items():
                place, median = names.index(name), statistics.median(values)
                panel.barh(place, median, color=_COLOURS[name.startswith(OURS), is_8_bit(name)])
                panel.hlines(place, min(values), max(values), color="#333333", linewidth=0.8)
                panel.annotate(f" {median:.0f}", (max(values), place), va="center", fontsize=9)
            panel.set_title(f"{model}\n{job}", fontsize=10)
            panel.set(yticks=range(len(names)), yticklabels=names, ylim=(len(names) - 0.4, -0.6), xlabel="tokens/s")
            panel.margins(x=0.18)
            panel.spines[["top", "right"]].set_visible(False)
    keys = [
        Patch(color=_COLOURS[True, False], label="16 or 32 bits"),
        Patch(color=_COLOURS[True, True], label="8 bits"),
    ]
    figure.legend(handles=keys, loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=100)
