"""Reads runs and references into groups of learning curves. What is left out, and why, goes into `notes`."""

import json
import math
import sys
from collections import Counter, defaultdict
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from solorl_tools import grouping
from solorl_tools.reference_csv import read_reference
from solorl_tools.run_files import chosen_flags, code_version, find_runs, has_finished, read_records
from solorl_tools.scripts import CURVES, MAY_CHANGE, NOT_A_VARIANT, SCORE, SCORES, STEPS_ARE_UPDATES

CODE = "script.py"  # stands among a run's settings for the version of its code
BSUITE_SCORE = "bsuite/score"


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
    records = [chosen_flags(Path(curve.source)) for _, _, curve in kept.values()]
    typed = [{name: flags[name] for name in flags.keys() - ignored} for flags in records]
    names = group_by or grouping.distinguishing(tasks, experiments, {name for flags in typed for name in flags})
    labels = grouping.labels_as_typed(experiments, names, [{} if group_by else flags for flags in typed])
    pooled = grouping.differences_within(labels, experiments)
    if pooled:
        where = "within a group" if group_by else "between the tasks of a group"
        notes.append(f"These settings differ {where}: {', '.join(pooled)}.")
    # The settings of one script alone would only be noise.
    shared = set(known).intersection(*(run.settings for run, _ in curves))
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
