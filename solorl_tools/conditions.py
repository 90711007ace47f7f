"""Reads what --eval-only has recorded: a run's scores under other conditions than it was trained in."""

import json
import math
from collections import defaultdict
from collections.abc import Container
from pathlib import Path
from statistics import fmean
from typing import Any

from common import UserError
from solorl_tasks.naming import TRAINED_CAMERA, keyword_arguments
from solorl_tools.grouping import as_text

AS_TRAINED = "as trained"
COUNTS = ("num_eval_episodes", "num_eval_trials")
NOT_A_CONDITION = {"step", "weights", "seed", "total_timesteps", "env_kwargs", *COUNTS}
PLAIN_LOOKS = dict(colours="none", background="none", camera="none")


def trained_options(settings: dict[str, Any]) -> dict[str, Any]:
    return PLAIN_LOOKS | keyword_arguments(str(settings.get("env_kwargs") or {}))


def varying_options(runs: list[dict[str, Any]]) -> set[str]:
    """The keys of --env-kwargs in which the training of these runs differs."""
    options = [trained_options(settings) for settings in runs]
    return {key for own in options for key in own if any(other.get(key) != own[key] for other in options)}


def as_name(changes: dict[str, Any]) -> str:
    return ", ".join(f"{name}={as_text(value)}" for name, value in changes.items())


def condition(line: dict[str, Any], settings: dict[str, Any], varying: Container[str]) -> str:
    """A name for all that differs from the run. Other seeds or more episodes only measure the same thing again.

    It also has the options that vary between the runs, or one name would mean another condition for each.
    """
    changes = {name: value for name, value in line.items() if "/" not in name and name not in NOT_A_CONDITION}
    changes = {name: value for name, value in changes.items() if value != settings.get(name)}
    own, varying = (PLAIN_LOOKS, ()) if "env_id" in changes else (trained_options(settings), varying)
    options = trained_options(line) if "env_kwargs" in line else dict(own)
    options.pop(TRAINED_CAMERA, None)
    changed = {key for key in options if key not in own or options[key] != own[key]}
    if not (changes or changed or is_best(line)):
        return AS_TRAINED
    changes |= {key: options[key] for key in sorted(options) if key in changed or key in varying}
    return as_name(changes | (dict(weights="best.pt") if is_best(line) else {}))


def trained_condition(settings: dict[str, Any], varying: Container[str]) -> str:
    """The name that this run's own condition has among the evaluations of the others."""
    return as_name({key: value for key, value in sorted(trained_options(settings).items()) if key in varying})


def episodes(settings: dict[str, Any]) -> int:
    return next((settings[name] for name in COUNTS if name in settings), 1)


def is_best(line: dict[str, Any]) -> bool:
    return line.get("weights") == "best.pt"


def read_conditions(
    run_dir: Path,
    settings: dict[str, Any],
    metric: str,
    step: float,
    trained: float,
    notes: list[str],
    varying: Container[str] = (),
) -> dict[str, float]:
    """The scores of the weights at this step: of each seed's longest and latest evaluation, pooled.

    `trained` is the score of the run's own evaluation.
    """
    path = run_dir / "evaluations.jsonl"
    scores: dict[str, dict[Any, tuple[float, int]]] = defaultdict(dict)
    scores[AS_TRAINED][settings.get("seed")] = trained, episodes(settings)
    of_other_steps = set()
    for number, text in enumerate(path.read_bytes().splitlines() if path.exists() else [], start=1):
        try:
            line = json.loads(text)
            name = condition(line, settings, varying)
            if not math.isfinite(line.get(metric, math.nan)):
                notes.append(f"Left out line {number} of {path}: it has no finite {metric}.")
            elif line["step"] == step or is_best(line):
                count, seed = episodes(settings | line), line.get("seed")
                if count >= scores[name].get(seed, (math.nan, 0))[1]:
                    scores[name][seed] = line[metric], count
            else:
                of_other_steps.add(name)
        except (ValueError, TypeError, KeyError, AttributeError, UserError):
            notes.append(f"Left out line {number} of {path}: it is damaged.")
    if missed := sorted(of_other_steps - scores.keys()):
        notes.append(f"Left out the evaluations of {run_dir} that are not of step {step:.0f}: {'; '.join(missed)}.")
    return {name: fmean(*zip(*by_seed.values(), strict=True)) for name, by_seed in scores.items()}
