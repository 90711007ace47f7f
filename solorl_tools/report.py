"""Turn any run directories into figures and tables, for a screen and for a paper.

solorl-report runs/pearl --reference benchmarks/results/pearl.csv
"""

import math
import re
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tyro

from solorl_tools import tables
from solorl_tools.conditions import AS_TRAINED, read_conditions, trained_condition, varying_options
from solorl_tools.curves import (
    Curve,
    Group,
    Run,
    choose_metric,
    counts_updates,
    group_reference,
    group_runs,
    read_runs,
    without_unfinished,
)
from solorl_tools.figures import Bar, Line, draw_bars, draw_curves
from solorl_tools.intervals import estimate
from solorl_tools.scripts import SCORE
from solorl_tools.summaries import ALL_TASKS, Comparison, Summary, compare, summarise_groups, summarise_over_tasks
from solorl_tools.tables import Score, Table

LOWER_IS_BETTER = re.compile(r"distance|error|loss|regret")
CONDITION_FILES = ("conditions.csv", "conditions.png", "conditions.pdf", "conditions.tex", "kept.tex")
OPTIONAL_FILES = (*CONDITION_FILES, "improvement.csv", "improvement.tex")
Conditions = dict[tuple[Group, str], np.ndarray]  # a row for each run: its score there, and as trained


class Names:
    """What the figures and the tables call the groups, the tasks, the conditions and the metric."""

    def __init__(self, renamed: dict[str, str], kinds: list[set[str]], notes: list[str]) -> None:
        self.renamed = renamed
        known = sorted({spelling for kind in kinds for name in kind for spelling in (name, self.short(name))})
        for old in (old for old in renamed if old not in known):
            notes.append(f"--rename finds nothing called {old!r}: choose from {', '.join(map(repr, known))}.")
        for kind in kinds:
            new = [self(name) for name in kind]
            for name in (name for name in new if new.count(name) > 1):
                sys.exit(f"error: two things would be called {name!r}: --rename one, or pool groups with --group-by")

    @staticmethod
    def short(name: str) -> str:
        return "return" if name == SCORE else re.sub(r"^dm_control/(.+)-v0$", r"\1", name)

    def __call__(self, name: str) -> str:
        return self.renamed.get(name, self.renamed.get(self.short(name), self.short(name)))

    def place(self, name: str) -> int:
        """Those that were renamed come first, in that order."""
        places = (place for place, old in enumerate(self.renamed) if old in (name, self.short(name)))
        return next(places, len(self.renamed))

    def order(self, group: Group) -> tuple[Any, ...]:
        return group.task == ALL_TASKS, self.place(group.task), group.task, self.place(group.label)


def gather_conditions(
    runs: list[Run], groups: dict[Group, list[Curve]], summaries: dict[Group, Summary], metric: str, notes: list[str]
) -> Conditions:
    """Of the weights at the step at which each group is scored. Empty if all were evaluated as they were trained."""
    if not any((run.folder / "evaluations.jsonl").exists() for run in runs):
        return {}
    settings = {str(run.folder): run.settings for run in runs}
    evaluated = []
    for group, summary in summaries.items():
        if group.is_reference or group.task == ALL_TASKS:
            continue
        peers = [other for other in groups if other.task == group.task and not other.is_reference]
        varying = varying_options([settings[curve.source] for other in peers for curve in groups[other]])
        for curve, trained in zip(groups[group], summary.scores[0][-1], strict=True):
            step = curve.steps[np.abs(curve.steps - summary.steps[-1]).argmin()]
            scores = read_conditions(Path(curve.source), settings[curve.source], metric, step, trained, notes, varying)
            evaluated.append((group, trained_condition(settings[curve.source], varying), scores))
    found = defaultdict(list)
    for name in {name for _, _, scores in evaluated for name in scores}:
        for group, own, scores in evaluated:
            if name in scores or name == own:
                found[group, name].append((scores.get(name, scores[AS_TRAINED]), scores[AS_TRAINED]))
    for (group, name), rows in sorted(found.items()):
        if len(rows) < len(groups[group]):
            notes.append(f"Only {len(rows)} of the runs of {group.label} on {group.task} were evaluated with {name}.")
    return {key: np.array(rows) for key, rows in found.items()} if {name for _, name in found} - {AS_TRAINED} else {}


def numbers(**values: Any) -> dict[str, float | None]:
    return {name: None if math.isnan(value) else float(f"{value:.10g}") for name, value in values.items()}


