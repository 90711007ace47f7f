"""Reads a pair's .npz file. docs/bc_transformer.md has its keys."""

import math
import re
import zipfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from common import UserError
from solorl_tasks.bodies_pairs import Episode, Pair
from solorl_tasks.bodies_robot import Arrays, Robot

ROWS = ("time", "qpos", "qvel", "act", "ctrl", "goals")  # the arrays of a file that have a row for each state
KEYS = re.compile("|".join([*ROWS, "xml", "assets/.+", "goal_(sites|radii|axes|origins)", "horizon"]))


def read_arrays(path: Path) -> Arrays:
    """Only the keys of the format: others may hold anything."""
    arrays = {}
    try:
        with zipfile.ZipFile(path) as archive:
            for key in filter(KEYS.fullmatch, (name.removesuffix(".npy") for name in archive.namelist())):
                with archive.open(f"{key}.npy") as member:
                    arrays[key] = np.lib.format.read_array(member, allow_pickle=False)
    except Exception as error:  # damage can show as nearly any exception
        if "allow_pickle" in str(error):
            raise UserError(f"{key} holds Python objects: save a plain array of numbers or text") from error
        raise UserError(f"it is damaged ({error}): replace or remove it") from error
    return arrays


def checked_array(arrays: Arrays, key: str, *shape: int, default: Any = None) -> np.ndarray:
    """Finite numbers of this shape, in which -1 is any size."""
    if key not in arrays and default is None and all(shape):
        raise UserError(f"it has no {key}: add that array")
    array = arrays[key] if key in arrays else np.full(shape, default or 0)
    sizes = [size for size in shape if size != 1]  # axes of one entry may be left out, or added
    if array.dtype.kind not in "biuf" or (sizes != [-1] and [*np.squeeze(array).shape] != sizes):
        raise UserError(f"{key} is {array.dtype} {array.shape}: it must be numbers of shape {shape}")
    if not (finite := np.isfinite(array := array.reshape(shape))).all():
        raise UserError(f"{key} is not finite in row {np.argwhere(~np.atleast_1d(finite))[0, 0]}: mend or remove it")
    return array.astype(float)


def texts(arrays: Arrays, key: str) -> list[str]:
    if (array := arrays.get(key, np.array([]))).size and array.dtype.kind not in "SU":
        raise UserError(f"{key} is {array.dtype}: it must be text")
    words = (word.decode(errors="replace") if isinstance(word, bytes) else word for word in array.ravel().tolist())
    return [word.removeprefix("\ufeff") for word in words]


def parse_robot(arrays: Arrays) -> Robot:
    import mujoco

    if not (xml := "\n".join(texts(arrays, "xml"))):
        raise UserError("it has no xml: add the text of the model")
    assets = {}
    for key, array in arrays.items():
        if key.startswith("assets/"):
            content = "\n".join(texts(arrays, key)).encode() if array.dtype.kind == "U" else array.tobytes()
            assets[key.removeprefix("assets/")] = content
    try:
        model = mujoco.MjModel.from_xml_string(xml, assets)
    except ValueError as error:
        raise UserError(f"its xml does not compile ({' '.join(str(error).split())}): mend it") from error
    sites = texts(arrays, "goal_sites")
    origins = texts(arrays, "goal_origins")
    if (origins and len(origins) != len(sites)) or ("goals" in arrays and not sites):
        raise UserError("goals, goal_sites and goal_origins must have an entry for each goal: mend them")
    return Robot(model, sites, checked_array(arrays, "goal_axes", len(sites), 3, default=1), origins)


def unstacked(arrays: Arrays) -> Arrays:
    """Episodes of one length may come as [episodes, steps, ...]."""
    if len(grid := np.shape(arrays.get("time", ()))) != 2:
        return arrays
    stacked = [key for key in ROWS if key in arrays and arrays[key].shape[:2] == grid]
    return arrays | {key: arrays[key].reshape(math.prod(grid), *arrays[key].shape[2:]) for key in stacked}


def count_substeps(intervals: np.ndarray, timestep: float) -> int:
    """From the seconds between the rows of an episode."""
    if not len(intervals):
        raise UserError("time never rises: it must do so within each episode, and start again for the next")
    substeps = max(1, round(intervals[0] / timestep))
    if not np.allclose(intervals / timestep, substeps, atol=0.1):
        raise UserError(f"time must rise evenly, by a multiple of the model's timestep, {timestep}: mend it")
    return substeps


def parse_pair(name: str, arrays: Arrays) -> tuple[Pair, list[Episode]]:
    robot = parse_robot(arrays)
    model = robot.model
    column = partial(checked_array, unstacked(arrays))
    clock = column("time", -1)
    rows = len(clock)
    actions = robot.to_action(column("ctrl", rows, model.nu))
    if (beyond := (np.abs(actions) > 1).any(0) & ~model.actuator_ctrllimited.astype(bool)).any():
        raise UserError(f"ctrl is beyond -1 to 1 for actuator {beyond.argmax()}, which has no ctrlrange: give it one")
    parts = (column(key, rows, size) for key, size in dict(qpos=model.nq, qvel=model.nv, act=model.na).items())
    states = np.column_stack([clock, *parts])
    goals = column("goals", rows, len(robot.sites), 3)

    continues = np.diff(clock) > 0
    substeps = count_substeps(np.diff(clock)[continues], model.opt.timestep)
    if np.diff(goals, axis=0)[continues].any():
        raise UserError("goals change within an episode: hold them still, or use goal_origins for moving ones")
    episodes = []
    for span in np.split(np.arange(rows), np.flatnonzero(~continues) + 1):
        distances = robot.observe(states[span], goals[span]).distances
        episodes.append(Episode(states[span], actions[span].clip(-1, 1), goals[span], distances))

    horizon = column("horizon", default=max(len(episode.states) for episode in episodes) - 1)
    radii = column("goal_radii", len(robot.sites))
    if horizon < 1 or (radii <= 0).any():
        raise UserError("horizon and goal_radii must be positive: mend them")
    return Pair(name, robot, radii, substeps, int(horizon)), episodes
