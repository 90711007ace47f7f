"""The settings of pearl.py that follow from how long a family's episodes last, and from its data."""

from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from common import UserError
from solorl_tasks.checked_family import users_code
from solorl_tasks.family import Family, as_array
from solorl_tasks.gym_family import GymFamily
from solorl_tasks.task_files import longest_file
from solorl_tasks.vetting import global_seed

LONGEST_TRY = 2_000  # steps, in which a family that names no horizon may show that its episodes end


def own_horizon(kind: type[Family]) -> int | None:
    """The time limit that a family names, or that its environment has."""
    if "horizon" in kind.defaults or not issubclass(kind, GymFamily):
        return kind.defaults.get("horizon")
    with global_seed(0), users_code(), closing(kind()) as family:
        return family.time_limit()


def idle_length(kind: type[Family]) -> int:
    """The step at which an episode with no action ends itself, or 0 if it does not."""
    with global_seed(0), users_code(), closing(kind()) as family, np.errstate(all="ignore"):
        try:
            family.reset(family.draw_tasks(2, np.random.RandomState(0))[:1], np.random.default_rng(0))
            for step in range(1, LONGEST_TRY + 1):
                terminal = family.step(np.zeros((1, family.action_size), np.float32), np.ones(1, bool))[2]
                if as_array(terminal).any() or as_array(family.truncated).any():
                    return step
        except Exception:  # it need not be able to play past its horizon, and the run reports any earlier fault
            return 0
    return 0


def default_horizon(kind: type[Family], fallback: int) -> int:
    if horizon := own_horizon(kind):
        return horizon
    fix = "give --horizon, or a horizon in its defaults"
    if issubclass(kind, GymFamily):
        raise UserError(f"{kind.__name__}'s environment has no registered time limit: {fix}")
    if (length := idle_length(kind)) > fallback:
        raise UserError(f"an episode of {kind.__name__} lasts {length:,} steps, and would be cut at {fallback}: {fix}")
    return fallback


def family_defaults(
    kind: type[Family], base: dict[str, Any], preset: dict[str, Any], given: dict[str, Any]
) -> dict[str, Any]:
    """The preset's beat the family's, which beat `base`. `given` has the settings that were typed or stored."""
    chosen = kind.defaults | preset | (kind.paper_defaults if given.get("preset") == "paper" else {})
    if unknown := chosen.keys() - base.keys():
        raise UserError(f"{kind.__name__} or the preset has {min(unknown)!r}, which is no setting in Args")
    defaults = base | chosen
    if "horizon" not in chosen | given:
        defaults["horizon"] = default_horizon(kind, base["horizon"])
    settings = defaults | given
    horizon = settings["horizon"]
    for phase in ("posterior_steps", "extra_steps"):  # a prior episode opens them, and must not be all that they play
        if 0 < defaults[phase] <= horizon:
            defaults[phase] = 2 * horizon
    if defaults["trial_steps"] <= settings["prior_episodes"] * horizon:
        defaults["trial_steps"] = (settings["prior_episodes"] + 1) * horizon
    if settings["data_dir"] and "buffer_size" not in given:
        defaults["buffer_size"] = max(defaults["buffer_size"], longest_file(Path(settings["data_dir"]).expanduser()))
    return defaults


def require_own_horizon(kind: type[Family], stored: dict[str, Any], flags: dict[str, Any]) -> None:
    """A run that is evaluated on another family must not give it the first one's time limit unasked."""
    is_another = flags.get("eval_only") and flags.get("env_id", stored["env_id"]) != stored["env_id"]
    if not is_another or "horizon" in flags or stored["preset"] == "debug":  # which cuts every family short
        return
    if (horizon := own_horizon(kind)) and horizon != stored["horizon"]:
        cause = f"{flags['env_id']} has episodes of {horizon:,} steps, and the run had {stored['horizon']:,}"
        raise UserError(f"{cause}: choose with --horizon")
