"""Sorts runs into groups by the settings that differ between them."""

import json
import re
from collections import defaultdict
from collections.abc import Container
from contextlib import suppress
from typing import Any

from common import UserError
from solorl_tasks.naming import keyword_arguments

Settings = dict[str, Any]
EMPTY: tuple[object, ...] = (None, "", [], {}, "{}")  # the last is an empty flag that takes JSON


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def experiment(settings: Settings, ignored: set[str]) -> dict[str, str]:
    """The settings that can make a group, as text. The name comes first, so that it labels a copied script.

    An empty setting counts as absent, so that a run that does not use a new option joins those from before it.
    """
    ordered = dict(exp_name=settings.get("exp_name")) | settings
    return {name: as_text(value) for name, value in ordered.items() if name not in ignored and value not in EMPTY}


def added_later(runs: list[Settings]) -> set[str]:
    """The settings that some runs of a script have, and others lack."""
    scripts = defaultdict(list)
    for run in runs:
        scripts[run.get("exp_name")].append(set(run))
    return {name for names in scripts.values() for name in set.union(*names) - set.intersection(*names)}


def differing(runs: list[dict[str, str]]) -> list[str]:
    names = dict.fromkeys(name for run in runs for name in run)
    return [name for name in names if len({run.get(name) for run in runs}) > 1]


def distinguishing(tasks: list[str], runs: list[dict[str, str]], chosen: Container[str] = ()) -> list[str]:
    """The settings that tell apart the experiments on each task: those that a user has `chosen`, and few others.

    One that differs only between tasks is that task's default, and one that splits no group follows from the others.
    Where no choice is on record, words come before numbers, since a size follows from a name and not the reverse.
    """

    def groups(names: list[str]) -> int:
        return len({(task, *map(run.get, names)) for task, run in zip(tasks, runs, strict=True)})

    def labels(names: list[str]) -> int:
        return len({tuple(map(run.get, names)) for run in runs})

    def is_number(name: str) -> bool:
        return all(re.fullmatch(r"[-+.\de]*", run.get(name, "")) for run in runs)

    names: list[str] = [name for name in ("exp_name", "preset") if name in differing(runs)]
    for name in (name for name in differing(runs) if name in chosen and name not in names):
        splits_no_label = labels([*names, name]) == labels(names)  # as a preset's default for one task would
        if groups([*names, name]) > groups(names) or (splits_no_label and groups([name]) > groups([])):
            names.append(name)
    for name in sorted(differing(runs), key=is_number):
        if groups([*names, name]) > groups(names):
            names.append(name)
    return names


def label(run: dict[str, str], names: list[str]) -> str:
    words = [run[name] if name == "exp_name" else spelt(name, run[name]) for name in names if name in run]
    return ", ".join(words) or run.get("exp_name", "unnamed")


def labels_as_typed(runs: list[dict[str, str]], names: list[str], typed: list[Settings]) -> list[str]:
    """A flag that is no setting, such as --size, stands for those that it sets, if it makes the same groups."""
    labels = [label(run, names) for run in runs]
    chosen = [name for name in names if name in ("exp_name", "preset") or any(name in flags for flags in typed)]
    others = {name for flags in typed for name in flags} - {name for run in runs for name in run}
    for other in sorted(others) if chosen != names else ():
        both = [experiment(flags, set()) | run for flags, run in zip(typed, runs, strict=True)]
        simpler = [label(run, [*chosen, other]) for run in both]
        if len(set(simpler)) == len(set(labels)) == len(set(zip(simpler, labels, strict=True))):
            return simpler
    return labels


def spelt(name: str, value: str) -> str:
    """A setting that holds others, as --env-kwargs does, is named by them."""
    with suppress(UserError):
        if value.startswith("{"):
            return ", ".join(f"{key}={as_text(item)}" for key, item in keyword_arguments(value).items())
    return f"{name}={value}"


def differences_within(labels: list[str], runs: list[dict[str, str]]) -> list[str]:
    """The settings that differ between runs with the same label."""
    groups = defaultdict(list)
    for name, run in zip(labels, runs, strict=True):
        groups[name].append(run)
    return list(dict.fromkeys(name for group in groups.values() for name in differing(group)))
