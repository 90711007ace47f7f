"""Turn any run directories into learning curves, a Markdown table and CSV files.

solorl-report runs/pearl --reference benchmarks/results/pearl.csv
"""

import csv
import html
import importlib.util
import json
import math
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import tyro

from solorl_tools import grouping
from solorl_tools.curve_plot import Line, draw
from solorl_tools.intervals import Estimate, estimate
from solorl_tools.reference_csv import read_reference
from solorl_tools.run_files import code_version, find_runs, has_finished, read_records
from solorl_tools.scripts import CURVES, MAY_CHANGE, NOT_A_VARIANT, SCORE, SCORES, STEPS_ARE_UPDATES

ALL_TASKS = "all tasks"
CODE = "script.py"  # stands among a run's settings for the version of its code
BSUITE_SCORE = "bsuite/score"
MOST_POINTS = 100


class Run(NamedTuple):
    folder: Path
    settings: dict[str, Any]
    records: list[dict[str, Any]]


class Curve(NamedTuple):
    """One seed. A reference's steps or seconds may be NaN."""

    steps: np.ndarray
    seconds: np.ndarray
    values: np.ndarray
    finished: bool = True
    source: str = ""


class Group(NamedTuple):
    task: str
    label: str
    is_reference: bool = False


class Summary(NamedTuple):
    """A group's runs at shared steps."""

    steps: np.ndarray
    seconds: np.ndarray
    scores: list[np.ndarray]  # [steps, runs] for each task
    estimate: Estimate


def read_runs(folders: list[Path], notes: list[str]) -> list[Run]:
    runs = []
    for folder in find_runs(folders):
        try:
            settings = json.loads((folder / "args.json").read_bytes())
        except (OSError, ValueError):
            settings = None
        try:
            if not isinstance(settings, dict) or not settings.keys() >= {"env_id", "seed", "total_timesteps"}:
                raise ValueError("its args.json is damaged, or from another program")
            runs.append(Run(folder, settings | {CODE: code_version(folder)}, read_records(folder)))
            if (log := folder / "metrics.jsonl").exists() and log.read_bytes().rpartition(b"\n")[2]:
                notes.append(f"Left out the half-written last line of {log}.")
        except (OSError, ValueError) as error:
            notes.append(f"Left out {folder}: {error}.")
    return runs


def has_several_experiments(run: Run) -> bool:
    """Whether it is a run of more than one of bsuite's."""
    env_id = run.settings["env_id"]
    return env_id == "bsuite" or len({part.strip().split("/")[0] for part in env_id.split(",")}) > 1


def choose_metric(runs: list[Run], wanted: str | None) -> str:
    """By default, the main score of the script whose scores all the evaluated runs have."""
    logged = [{tag for record in run.records for tag in record} for run in runs]
    evaluated, known = [tags for tags in logged if SCORES & tags], sorted(set().union(*logged))
    if wanted and known and wanted not in known:
        sys.exit(f"error: no run logs {wanted}: try {', '.join(get_close_matches(wanted, known, 5, cutoff=0))}")
    if not wanted and any(map(has_several_experiments, runs)):  # whose returns would follow each other in one curve
        return BSUITE_SCORE
    shared = (tags[0] for tags in CURVES.values() if evaluated and all(tags[0] in found for found in evaluated))
    return wanted or next(shared, SCORE)


def counts_updates(run: Run) -> bool:
    """A renamed copy of such a script is known by its main score."""
    scores = {tags[0] for script, tags in CURVES.items() if script in STEPS_ARE_UPDATES}
    return run.settings.get("exp_name") in STEPS_ARE_UPDATES or any(scores & record.keys() for record in run.records)


def read_curve(run: Run, metric: str, notes: list[str]) -> Curve | None:
    points = {record["step"]: (record["seconds"], record[metric]) for record in run.records if metric in record}
    finite = [(step, *point) for step, point in sorted(points.items()) if math.isfinite(point[1])]
    if len(finite) < len(points) or not finite:
        notes.append(f"Left out {run.folder}: {f'its {metric} is not finite' if points else f'it has no {metric}'}.")
        return None
    steps, seconds, values = np.array(finite, float).T
    return Curve(steps, seconds, values, has_finished(run.settings, run.records), str(run.folder))


def edited_scripts(runs: list[Run]) -> set[str | None]:
    """The names of the experiments whose runs have more than one version of the code."""
    versions = {(run.settings.get("exp_name"), run.settings[CODE]) for run in runs if run.settings[CODE]}
    return {name for name, count in Counter(name for name, _ in versions).items() if count > 1}


