"""Knows a pair by its body and its task. A path cannot tell them: it depends on where --data-dir points."""

import hashlib
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from solorl_tasks.bodies_anatomy import Anatomy
from solorl_tasks.bodies_robot import Robot
from solorl_tasks.gym_data import BODIES, built, latest_spec


class Identity(NamedTuple):
    """Weights keep one for each pair that they were trained on."""

    name: str
    body: str  # a fingerprint
    task: str
    task_name: str  # bodies may call their sites what they like, so between two of them a name counts too
    top_speed: float | None = None  # where Gymnasium's observations clip velocities; None for data with whole states


Trained = list[Any]  # an Identity's fields for each pair, or only its name in the first releases' weights


def body_of(pair: str) -> str:
    return pair.rpartition("/")[0] or pair


def task_of(pair: str) -> str:
    return pair.rpartition("/")[2]


def body_fingerprint(robot: Robot) -> str:
    """Of the limbs and their actuators, without a task's objects. Few digits count, so that all builds agree."""
    anatomy = Anatomy(robot)
    limbs = np.column_stack([anatomy.depths[anatomy.bodies], anatomy.sizes, anatomy.inertias])[anatomy.is_limb[:, 0]]
    actuators = np.column_stack([anatomy.kinds, anatomy.turns, anatomy.strengths, anatomy.low, anatomy.high])
    axes = robot.model.jnt_axis[np.isin(robot.model.jnt_bodyid, anatomy.bodies[anatomy.is_limb[:, 0]])]
    numbers = np.concatenate([limbs.ravel(), actuators.ravel(), axes.ravel()])
    return hashlib.sha256(" ".join(f"{number:.4g}" for number in numbers).encode()).hexdigest()[:16]


def goals_of(robot: Robot) -> str:
    """Each goal's site, axes and origin: all that a policy is told of its task. Empty without goals."""
    axes = np.broadcast_to(robot.axes, (len(robot.sites), 3)).astype(int)
    origins = {goal: robot.model.site(site).name for goal, site in robot.origins.items()}
    goals = enumerate(robot.sites)
    return ", ".join(f"{robot.model.site(site).name} {axes[goal]} {origins.get(goal, '')}" for goal, site in goals)


def shared(pair: Identity, trained: Any) -> tuple[bool, bool]:
    """Whether it has the body, and the task, of an entry of `Trained`."""
    if isinstance(trained, str):
        return body_of(pair.name) == body_of(trained), task_of(pair.name) == task_of(trained)
    other = Identity(*trained)
    is_same_body = pair.body == other.body
    return is_same_body, pair.task == other.task or (not is_same_body and pair.task_name == other.task_name)


def split_of(pair: Identity | str, trained: Trained) -> str:
    """A pair may be given by its name alone, if all of `trained` are."""
    identity = Identity(pair, "", "", "") if isinstance(pair, str) else pair
    matches = [shared(identity, other) for other in trained]
    if (True, True) in matches:
        return "seen"
    if (True, False) in matches:
        return "new_task"
    return "new_body" if (False, True) in matches else "new_both"


@cache
def gym_top_speeds() -> dict[str, float]:
    """By the fingerprints of Gymnasium's bodies."""
    speeds = {}
    for name, body in BODIES.items():
        with built(latest_spec(name)) as env:
            speeds[body_fingerprint(Robot(env.unwrapped.model))] = body.top_speed
    return speeds


def top_speed_for(robot: Robot, trained: Trained, has_clock: bool) -> float | None:
    """As in `Identity`: how these weights meet this body in an evaluation."""
    if len(robot.sites):  # Gymnasium's bodies have no goals
        return None
    known = [Identity(*entry) for entry in trained if not isinstance(entry, str)]
    body = body_fingerprint(robot)
    if own := [entry for entry in known if entry.body == body]:
        return own[-1].top_speed
    # Weights that keep only names show Gymnasium's data by its default of no clock.
    is_from_gym = any(entry.top_speed is not None for entry in known) if known else not has_clock
    return gym_top_speeds().get(body) if is_from_gym else None


def as_observed(state: np.ndarray, robot: Robot, top_speed: float) -> np.ndarray:
    """A state, [S], without what Gymnasium's observation loses. The positions that it hides change no token."""
    clock, qpos, qvel, act = np.split(state, robot.state_splits)
    return np.concatenate([np.zeros_like(clock), qpos, qvel.clip(-top_speed, top_speed), act])
