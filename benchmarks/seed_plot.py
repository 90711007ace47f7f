"""Draws every seed of the committed results, for collect.py. Variants differ by task, so each panel has a legend."""

import math
import textwrap
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import ArrayLike

COLUMNS, LABEL_WIDTH = 4, 48


class Line(NamedTuple):
    task: str
    metric: str
    label: str
    x: ArrayLike
    y: list[float]


def plain(text: str) -> str:
    """A dollar sign would start a formula."""
    return text.replace("$", r"\$")


def draw(lines: list[Line], x_label: str, path: Path) -> None:
    """A panel for each task and metric. Lines with one label share a colour, in every panel."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure
    from matplotlib.layout_engine import ConstrainedLayoutEngine
    from matplotlib.ticker import EngFormatter

    panels: dict[tuple[str, str], list[Line]] = defaultdict(list)
    for line in lines:
        panels[line.task, line.metric].append(line)
    shades: Any = colormaps["tab20"]
    palette = shades.colors[::2] + shades.colors[1::2]
    labels = dict.fromkeys(line.label for line in lines)
    colours = {label: palette[number % len(palette)] for number, label in enumerate(labels)}
    legends = {label: plain(textwrap.fill(label, LABEL_WIDTH, break_on_hyphens=False)) for label in labels}
    legend_rows = max(
        sum(legends[label].count("\n") + 1 for label in {line.label for line in panel}) for panel in panels.values()
    )
    rows = math.ceil(len(panels) / COLUMNS)
    columns = math.ceil(len(panels) / rows)
    figure = Figure(
        figsize=(4.4 * columns, (3.3 + 0.2 * legend_rows) * rows), layout=ConstrainedLayoutEngine(wspace=0.08)
    )
    for number, ((task, metric), panel) in enumerate(panels.items(), start=1):
        axes, handles = figure.add_subplot(rows, columns, number), {}
        for line in panel:
            style: dict[str, Any] = dict(color=colours[line.label], marker="." if len(line.y) < 30 else "")
            (handles[legends[line.label]],) = axes.plot(line.x, line.y, **style)
        axes.set(title=plain(task), xlabel=x_label, ylabel=plain(metric))
        if axes.get_xlim()[1] >= 1000:
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
        below: dict[str, Any] = dict(loc="upper center", bbox_to_anchor=(0.5, -0.2))  # to hide no curve
        axes.legend(handles.values(), handles, fontsize="small", **below)
    figure.savefig(path, dpi=100, bbox_inches="tight")