def group_runs(runs: list[Run], metric: str, group_by: list[str], notes: list[str]) -> dict[Group, list[Curve]]:
    ignored = ({CODE} | MAY_CHANGE | NOT_A_VARIANT - {"exp_name"}) - set(group_by)
    curves = [(run, curve) for run in runs if (curve := read_curve(run, metric, notes))]
    edited = set() if group_by else edited_scripts([run for run, _ in curves])
    kept: dict[str, tuple[str, dict[str, str], Curve]] = {}
    for run, curve in sorted(curves, key=lambda pair: (not pair[1].finished, -pair[1].steps[-1])):
        task, settings = run.settings["env_id"], grouping.experiment(run.settings, ignored)
        if run.settings.get("exp_name") in edited:
            settings[CODE] = run.settings[CODE] or "unknown"
        identity = json.dumps([task, run.settings["seed"], settings], sort_keys=True)
        if (first := kept.setdefault(identity, (task, settings, curve))[2]) is not curve:
            notes.append(f"Left out {run.folder}: it has the settings and seed of {first.source}.")
    if not kept:
        return {}
    tasks, experiments = [task for task, _, _ in kept.values()], [settings for _, settings, _ in kept.values()]
    known = sorted({name for run in runs for name in run.settings} - ignored)
    for name in (name for name in group_by if name not in known):
        sys.exit(f"error: no run has the setting {name}: try {', '.join(get_close_matches(name, known, cutoff=0))}")
    names = group_by or grouping.distinguishing(tasks, experiments)
    labels = [grouping.label(settings, names) for settings in experiments]
    pooled = grouping.differences_within(labels, experiments)
    if pooled:
        where = "within a group" if group_by else "between the tasks of a group"
        notes.append(f"These settings differ {where}: {', '.join(pooled)}.")
    shared = set(known).intersection(
        *(run.settings for run, _ in curves)
    )  # those of one script alone would only be noise
    if implied := [name for name in grouping.differing(experiments) if name in shared - {*names, *pooled}]:
        notes.append(f"These settings also differ between groups: {', '.join(implied)}.")
    if not group_by and (added := grouping.added_later([run.settings for run in runs]) & {*names}):
        others = [{name: value for name, value in run.items() if name not in added} for run in experiments]
        notes.append(
            f"Some runs are older than {', '.join(sorted(added))}, and are kept apart. If they are the same experiment,"
            f" give --group-by {' '.join(grouping.distinguishing(tasks, others) or ['exp_name'])}."
        )
    if edited:
        others = [{name: value for name, value in run.items() if name != CODE} for run in experiments]
        notes.append(
            "Runs that different versions of a script made are kept apart. If the edit changed no result,"
            f" give --group-by {' '.join(grouping.distinguishing(tasks, others) or ['exp_name'])}."
        )
    if group_by and CODE not in group_by:
        versions = defaultdict(set)
        for run, _ in curves:  # also those left out as repeats, which may be the ones with the new code
            if run.settings[CODE]:
                versions[grouping.label(grouping.experiment(run.settings, ignored), names)].add(run.settings[CODE])
        for label in (label for label in sorted(versions) if len(versions[label]) > 1):
            notes.append(
                f"The runs of {label} were made by {len(versions[label])} versions of the code:"
                f" to compare those, give --group-by {' '.join([*names, CODE])}."
            )
    groups = defaultdict(list)
    for (task, _, curve), label in zip(kept.values(), labels, strict=True):
        groups[Group(task, label)].append(curve)
    return {group: sorted(groups[group], key=lambda curve: curve.source) for group in sorted(groups)}


def group_reference(
    path: Path, decimal: str | None, tasks: set[str], metric: str, notes: list[str]
) -> dict[Group, list[Curve]]:
    points, gaps, totals = read_reference(path, decimal)
    if gaps:
        notes.append(f"Left out the lines of {path} that lack a step or a value: {', '.join(map(str, gaps))}.")
    if totals:
        notes.append(f"Left out the lines of {path} that are totals or averages: {', '.join(map(str, totals))}.")
    if len(tasks) > 1 and not points[0].env_id:
        sys.exit(f"error: {path} does not say which of the {len(tasks)} tasks it is for: add an env_id column")
    seeds = defaultdict(list)
    for point in (point for point in points if point.metric in ("", metric)):
        seeds[point.env_id or min(tasks), point.variant, point.seed].append((point.step, point.seconds, point.value))
    if not seeds:
        notes.append(f"Left out {path}: it has no {metric}.")
    if others := sorted({task for task, _, _ in seeds} - tasks):
        notes.append(f"Left out the tasks of {path} that no run has: {', '.join(others)}.")
    groups = defaultdict(list)
    for (task, variant, _), rows in sorted(seeds.items()):
        if task in tasks:
            steps, seconds, values = np.array(sorted(rows), float).T
            groups[Group(task, f"{path.name} {variant}".strip(), True)].append(Curve(steps, seconds, values))
    return groups


