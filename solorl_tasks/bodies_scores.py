"""Turns the outcomes on each pair into the tags that are logged, a line and a table."""

import math
import re
from collections import defaultdict
from itertools import product

import numpy as np

from solorl_tasks.bodies_identity import Trained, split_of
from solorl_tasks.bodies_pairs import MEASURES, Pair, Report

SPLITS = dict(seen="", new_body="_new_body", new_task="_new_task", new_both="_new_both")  # and their part of a tag
POLICIES = ("eval", "expert", "random")  # as tags begin; the first is the learner


def kind_of(pair: str) -> str:
    """Such as arm, for arm4-mass/reach."""
    return re.split("[0-9/]", pair)[0]


def summarise(reports: list[Report], trained: Trained) -> dict[str, float]:
    """Each pair's scores, and their means over each split and each seen kind."""
    means = defaultdict(list)
    returns: list[float] = []
    for pair, outcomes, _ in reports:
        split = split_of(pair.identity, trained)
        groups = [f"_pairs/{pair.name}", SPLITS[split]]
        if split == "seen":
            groups.append(f"_seen_{kind_of(pair.name)}")
            returns.extend(outcomes["eval"].get("episodic_return", []))
        for policy, group in product(outcomes, groups):
            for measure, values in outcomes[policy].items():
                means[f"{policy}{group}/{measure}"].append(values.mean())
    score = {tag: float(np.mean(values)) for tag, values in means.items()}
    if returns:
        score["eval/episodic_return_std"] = float(np.std(returns))
        score["eval/episodic_return_max"] = float(max(returns))
    return score


def merit(score: dict[str, float]) -> float:
    """What the best weights are chosen by. Data without goals has no return."""
    return score.get("eval/episodic_return", -score["eval/action_error"])


def describe(score: dict[str, float]) -> str:
    measures = {tag.rpartition("/")[2] for tag in score}
    measure = next(name for name in ("normalized_distance", "return_share", "action_error") if name in measures)
    tags = {split: f"eval{group}/{measure}" for split, group in SPLITS.items()}
    by_split = ", ".join(f"{split} {score[tag]:.3f}" for split, tag in tags.items() if tag in score)
    total = f"return {score['eval/episodic_return']:.1f}; " if "eval/episodic_return" in score else ""
    return f"{total}{measure}: {by_split}"


def print_table(score: dict[str, float], pairs: list[Pair], trained: Trained) -> None:
    rows = {f"_pairs/{pair.name}": f"{pair.name} ({split_of(pair.identity, trained)})" for pair in pairs}
    rows |= {group: f"all {split}" for split, group in SPLITS.items() if f"eval{group}/action_error" in score}
    width = max(map(len, rows.values()))
    print(" " * width + "".join(f"{measure:>24}" for measure in MEASURES))
    print(" " * width + f"{'learner':>10}{'expert':>7}{'random':>7}" * len(MEASURES) + "  action_error")
    for group, title in rows.items():
        cells = [score.get(f"{policy}{group}/{measure}", math.nan) for measure, policy in product(MEASURES, POLICIES)]
        layout = "{:10.2f}{:7.2f}{:7.2f}" * 2 + "{:10.1f}{:7.1f}{:7.1f}" * 2 + "{:14.4f}"
        print(title.ljust(width) + layout.format(*cells, score[f"eval{group}/action_error"]).replace("nan", "  -"))
