"""Scores groups of learning curves at the steps that they share, task by task and over all tasks."""

import math
import sys
from collections import Counter
from itertools import combinations
from typing import NamedTuple

import numpy as np

from solorl_tools.curves import Curve, Group
from solorl_tools.intervals import Estimate, estimate, improvement

ALL_TASKS = "all tasks"
MOST_POINTS = 100
MOST_COMPARED = 20  # groups, of which every pair gets a row


class Summary(NamedTuple):
    """A group's runs at shared steps."""

    steps: np.ndarray
    seconds: np.ndarray
    scores: list[np.ndarray]  # [steps, runs] for each task
    estimate: Estimate


class Comparison(NamedTuple):
    better: str
    worse: str
    tasks: int
    probability: Estimate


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


def compare(summaries: dict[Group, Summary], lower_is_better: bool, notes: list[str]) -> list[Comparison]:
    """Each pair of groups, on the tasks that both have. A reference needs seeds, as a mean is not a run's score."""
    scores: dict[str, dict[str, Summary]] = {}
    for group, summary in summaries.items():
        if group.task != ALL_TASKS and not (group.is_reference and summary.scores[0].shape[1] < 2):
            scores.setdefault(group.label, {})[group.task] = summary
    if len(scores) > MOST_COMPARED:
        notes.append(f"There are more than {MOST_COMPARED} groups, so no pairs are compared: give fewer runs.")
        return []
    comparisons, sign = [], -1 if lower_is_better else 1
    for pair in combinations(scores, 2):
        if not (tasks := sorted(scores[pair[0]].keys() & scores[pair[1]].keys())):
            continue
        ends = [[scores[label][task].steps[-1] for task in tasks] for label in pair]
        if not np.allclose(ends[0], ends[1], rtol=0.05):
            notes.append(f"{pair[0]} and {pair[1]} are compared at different steps: give --step.")
        first, second = ([sign * scores[label][task].scores[0][-1] for task in tasks] for label in pair)
        if (chance := improvement(first, second)).value >= 0.5:
            comparisons.append(Comparison(*pair, len(tasks), chance))
        else:
            comparisons.append(Comparison(*pair[::-1], len(tasks), improvement(second, first)))
    return comparisons