def without_unfinished(group: Group, curves: list[Curve], step: float | None, notes: list[str]) -> list[Curve]:
    """One run that has only begun should not cut its whole group short."""
    if step is None:
        whole, reason = [curve for curve in curves if curve.finished], "it has not finished"
    else:
        whole, reason = [curve for curve in curves if not curve.steps[-1] < step], "it ends before --step"
    if not whole:
        reason = "has finished" if step is None else "reaches --step"
        notes.append(f"No run of {group.label} on {group.task} {reason}: they are scored as far as they go.")
        return curves
    for curve in (curve for curve in curves if not any(curve is other for other in whole)):
        notes.append(f"Left out {curve.source or f'a seed of {group.label}'}: {reason} (step {curve.steps[-1]:.0f}).")
    return whole


def shared_steps(curves: list[Curve], limit: float | None) -> np.ndarray:
    """Logged steps in the range that every curve covers, so that nothing is extrapolated. There may be none."""
    first, last = max(curve.steps[0] for curve in curves), min(curve.steps[-1] for curve in curves)
    last = last if limit is None else min(last, limit)
    steps = np.unique(np.concatenate([[last], *(curve.steps for curve in curves)]))
    steps = steps[(first <= steps) & (steps <= last)]
    return steps[np.linspace(0, len(steps) - 1, min(len(steps), MOST_POINTS)).round().astype(int)]


def summarise(tasks: list[list[Curve]], limit: float | None) -> Summary | None:
    curves = [curve for task in tasks for curve in task]
    if len(steps := shared_steps(curves, limit)):
        scores = [np.stack([np.interp(steps, curve.steps, curve.values) for curve in task], 1) for task in tasks]
        seconds = np.mean([np.interp(steps, curve.steps, curve.seconds) for curve in curves], 0)
        return Summary(steps, seconds, scores, estimate(*scores))
    if limit is not None and any(curve.steps[-1] > limit for curve in curves):
        return None
    # With no step in common, as in a reference that has none, all that is left is each run's last score.
    scores = [np.array([[curve.values[-1] for curve in task]]) for task in tasks]
    step, seconds = np.mean([(curve.steps[-1], curve.seconds[-1]) for curve in curves], 0)
    return Summary(np.array([step]), np.array([seconds]), scores, estimate(*scores))


def summarise_groups(groups: dict[Group, list[Curve]], limit: float | None, notes: list[str]) -> dict[Group, Summary]:
    summaries = {}
    for group, curves in groups.items():
        name, ends = f"{group.label} on {group.task}", [curve.steps[-1] for curve in curves]
        if not (summary := summarise([curves], limit)):
            notes.append(f"Left out {name}: some of its runs have no score as early as --step.")
            continue
        summaries[group] = summary
        if summary.steps[-1] > min(ends):
            notes.append(f"The runs of {name} share no step: each gives its last score, at their mean step.")
        elif limit is None and max(ends) > min(ends):
            notes.append(f"The runs of {name} end at steps {min(ends):.0f} to {max(ends):.0f}: scored at the first.")
    return summaries


def summarise_over_tasks(
    groups: dict[Group, list[Curve]], bounds: dict[str, tuple[float, float]], limit: float | None, notes: list[str]
) -> dict[Group, Summary]:
    """For each label that has every task. If a task ends earlier than the others, only the last scores are pooled."""
    tasks, summaries = sorted({group.task for group in groups}), {}
    if bounds and (wrong := [task for task in tasks if task not in bounds or bounds[task][0] == bounds[task][1]]):
        sys.exit(f"error: --bounds needs every task, with two different scores: add {wrong[0]} LOW HIGH")
    counts = Counter(group._replace(task=ALL_TASKS) for group in groups if len(tasks) > 1)
    if any(count < len(tasks) for count in counts.values()):
        notes.append(f"Groups that lack any of the {len(tasks)} tasks have no row for {ALL_TASKS}.")
    for total in (total for total, count in counts.items() if count == len(tasks)):
        strata = []
        for task in tasks:
            low, high = bounds.get(task, (0, 1))
            curves = groups[total._replace(task=task)]
            strata.append([curve._replace(values=(curve.values - low) / (high - low)) for curve in curves])
        parts = [part for curves in strata if (part := summarise([curves], limit))]
        if len({part.steps[-1] for part in parts}) == 1 and (summary := summarise(strata, limit)):
            summaries[total] = summary
        else:
            scores, unknown = [part.scores[0][-1:] for part in parts], np.array([math.nan])
            summaries[total] = Summary(unknown, unknown, scores, estimate(*scores))
        if len(set(map(len, strata))) > 1:
            notes.append(f"In {ALL_TASKS}, the tasks on which {total.label} has more runs weigh more.")
    if summaries and not bounds:
        notes.append(f"The scores of {ALL_TASKS} are pooled as they are: if their scales differ, give --bounds.")
    return summaries


