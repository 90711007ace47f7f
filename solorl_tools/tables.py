"""Writes tables as CSV, Markdown and LaTeX, in all of which a user's names stay text."""

import csv
import html
import math
import re
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

LATEX_MARKS = {mark: rf"\{mark}" for mark in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
}
LATEX_MARKS |= {mark: f"{{{mark}}}" for mark in "[]*"}  # after a row's end they would be its options


class Score(NamedTuple):
    """Without an interval, its ends are NaN."""

    value: float
    low: float = math.nan
    high: float = math.nan


class Table(NamedTuple):
    title: str
    rows: list[list[str | Score]]  # the heading first
    has_sections: bool = False  # which the first column names. LaTeX gives each a line, as a page is narrow


def csv_cell(cell: float | str | None) -> str | None:
    """An apostrophe keeps a spreadsheet from running a name as a formula."""
    if isinstance(cell, str):
        return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
    return None if cell is None else f"{cell:.10g}"


def write_csv(rows: list[dict[str, Any]], path: Path) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(rows[0])
        writer.writerows(map(csv_cell, row.values()) for row in rows)


def escape_markdown(text: str) -> str:
    """Underscores inside a word are not markup, and stay as they are."""
    escaped = re.sub(r"[\\`*\[\]|~$]|\b_+|_+\b", lambda match: "".join(f"\\{mark}" for mark in match[0]), text)
    return " ".join(html.escape(escaped, quote=False).splitlines())


def escape_latex(text: str) -> str:
    escaped = "".join(LATEX_MARKS.get(character, character) for character in " ".join(text.split()))
    return re.sub(r"([-`'!?,])(?=[-`',])", r"\1{}", escaped)  # or two would be set as one dash or quotation mark


def rounded(number: float) -> str:
    if abs(number) >= 99.95:
        return f"{number:,.0f}"
    return f"{number:.3g}"


def markdown(table: Table, escape: Callable[[str], str] = escape_markdown) -> str:
    def text(cell: str | Score) -> str:
        if isinstance(cell, str):
            return escape(cell)
        return rounded(cell.value) + ("" if math.isnan(cell.low) else f" ({rounded(cell.low)} to {rounded(cell.high)})")

    heading, *rows = ([text(cell) for cell in row] for row in table.rows)
    lines = [f"| {' | '.join(row)} |" for row in (heading, ["---"] * len(heading), *rows)]
    return "\n".join([f"## {escape(table.title)}", "", *lines])


def latex(table: Table) -> str:
    """A tabular with the rules of booktabs, to \\input into a table."""

    def text(cell: str | Score) -> str:
        if isinstance(cell, str):
            return escape_latex(cell)
        value, low, high = (re.sub("^-", "$-$", rounded(number)) for number in cell)
        return value if math.isnan(cell.low) else rf"{value} {{\scriptsize [{low}, {high}]}}"

    first = int(table.has_sections)
    heading, *body = (" & ".join(map(text, row[first:])) + r" \\" for row in table.rows)
    columns = list(zip(*table.rows[1:], strict=True))[first:]
    rows: list[str] = []
    for (before, row), line in zip(pairwise(table.rows), body, strict=True):
        if table.has_sections and (not rows or row[0] != before[0]):
            rows += [r"\midrule"] * bool(rows)
            rows.append(rf"\multicolumn{{{len(columns)}}}{{@{{}}l}}{{\emph{{{text(row[0])}}}}} \\")
        rows.append(line)
    alignment = "".join("c" if any(isinstance(cell, Score) for cell in column) else "l" for column in columns)
    lines = [r"{\setlength{\tabcolsep}{4pt}%", rf"\begin{{tabular}}{{@{{}}{alignment}@{{}}}}"]
    lines += [r"\toprule", heading, r"\midrule", *rows, r"\bottomrule"]
    return "\n".join([f"% {' '.join(table.title.split())}", *lines, r"\end{tabular}}", ""])


def crossed(title: str, corner: list[str], cells: dict[Any, Score]) -> Table:
    """`cells` go by a row's names and a column's, in the order of their first appearance."""
    rows, columns = (dict.fromkeys(key[side] for key in cells) for side in (0, 1))
    body = [[*row, *(cells.get((row, column), "") for column in columns)] for row in rows]
    return Table(title, [[*corner, *columns], *body], has_sections=len(corner) > 1)