def as_row(group: Group, summary: Summary, metric: str, point: int = -1) -> dict[str, Any]:
    scores = np.concatenate(summary.scores, 1)[point]
    iqm, low, high = (values[point] for values in summary.estimate)
    row = numbers(runs=len(scores), step=summary.steps[point], seconds=summary.seconds[point])
    row |= numbers(iqm=iqm, low=low, high=high, mean=scores.mean())
    return dict(env_id=group.task, group=group.label, metric=metric) | row


def details(rows: list[dict[str, Any]]) -> Table:
    table = Table("Every group", [["task", "group", "runs", "step", "minutes", "IQM", "95% interval"]])
    for row in rows:
        step = "" if row["step"] is None else f"{row['step']:,.0f}"
        minutes = "" if row["seconds"] is None else f"{row['seconds'] / 60:.2f}"
        interval = "" if row["low"] is None else f"{tables.rounded(row['low'])} to {tables.rounded(row['high'])}"
        table.rows.append(
            [row["env_id"], row["group"], f"{row['runs']:.0f}", step, minutes, Score(row["iqm"]), interval]
        )
    return table


def write_scores(summaries: dict[Group, Summary], metric: str, names: Names, out: Path) -> dict[str, Table]:
    renamed = [(group._replace(label=names(group.label)), summary) for group, summary in summaries.items()]
    rows = [as_row(*item, metric) for item in renamed]
    tables.write_csv(rows, out / "scores.csv")
    points = [as_row(*item, metric, point) for item in renamed for point in range(len(item[1].steps))]
    tables.write_csv(points, out / "curves.csv")
    cells = {
        ((group.label,), names(group.task)): Score(*(values[-1] for values in summary.estimate))
        for group, summary in renamed
    }
    return dict(
        scores=tables.crossed(f"{names(metric)}: IQM and 95% interval", ["method"], cells), details=details(rows)
    )


def write_comparisons(comparisons: list[Comparison], names: Names, out: Path) -> dict[str, Table]:
    table = Table("The probability that a run of one group improves on one of another", [])
    table.rows.append(["method", "improves on", "tasks", "probability"])
    rows = []
    for better, worse, tasks, (chance, low, high) in comparisons:
        table.rows.append([names(better), names(worse), str(tasks), Score(*np.round([chance, low, high], 2))])
        row = numbers(tasks=tasks, probability=chance, low=low, high=high)
        rows.append(dict(group=names(better), improves_on=names(worse)) | row)
    tables.write_csv(rows, out / "improvement.csv")
    return dict(improvement=table)


def write_conditions(found: Conditions, metric: str, names: Names, out: Path, width: float) -> dict[str, Table]:
    """The share that is kept means something only where scores start from zero, and more is better."""
    has_shares = all((rows >= 0).all() for rows in found.values()) and not LOWER_IS_BETTER.search(metric)

    def place(key: tuple[Group, str]) -> tuple[Any, ...]:
        *task, method = names.order(key[0])
        return *task, key[1] != AS_TRAINED, names.place(key[1]), key[1], method, key[0].label

    scores, shares, bars, rows = {}, {}, [], []
    for group, condition in sorted(found, key=place):
        changed, trained = found[group, condition].T
        task, label, column = names(group.task), names(group.label), names(condition)
        score = scores[(task, column), label] = Score(*map(float, estimate(changed)))
        share = changed.sum() / trained.sum() if has_shares and trained.any() else math.nan
        if condition != AS_TRAINED and not math.isnan(share):
            shares[(task, column), label] = Score(round(100 * share))
        bars.append(Bar(task, names(metric), label, column, score))
        row = numbers(
            runs=len(changed), iqm=score.value, low=score.low, high=score.high, mean=changed.mean(), kept=share
        )
        rows.append(dict(env_id=group.task, group=label, condition=column, metric=metric) | row)
    tables.write_csv(rows, out / "conditions.csv")
    draw_bars(bars, out / "conditions", width)
    written = dict(conditions=tables.crossed(f"{names(metric)} by condition", ["task", "condition"], scores))
    if shares:
        written["kept"] = tables.crossed("The percentage of the mean score that is kept", ["task", "condition"], shares)
    return written


def plot(summaries: dict[Group, Summary], metric: str, steps: str, names: Names, out: Path, width: float) -> None:
    for name, x_label in (("steps", steps), ("time", "minutes")):
        lines = []
        for (task, label, is_reference), summary in summaries.items():
            x, (iqm, low, high) = summary.steps if name == "steps" else summary.seconds / 60, summary.estimate
            is_level = np.isnan(summary.steps).all()
            if is_level or not np.isnan(x).all():
                y_label = "IQM over tasks" if task == ALL_TASKS else names(metric)
                line = Line(names(task), y_label, names(label), None if is_level else x, iqm, (low, high), is_reference)
                lines.append(line)
        with_curves = {line.panel for line in lines if line.x is not None}
        draw_curves([line for line in lines if line.panel in with_curves], x_label, out / name, width)


