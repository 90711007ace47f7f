"""Reads what --eval-only has recorded: a run's scores under other conditions than it was trained in."""

import json
import math
from collections import defaultdict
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


def condition(line: dict[str, Any], settings: dict[str, Any]) -> str:
    """A name for all that differs from the run. Other seeds or more episodes only measure the same thing again."""
    changes = {name: value for name, value in line.items() if "/" not in name and name not in NOT_A_CONDITION}
    changes = {name: value for name, value in changes.items() if value != settings.get(name)}
    own = {} if "env_id" in changes else keyword_arguments(settings.get("env_kwargs", "{}"))
    options = keyword_arguments(line["env_kwargs"]) if "env_kwargs" in line else own
    own = PLAIN_LOOKS | own
    changes |= {key: value for key, value in sorted(options.items()) if key not in own or value != own[key]}
    changes.pop(TRAINED_CAMERA, None)
    if is_best(line):
        changes["weights"] = "best.pt"
    return ", ".join(f"{name}={as_text(value)}" for name, value in changes.items()) or AS_TRAINED


def is_trained_in(name: str, settings: dict[str, Any]) -> bool:
    """Whether a condition of other runs' evaluations is this run's own."""
    own = PLAIN_LOOKS | keyword_arguments(settings.get("env_kwargs", "{}"))
    parts = {f"{key}={as_text(value)}" for key, value in [*own.items(), ("env_id", settings["env_id"])]}
    return set(name.split(", ")) <= parts


def episodes(settings: dict[str, Any]) -> int:
    return next((settings[name] for name in COUNTS if name in settings), 1)


def is_best(line: dict[str, Any]) -> bool:
    return line.get("weights") == "best.pt"


def read_conditions(
    run_dir: Path, settings: dict[str, Any], metric: str, step: float, notes: list[str]
) -> dict[str, float]:
    """The scores of the weights at this step: of each seed's longest and latest evaluation, pooled."""
    path = run_dir / "evaluations.jsonl"
    scores: dict[str, dict[Any, tuple[float, int]]] = defaultdict(dict)
    of_other_steps = set()
    for number, text in enumerate(path.read_bytes().splitlines() if path.exists() else [], start=1):
        try:
            line = json.loads(text)
            name = condition(line, settings)
            if not math.isfinite(line.get(metric, math.nan)):
                notes.append(f"Left out line {number} of {path}: it has no finite {metric}.")
            elif line["step"] == step or is_best(line):
                count, seed = episodes(settings | line), line.get("seed")
                least = episodes(settings) if name == AS_TRAINED else 0  # which the run's own evaluation had
                if count >= scores[name].get(seed, (math.nan, least))[1]:
                    scores[name][seed] = line[metric], count
            else:
                of_other_steps.add(name)
        except (ValueError, TypeError, KeyError, AttributeError, UserError):
            notes.append(f"Left out line {number} of {path}: it is damaged.")
    if missed := sorted(of_other_steps - scores.keys()):
        notes.append(f"Left out the evaluations of {run_dir} that are not of step {step:.0f}: {'; '.join(missed)}.")
    return {name: fmean(*zip(*by_seed.values(), strict=True)) for name, by_seed in scores.items() if by_seed}
