"""The table of targets as a picture: a panel for each model, and in each row a bar for each machine."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from target_table import ROWS, Results, Row, Runs

_MET, _MISSED, _NO_TARGET = "#3b7cc4", "#e0641c", "#a6a6a6"
_HATCHES = ("", "/////", ".....", "xxxxx")
_ROW_HEIGHT = 0.8


def _bar(place: int) -> dict[str, Any]:
    return {"hatch": _HATCHES[place % len(_HATCHES)], "edgecolor": "white", "linewidth": 0.5}


def _draw_row(panel: Any, y: int, row: Row, machines: list[Runs]) -> None:
    height, figures = _ROW_HEIGHT / len(machines), [row.figure(runs) for runs in machines]
    if not any(figures):
        note = "not supported" if any(row.run in runs for runs in machines) else "not measured"
        panel.annotate(f" {note}", (0, y), va="center", fontsize=8, color="#777777")
    elif row.target:
        panel.vlines(row.target, y - 0.48, y + 0.48, color="black", linewidth=1.6, zorder=3)
    for place, figure in enumerate(figures):
        if figure:
            middle = y - _ROW_HEIGHT / 2 + (place + 0.5) * height
            colour = _MISSED if figure.missed else _MET if row.target else _NO_TARGET
            panel.barh(middle, figure.value, height, facecolor=colour, **_bar(place))
            style = {"color": "#b34700", "weight": "bold"} if figure.missed else {}
            end = max(figure.value, row.target or 0)
            panel.annotate(f" {figure.value:.2f}", (end, middle), va="center_baseline", fontsize=8.5, **style)


def draw(results: Results, path: Path) -> None:
    every = [runs for models in results.values() for runs in models.values()]
    rows = [row for row in ROWS if any(row.run in runs for runs in every)]
    models = list(dict.fromkeys(model for own in results.values() for model in own))
    size = 4.2 + 2.5 * max(len(models), 2), 1.5 + len(rows) * (0.1 + 0.16 * len(results))
    figure = Figure(figsize=size, layout="constrained")
    panels = figure.subplots(1, len(models), sharex=True, sharey=True, squeeze=False)[0]
    for panel, model in zip(panels, models, strict=True):
        for y, row in enumerate(rows):
            _draw_row(panel, y, row, [own.get(model, {}) for own in results.values()])
        panel.axvline(1, color="#cccccc", linewidth=0.8, zorder=0)
        panel.set_title(model, fontsize=10)
        panel.set(yticks=range(len(rows)), yticklabels=[row.name for row in rows], xlabel="ratio of speeds")
        panel.set(ylim=(len(rows) - 0.4, -0.6))
        panel.tick_params(axis="y", length=0)
        panel.margins(x=0.2)
        panel.spines[["top", "right"]].set_visible(False)
    outcomes = {"met": _MET, "missed": _MISSED, "no target": _NO_TARGET}
    keys = [Line2D([], [], color="black", marker="|", markersize=12, markeredgewidth=1.6, linestyle="", label="target")]
    keys += [Patch(color=colour, label=label) for label, colour in outcomes.items()]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    machines = [Patch(facecolor="#555555", label=name, **_bar(place)) for place, name in enumerate(results)]
    figure.legend(handles=machines, loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path, dpi=100)