def as_markdown(metric: str, found: dict[str, Table], notes: list[str], escape: Callable[[str], str]) -> str:
    parts = [f"# {escape(metric)}", *(tables.markdown(table, escape) for table in found.values())]
    return "\n\n".join([*parts, "\n".join(f"- {escape(note)}" for note in notes)]).rstrip()


def report(
    folders: list[Path],
    /,
    out: Path = Path("runs/report"),
    metric: str | None = None,
    step: float | None = None,
    group_by: tuple[str, ...] = (),
    rename: tuple[tuple[str, str], ...] = (),
    bounds: tuple[tuple[str, float, float], ...] = (),
    reference: tuple[Path, ...] = (),
    decimal: Literal[".", ","] | None = None,
    width: float = 3.25,
) -> None:
    """Turn runs into report.md, figures as PNG and PDF, and tables as CSV and LaTeX.

    Args:
        folders: run directories, or folders that hold them
        out: the folder for the files, which are replaced
        metric: any logged tag; the default is the script's main score
        step: score every group at this step, and not at its last
        group_by: the settings that make a group; the default is those that differ
        rename: OLD NEW for any groups, tasks, conditions or the metric, in the order in which to show them
        bounds: TASK LOW HIGH for each task: the scores that count as 0 and 1 when tasks are pooled
        reference: CSV files of scores to compare with
        decimal: their decimal mark, where they leave it open
        width: of the PDF figures, in inches; the default is a column of a two-column paper
    """
    if not 2 <= width <= 30:
        sys.exit(f"error: --width is in inches, from 2 to 30, and not {width:g}")
    notes: list[str] = []
    runs = read_runs(folders, notes)
    metric = choose_metric(runs, metric)
    groups = group_runs(runs, metric, [name.replace("-", "_") for name in group_by], notes)
    if not groups:
        sys.exit("\n".join(["error: no run in those folders has a score yet: wait for an evaluation", *notes]))
    tasks = {group.task for group in groups}
    for path in reference:
        if (found := group_reference(path, decimal, tasks, metric, notes)).keys() & groups.keys():
            sys.exit(f"error: two references are named {path.name}: rename one")
        groups |= found
    groups = {group: without_unfinished(group, curves, step, notes) for group, curves in groups.items()}
    summaries = summarise_groups(groups, step, notes)
    if all(group.is_reference for group in summaries):
        sys.exit(f"error: no group has a score as early as step {step:g}: raise --step")
    ranges = {task: (low, high) for task, low, high in bounds}
    summaries |= summarise_over_tasks({group: groups[group] for group in summaries}, ranges, step, notes)
    conditions = gather_conditions(runs, groups, summaries, metric, notes)
    kinds = [{group.label for group in groups}, tasks | {ALL_TASKS}, {name for _, name in conditions}, {metric}]
    names = Names(dict(rename), kinds, notes)
    summaries = {group: summaries[group] for group in sorted(summaries, key=names.order)}
    comparisons = compare(summaries, bool(LOWER_IS_BETTER.search(metric)), notes)
    if any(len(curves) < 5 for group, curves in groups.items() if not group.is_reference):
        notes.append("Some groups have few runs: one gives no interval, and a handful give one that is too narrow.")

    out.mkdir(parents=True, exist_ok=True)
    for name in OPTIONAL_FILES:  # an earlier report's would pass for this one's
        (out / name).unlink(missing_ok=True)
    written = write_scores(summaries, metric, names, out)
    written |= write_comparisons(comparisons, names, out) if comparisons else {}
    written |= write_conditions(conditions, metric, names, out, width) if conditions else {}
    for name in written.keys() - {"details"}:
        (out / f"{name}.tex").write_text(tables.latex(written[name]), encoding="utf-8")
    plot(summaries, metric, "updates" if all(map(counts_updates, runs)) else "environment steps", names, out, width)
    pictures = [
        "![By steps](steps.png)",
        "![By time](time.png)",
        *["![By condition](conditions.png)"] * bool(conditions),
    ]
    text = as_markdown(metric, written, notes, tables.escape_markdown)
    (out / "report.md").write_text("\n".join([text, "", *pictures, ""]), encoding="utf-8")
    print(f"{as_markdown(metric, written, notes, escape=str)}\n\nfiles in {out}")


def main(argv: list[str] | None = None) -> None:
    try:
        tyro.cli(report, args=argv)
    except OSError as error:
        sys.exit(f"error: {error}. Fix that, or use another --out")


if __name__ == "__main__":
    main()
