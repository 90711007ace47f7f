"""Draws the report's figures twice: as PNG for a screen, and as PDF at a paper's width."""

import math
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator
from numpy.typing import ArrayLike

from solorl_tools.tables import Score

STYLE: dict[Any, Any] = {
    "font.size": 8,
    "axes.titlesize": 8,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "legend.fontsize": 7,
    "lines.linewidth": 1.2,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.alpha": 0.3,
    "text.parse_math": False,  # a dollar sign in a name would start a formula
    "pdf.fonttype": 42,  # conferences refuse the default, Type 3
}
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#8c564b", "#7f7f7f", "#9467bd")
MARKERS = "os^vDPX<>*h"  # one more than the colours, so that 110 groups differ
LETTERS_PER_INCH = 16
SCREEN_WIDTH = 7.5  # inches, which are 150 pixels each


class Line(NamedTuple):
    panel: str
    y_label: str
    label: str
    x: ArrayLike | None  # None is a level across the panel
    y: Any
    band: tuple[ArrayLike, ArrayLike]
    dashed: bool = False


class Bar(NamedTuple):
    panel: str
    y_label: str
    label: str
    condition: str
    score: Score


def wrapped(text: str, inches: float) -> str:
    return textwrap.fill(text, round(inches * LETTERS_PER_INCH))


def save(items: list[Any], fill: Callable[..., Any], least_width: float, path: Path, paper_width: float) -> None:
    """A panel for each of the items' `panel`s, and below them one legend of their `label`s.

    `fill` draws a panel's items on its axes, given their labels' styles, and returns the legend's entries.
    """
    panels = {item.panel: item.y_label for item in items}
    labels = list(dict.fromkeys(item.label for item in items))
    styles = {
        label: dict(color=COLOURS[number % len(COLOURS)], marker=MARKERS[number % len(MARKERS)])
        for number, label in enumerate(labels)
    }
    for suffix, width in ((".png", SCREEN_WIDTH), (".pdf", paper_width)):
        rows = math.ceil(len(panels) / max(1, width // least_width))
        columns = math.ceil(len(panels) / rows)
        legends = [wrapped(label, width - 0.6) for label in labels]
        inches = [max(map(len, legend.split("\n"))) / LETTERS_PER_INCH + 0.5 for legend in legends]
        legend_columns = len(labels) if sum(inches) <= width else int(max(1, width // max(inches)))
        legend_rows = math.ceil(sum(legend.count("\n") + 1 for legend in legends) / legend_columns)
        panel_height = min(2.6, 0.55 + 0.6 * width / columns)
        with matplotlib.rc_context(STYLE):
            figure = Figure(figsize=(width, rows * panel_height + 0.16 * legend_rows + 0.1), layout="constrained")
            handles: dict[str, Any] = {}
            for number, (panel, y_label) in enumerate(panels.items()):
                axes = figure.add_subplot(rows, columns, number + 1)
                handles |= fill(axes, [item for item in items if item.panel == panel], styles, width / columns)
                axes.set_title(wrapped(panel, width / columns - 0.2))
                if number % columns == 0 or y_label != items[0].y_label:
                    axes.set_ylabel(wrapped(y_label, panel_height - 0.3))
                axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
            entries = [handles[label] for label in labels]
            figure.legend(entries, legends, loc="outside lower center", ncols=legend_columns, frameon=False)
            figure.savefig(path.with_suffix(suffix), dpi=150)


def draw_curves(lines: list[Line], x_label: str, path: Path, paper_width: float) -> None:
    def fill(axes: Axes, own: list[Line], styles: dict[str, Any], _: float) -> dict[str, Any]:
        handles: dict[str, Any] = {}
        for line in own:
            style = styles[line.label] | dict(linestyle="--" if line.dashed else "-", markersize=3)
            if line.x is None:
                handles[line.label] = axes.axhline(line.y[-1], **style | dict(marker=""))
            else:
                (handles[line.label],) = axes.plot(line.x, line.y, markevery=math.ceil(len(line.y) / 10), **style)
                axes.fill_between(line.x, *line.band, color=style["color"], alpha=0.15, linewidth=0)
        axes.set_xlabel(x_label)
        axes.set_xlim(left=0)
        axes.xaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5, 10]))
        if axes.get_xlim()[1] >= 1000:
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid()
        return handles

    save(lines, fill, 1.6, path, paper_width)


def draw_bars(bars: list[Bar], path: Path, paper_width: float) -> None:
    conditions = list(dict.fromkeys(bar.condition for bar in bars))

    def fill(axes: Axes, own: list[Bar], styles: dict[str, Any], inches: float) -> dict[str, Any]:
        handles, labels = {}, list(styles)
        for bar in own:
            x = conditions.index(bar.condition) + 0.8 * ((labels.index(bar.label) + 0.5) / len(labels) - 0.5)
            handles[bar.label] = axes.bar(x, bar.score.value, 0.8 / len(labels), color=styles[bar.label]["color"])
            axes.vlines(x, bar.score.low, bar.score.high, color="0.2", linewidth=0.6)
        letters = max(7, round(LETTERS_PER_INCH * 0.9 * (inches - 0.5) / len(conditions)))
        names = [name.replace("=", " ") for name in conditions]
        is_crowded = max(len(word) for name in names for word in name.split(" ")) > letters
        names = [textwrap.fill(name, 16 if is_crowded else letters) for name in names]
        slant: dict[str, Any] = dict(rotation=40, ha="right", rotation_mode="anchor") if is_crowded else {}
        axes.set_xticks(np.arange(len(conditions)), names, **slant)
        axes.grid(axis="y")
        return handles

    save(bars, fill, 0.6 * len(conditions) + 0.5, path, paper_width)
