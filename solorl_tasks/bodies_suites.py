"""The built-in pairs of a body and a task, and the cached recordings of their experts."""

import importlib.metadata
import os
import re
import zlib
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from common import UserError
from solorl_tasks.bodies import VARIANTS, Family
from solorl_tasks.bodies_ant import Ant
from solorl_tasks.bodies_arm import Arm
from solorl_tasks.bodies_pairs import EVAL_STREAM, TRAIN_STREAM, Episode, Pair
from solorl_tasks.bodies_robot import Robot
from solorl_tasks.bodies_worm import Worm


def each_pair(bodies: str, tasks: str) -> list[str]:
    return ["/".join(names) for names in product(bodies.split(), tasks.split())]


FAMILIES: dict[str, type[Family]] = {"arm": Arm, "ant": Ant, "worm": Worm}
ARM_TASKS = "reach elbow twister"
ANT_TASKS = "reach touch"
SUITES = {  # pairs to train on, and pairs to hold out
    "arms": (
        each_pair("arm2 arm3 arm4 arm6 arm7 arm3-size arm4-missing arm4-mass arm6-size", ARM_TASKS),
        each_pair("arm5 arm8 arm5-mass arm5-size arm6-missing", ARM_TASKS)
        + each_pair("arm4 arm6 arm7 arm5 arm8 arm6-missing", "twister-wrist"),
    ),
    "ants": (
        [*each_pair("ant2 ant3 ant4 ant6 ant3-missing ant3-mass ant4-size", ANT_TASKS), "ant6-mass/touch"],
        [*each_pair("ant5 ant5-missing ant6-size", ANT_TASKS), "ant6-mass/reach"],
    ),
    "pushers": (each_pair("ant4 ant5 ant4-size", "push"), each_pair("ant8 ant10-size ant12", "push")),
    "worms": (each_pair("worm4 worm5 worm6 worm7", "reach"), each_pair("worm8 worm10 worm12 worm16", "reach")),
}
SUITES["arms+ants"] = (SUITES["arms"][0] + SUITES["ants"][0], SUITES["arms"][1] + SUITES["ants"][1])


def family_of(pair: str) -> Family:
    if not (match := re.fullmatch(rf"({'|'.join(FAMILIES)})([1-9]\d*)(?:-({'|'.join(VARIANTS)}))?/(.*)", pair)):
        raise UserError(
            f"unknown pair '{pair}': give a suite ({', '.join(SUITES)}), or pairs such as arm4/reach or "
            f"ant5-missing/touch, whose variants are {', '.join(VARIANTS)}"
        )
    kind, size, variant, task = match.groups()
    family = FAMILIES[kind]
    sizes = family.sizes[1:] if variant == "missing" else family.sizes
    if int(size) not in sizes or task not in family.tasks:
        raise UserError(f"no pair {pair}: its size must be {sizes[0]} to {sizes[-1]}, its task in {[*family.tasks]}")
    return family(int(size), variant, task)


class Recorder:
    """Plays one pair's expert. What it draws follows from the pair's name, so every seed gets the same data."""

    def __init__(self, name: str) -> None:
        import mujoco

        self.family = family = family_of(name)
        sites = family.tasks[family.task]
        self.task: dict[str, Any] = dict(
            goal_sites=sites,
            goal_axes=[[1, 1, 0]] * len(sites),
            goal_origins=[family.origins.get(family.task, "")] * len(sites),
        )
        self.robot = Robot(mujoco.MjModel.from_xml_string(family.xml()), **self.task)
        self.pair = Pair(name, self.robot, np.full(len(sites), family.radius), family.substeps, family.horizon)
        self.expert = partial(family.expert, self.robot)
        self.seed = zlib.crc32(name.encode())

    def record(self, tests: int, transitions: int, noise: float) -> dict[str, Any]:
        """The arrays of a file: the tests without noise, then enough noisy episodes to train on."""
        robot = self.robot
        rng = np.random.default_rng([self.seed, EVAL_STREAM])
        episodes = self.pair.play(*self.family.draw(robot, tests, rng), self.expert)
        rng = np.random.default_rng([self.seed, TRAIN_STREAM])
        while transitions > 0:
            starts, goals = self.family.draw(robot, 16, rng)
            noisy = self.pair.play(starts, goals, self.expert, lambda actions: rng.normal(actions, noise))
            episodes += noisy
            transitions -= sum(len(episode.states) for episode in noisy)
        rows = Episode.joined(episodes)
        clock, qpos, qvel, act = np.split(rows.states, robot.state_splits, axis=1)
        arrays = dict(time=clock[:, 0], qpos=qpos, qvel=qvel, act=act, ctrl=robot.to_ctrl(rows.actions))
        task = self.task | dict(goals=rows.goals, goal_radii=self.pair.radii, horizon=self.pair.horizon)
        return arrays | task | dict(xml=self.family.xml())

    def signature(self) -> list[Any]:
        """What tells one family's recordings from an edited one's: its model, its version and a few steps of play."""
        family = self.family
        starts, goals = family.draw(self.robot, 4, np.random.default_rng(self.seed))
        sample = Episode.joined(replace(self.pair, horizon=8).play(starts, goals, self.expert))
        rounded = [np.rint(1000 * column).astype(int).tolist() for column in sample]  # so that all CPUs agree
        return [family.version, family.xml(), self.task, family.radius, family.horizon, rounded]


def recording(name: str, tests: int, transitions: int, noise: float, cache_dir: str | None) -> Path:
    """The cached file, which is made if need be."""
    recorder = Recorder(name)
    recipe = [recorder.signature(), importlib.metadata.version("mujoco"), tests, float(noise)]
    folder = Path(cache_dir or os.environ.get("SOLORL_CACHE") or "~/.cache/solorl", "experts").expanduser()
    path = folder / f"{name}-{transitions}-{zlib.crc32(str(recipe).encode()):08x}.npz"
    if path.exists():
        return path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):  # seeds that start together record it once
            if not path.exists():
                with path.with_suffix(".partial").open("wb") as file:
                    np.savez(file, **recorder.record(tests, transitions, noise))
                    file.flush()
                    os.fsync(file.fileno())
                path.with_suffix(".partial").replace(path)
    except OSError as error:
        raise UserError(f"cannot cache the experts' data ({error}): use another --cache-dir") from error
    return path
