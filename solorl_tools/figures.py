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
TEXT_LINE = 0.125  # inches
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
    x_label: str
    label: str
    condition: str
    score: Score


def wrapped(text: str, inches: float) -> str:
    return textwrap.fill(text, round(inches * LETTERS_PER_INCH))


def starts_a_row(axes: Axes) -> bool:
    place = axes.get_subplotspec()
    return place is None or place.is_first_col()


def score_ticks() -> MaxNLocator:
    return MaxNLocator(5, steps=[1, 2, 2.5, 5, 10])


def save(items: list[Any], fill: Callable[..., Any], least_width: float, path: Path, paper_width: float) -> None:
    """A panel for each of the items' `panel`s, and below them one legend of their `label`s.

    `fill` draws a panel's items on its axes, given their labels' styles and its width in inches. It returns the
    legend's entries, and the height that it needs.
    """
    panels = list(dict.fromkeys(item.panel for item in items))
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
        with matplotlib.rc_context(STYLE):
            figure = Figure(layout="constrained")
            handles: dict[str, Any] = {}
            for number, panel in enumerate(panels):
                axes = figure.add_subplot(rows, columns, number + 1)
                drawn, height = fill(axes, [item for item in items if item.panel == panel], styles, width / columns)
                handles |= drawn
            figure.set_size_inches(width, rows * height + 0.16 * legend_rows + 0.1)
            entries = [handles[label] for label in labels]
            figure.legend(entries, legends, loc="outside lower center", ncols=legend_columns, frameon=False)
            figure.savefig(path.with_suffix(suffix), dpi=150)


def draw_curves(lines: list[Line], x_label: str, path: Path, paper_width: float) -> None:
    def fill(axes: Axes, own: list[Line], styles: dict[str, Any], width: float) -> tuple[dict[str, Any], float]:
        handles: dict[str, Any] = {}
        for line in own:
            style = styles[line.label] | dict(linestyle="--" if line.dashed else "-", markersize=3)
            if line.x is None:
                handles[line.label] = axes.axhline(line.y[-1], **style | dict(marker=""))
            else:
                (handles[line.label],) = axes.plot(line.x, line.y, markevery=math.ceil(len(line.y) / 10), **style)
                axes.fill_between(line.x, *line.band, color=style["color"], alpha=0.15, linewidth=0)
        axes.set_title(wrapped(own[0].panel, width - 0.2))
        axes.set_xlabel(x_label)
        axes.set_xlim(left=0)
        axes.xaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5, 10]))
        if axes.get_xlim()[1] >= 1000:
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        height = min(2.6, 0.55 + 0.6 * width)
        if starts_a_row(axes) or own[0].y_label != lines[0].y_label:
            axes.set_ylabel(wrapped(own[0].y_label, height - 0.3))
        axes.yaxis.set_major_locator(score_ticks())
        axes.grid()
        return handles, height

    save(lines, fill, 1.6, path, paper_width)


def draw_bars(bars: list[Bar], path: Path, paper_width: float) -> None:
    """The bars lie on their sides, so that the conditions' names have room however long and many they are."""
    conditions = list(dict.fromkeys(bar.condition for bar in bars))

    def fill(axes: Axes, own: list[Bar], styles: dict[str, Any], width: float) -> tuple[dict[str, Any], float]:
        handles, labels = {}, list(styles)
        for bar in own:
            y = conditions.index(bar.condition) + 0.8 * ((labels.index(bar.label) + 0.5) / len(labels) - 0.5)
            handles[bar.label] = axes.barh(y, bar.score.value, 0.8 / len(labels), color=styles[bar.label]["color"])
            axes.hlines(y, bar.score.low, bar.score.high, color="0.2", linewidth=0.6)
        names = [wrapped(name.replace("=", " "), 0.4 * width) for name in conditions]
        axes.set_yticks(np.arange(len(names)), names if starts_a_row(axes) else [""] * len(names))
        axes.set_ylim(len(names) - 0.5, -0.5)
        axes.set_title(wrapped(own[0].panel, 0.55 * width))
        axes.set_xlabel(wrapped(own[0].x_label, 0.55 * width))
        axes.xaxis.set_major_locator(score_ticks())
        axes.grid(axis="x")
        text_lines = max(len(name.splitlines()) for name in names)
        return handles, 0.7 + len(names) * (0.06 + max(0.055 * len(labels), TEXT_LINE * text_lines))

    save(bars, fill, 2.8, path, paper_width)