def as_row(group: Group, summary: Summary, metric: str, point: int = -1) -> dict[str, Any]:
    row: dict[str, Any] = dict(env_id=group.task, group=group.label, metric=metric)
    scores = np.concatenate(summary.scores, 1)[point]
    numbers = dict(runs=len(scores), step=summary.steps[point], seconds=summary.seconds[point])
    numbers |= {name: values[point] for name, values in summary.estimate._asdict().items()} | dict(mean=scores.mean())
    return row | {name: None if math.isnan(number) else float(f"{number:.10g}") for name, number in numbers.items()}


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


def markdown(metric: str, rows: list[dict[str, Any]], notes: list[str], escape: Callable[[str], str]) -> str:
    def score(number: float) -> str:
        return f"{number:.3g}" if abs(number) < 100 else f"{number:,.0f}"

    cells = [
        {
            "task": escape(row["env_id"]),
            "group": escape(row["group"]),
            "runs": f"{row['runs']:.0f}",
            "step": "" if row["step"] is None else f"{row['step']:,.0f}",
            "minutes": "" if row["seconds"] is None else f"{row['seconds'] / 60:.2f}",
            "IQM": score(row["iqm"]),
            "95% interval": "" if row["low"] is None else f"{score(row['low'])} to {score(row['high'])}",
        }
        for row in rows
    ]
    lines = [cells[0], ["---"] * len(cells[0]), *(row.values() for row in cells)]
    table = [f"| {' | '.join(line)} |" for line in lines]
    return "\n".join([f"# {escape(metric)}", "", *table, "", *(f"- {escape(note)}" for note in notes)]).rstrip()


def plot(summaries: dict[Group, Summary], metric: str, steps: str, out: Path) -> None:
    for name, x_label in (("steps", steps), ("time", "minutes")):
        lines = []
        for (task, label, is_reference), summary in summaries.items():
            x, (iqm, low, high) = summary.steps if name == "steps" else summary.seconds / 60, summary.estimate
            is_level = np.isnan(summary.steps).all()
            if is_level or not np.isnan(x).all():
                y_label = "IQM over tasks" if task == ALL_TASKS else metric
                lines.append(Line(task, y_label, label, None if is_level else x, iqm, (low, high), is_reference))
        with_curves = {line.task for line in lines if line.x is not None}
        draw([line for line in lines if line.task in with_curves], x_label, out / f"{name}.png")


def report(
    folders: list[Path],
    /,
    out: Path = Path("runs/report"),
    metric: str | None = None,
    step: float | None = None,
    group_by: tuple[str, ...] = (),
    bounds: tuple[tuple[str, float, float], ...] = (),
    reference: tuple[Path, ...] = (),
    decimal: Literal[".", ","] | None = None,
) -> None:
    """Turn runs into report.md, scores.csv, curves.csv, steps.png and time.png.

    Args:
        folders: run directories, or folders that hold them
        out: the folder for the five files, which are replaced
        metric: any logged tag; the default is the script's main score
        step: score every group at this step, and not at its last
        group_by: the settings that make a group; the default is those that differ
        bounds: TASK LOW HIGH for each task: the scores that count as 0 and 1 when tasks are pooled
        reference: CSV files of scores to compare with
        decimal: their decimal mark, where they leave it open
    """
    if not importlib.util.find_spec("matplotlib"):
        sys.exit("error: the report needs matplotlib: pip install matplotlib")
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
    summaries = dict(sorted(summaries.items(), key=lambda item: item[0].task))
    ranges = {task: (low, high) for task, low, high in bounds}
    summaries |= summarise_over_tasks({group: groups[group] for group in summaries}, ranges, step, notes)
    if any(len(curves) < 5 for group, curves in groups.items() if not group.is_reference):
        notes.append("Some groups have few runs: one gives no interval, and a handful give one that is too narrow.")

    scores = [as_row(group, summary, metric) for group, summary in summaries.items()]
    curves = [as_row(*item, metric, point) for item in summaries.items() for point in range(len(item[1].steps))]
    text = markdown(metric, scores, notes, escape_markdown)
    out.mkdir(parents=True, exist_ok=True)
    write_csv(scores, out / "scores.csv")
    write_csv(curves, out / "curves.csv")
    plot(summaries, metric, "updates" if all(map(counts_updates, runs)) else "environment steps", out)
    (out / "report.md").write_text(f"{text}\n\n![By steps](steps.png)\n![By time](time.png)\n", encoding="utf-8")
    print(f"{markdown(metric, scores, notes, escape=str)}\n\nfiles in {out}")


def main(argv: list[str] | None = None) -> None:
    try:
        tyro.cli(report, args=argv)
    except OSError as error:
        sys.exit(f"error: {error}. Fix that, or use another --out")


if __name__ == "__main__":
    main()
