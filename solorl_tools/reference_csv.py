"""Reads scores to compare with: a file of collect.py's, a TensorBoard export, or a table saved from a spreadsheet."""

import csv
import io
import json
import re
import sys
from pathlib import Path
from typing import NamedTuple

HEADINGS = {  # each column's accepted names, best first
    "value": ("value", "score", "return", "reward", "episodic_return"),
    "step": ("step", "steps", "global_step", "timesteps"),
    "seconds": ("seconds",),
    "env_id": ("env_id", "env", "task"),
    "variant": ("variant", "method", "algorithm", "agent"),
    "seed": ("seed",),
    "metric": ("metric",),
}
NUMBERS, LABELS = ("value", "step", "seconds"), ("env_id", "variant", "seed", "metric")
BLANKS = {"", "-", "na", "n/a", "#n/a", "nan", "null", "none"}
TOTAL = re.compile(r"(.+ )?(sub)?totals?:?", re.IGNORECASE)
STATISTIC = re.compile(r"(mean|average|avg|median|iqm|std|stdev|overall|all tasks)[.:]?", re.IGNORECASE)


class Point(NamedTuple):
    """A label whose column is absent is empty, and such a number is None."""

    value: float
    step: float | None
    seconds: float | None
    env_id: str
    variant: str
    seed: str
    metric: str


def read_cells(path: Path) -> tuple[dict[int, dict[str, str]], str]:
    """The known columns of each line below the heading, by line number, and the delimiter."""
    content = path.read_bytes()
    text = content.decode(json.detect_encoding(content), "replace")  # a legacy encoding loses only its accents
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        lines = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader if "".join(cells).strip()]
        for place, (_, heading) in enumerate(lines):
            names = [re.sub(r"[\s-]+", "_", cell.lower()) for cell in heading]
            places = {column: [names.index(name) for name in HEADINGS[column] if name in names] for column in HEADINGS}
            if not (places["value"] and (places["step"] or places["env_id"])):
                continue
            if twice := [names[at[0]] for at in places.values() if at and names.count(names[at[0]]) > 1]:
                raise ValueError(f"two columns are named {twice[0]}: rename the one that is not wanted")
            table = {}
            for number, cells in lines[place + 1 :]:
                if any(cells[len(heading) :]):
                    raise ValueError(
                        f"line {number} has more cells than the heading: quote those that hold {delimiter!r}"
                    )
                if cells != heading:  # files that were joined repeat it
                    table[number] = {column: "".join(cells[at[0] : at[0] + 1]) for column, at in places.items() if at}
            return table, delimiter
    raise ValueError("no line names the columns value, and step or env_id: add such a heading, and save it as CSV")


def parse_number(cell: str, decimal: str) -> float | None:
    """None unless it is a number with this decimal mark. The other mark, spaces or apostrophes may group thousands."""
    grouping = rf"[{'.' if decimal == ',' else ','}\s'\u2019]"
    whole, fraction = rf"(\d+|[1-9]\d{{0,2}}({grouping}\d{{3}})+)", rf"[{decimal}]\d+"
    cell = cell.replace("\N{MINUS SIGN}", "-")
    if match := re.fullmatch(
        rf"([-+]?(?:{whole}(?:{fraction})?|{fraction})(?:[eE][-+]?\d{{1,2}})?)(?P<unit>[kKM]?)", cell
    ):
        unit = {"": 1, "k": 1e3, "K": 1e3, "M": 1e6}[match["unit"]]
        return float(re.sub(grouping, "", match[1]).replace(decimal, ".")) * unit
    return None


def decimal_mark(cells: list[tuple[int, str]], marks: str) -> str:
    """The one of these marks with which every cell is a number."""
    for line, cell in cells:
        if not (marks := "".join(mark for mark in marks if parse_number(cell, mark) is not None)):
            raise ValueError(
                f"cannot read {cell!r} on line {line}: write a plain number, with the others' decimal mark"
            )
    for line, cell in cells:
        if len({parse_number(cell, mark) for mark in marks}) > 1:
            raise ValueError(f"{cell} on line {line} could be read in two ways: give --decimal . or --decimal ,")
    return marks[0]


def seed_name(cell: str, decimal: str) -> str:
    """One spelling for a whole number, which a spreadsheet or a data frame may write as 1, 01, 1.0 or 1,0."""
    if cell.isdecimal():  # a float would round a long one
        return str(int(cell))
    numbers = (parse_number(cell, mark) for mark in (decimal, ".", ","))
    return next((str(int(number)) for number in numbers if number is not None and number.is_integer()), cell)


def summary_lines(table: dict[int, dict[str, str]]) -> list[int]:
    """The lines that sum up others. A method may be named Average, and a mean may be all that is known of the seeds."""

    def group(row: dict[str, str]) -> tuple[str | None, ...]:
        return row.get("env_id"), row.get("variant"), row.get("metric")

    with_seeds = {group(row) for row in table.values() if not STATISTIC.fullmatch(row.get("seed", ""))}
    return [
        line
        for line, row in table.items()
        if any(TOTAL.fullmatch(row.get(column, "")) for column in ("env_id", "variant", "seed", "step"))
        or any(STATISTIC.fullmatch(row.get(column, "")) for column in ("env_id", "step"))
        or (STATISTIC.fullmatch(row.get("seed", "")) and group(row) in with_seeds)
    ]


def read_reference(path: Path, decimal: str | None = None) -> tuple[list[Point], list[int], list[int]]:
    """The points, then the lines that were left out: those that lack a value or a step, and those that are totals."""
    try:
        table, delimiter = read_cells(path)
        totals = summary_lines(table)
        table = {line: row for line, row in table.items() if line not in totals}
        gaps = [line for line, row in table.items() if {row["value"].lower(), row.get("step", "0").lower()} & BLANKS]
        table = {line: row for line, row in table.items() if line not in gaps}
        if not table:
            raise ValueError("it has no scores: add some below the heading")
        cells = [(line, row.get(column, "")) for line, row in table.items() for column in NUMBERS]
        cells = [(line, cell) for line, cell in cells if cell.lower() not in BLANKS]
        plain = delimiter == "," and all(parse_number(cell, ".") is not None for _, cell in cells)
        mark = decimal_mark(cells, decimal or ("." if plain else ".,"))
    except (OSError, ValueError, csv.Error) as error:
        sys.exit(f"error: reference {path}: {error}")
    points: dict[tuple[object, ...], Point] = {}
    for line, row in table.items():
        value, step, seconds = (parse_number(row.get(column, ""), mark) for column in NUMBERS)
        point = Point(value or 0.0, step, seconds, *(row.get(column, "") for column in LABELS))
        point = point._replace(seed=seed_name(point.seed, mark))
        if any(column in row and not row[column] for column in ("env_id", "seed", "metric")):
            sys.exit(f"error: reference {path}: line {line} lacks its task, seed or metric: fill in every cell")
        if points.setdefault((step, *point[3:]), point) != point:
            sys.exit(
                f"error: reference {path}: line {line} is a second score for one step: add a seed or variant column"
            )
    return list(points.values()), gaps, totals
