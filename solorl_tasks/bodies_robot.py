"""Steps and observes any MuJoCo model, in many states at once.

N states of a model with A actuators have G goals each. A state, [S], is time, qpos, qvel and act, joined.
An action has an entry between -1 and 1 for each actuator.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from common import UserError

Arrays = dict[str, np.ndarray]
GOAL_SLOTS = 3  # the most goals that a task may have


class Scene(NamedTuple):
    """N states as a policy finds them."""

    data: Arrays  # fields of MjData, [N, ...]
    sites: np.ndarray  # [N, G, 3]: where the points are that must reach the goals
    errors: np.ndarray  # [N, G, 3]: from there to the goals, along the axes that count

    @property
    def distances(self) -> np.ndarray:
        return np.linalg.norm(self.errors, axis=-1)


class Robot:
    """A model, and the sites on it that have goals. It keeps no state between calls."""

    FIELDS = (
        *("time", "xpos", "xipos", "xmat", "cvel", "subtree_com", "xanchor", "xaxis", "site_xpos", "site_xmat"),
        *("actuator_length", "actuator_velocity", "act"),
    )

    def __init__(
        self, model: Any, goal_sites: Sequence[str] = (), goal_axes: Any = 1, goal_origins: Sequence[str] = ()
    ) -> None:
        import mujoco

        if isinstance(goal_sites, str) or isinstance(goal_origins, str):
            raise UserError("goal_sites and goal_origins are lists: put brackets around the name")
        if not model.nu:
            raise UserError("the model has no actuators: add some to its XML")
        if {getattr(model, name, model.nu) for name in ("nactuator", "nout")} != {model.nu}:  # both are new in MuJoCo 4
            raise UserError("the model has an actuator with several inputs or outputs: use one for each")
        if len(goal_sites) > GOAL_SLOTS:
            raise UserError(f"there are {len(goal_sites)} goals: give at most {GOAL_SLOTS}")
        sites = [model.site(number).name for number in range(model.nsite)]
        for name in (*goal_sites, *filter(None, goal_origins)):
            if name not in sites:
                raise UserError(f"the model has no site '{name}' for a goal: add it, or name one of {sites}")
            if model.body_mocapid[model.body_rootid[model.site(name).bodyid[0]]] >= 0:
                raise UserError(f"site '{name}' is on a mocap body, whose pose no state holds: give it joints instead")
        axes = np.asarray(goal_axes)
        if axes.shape not in ((), (3,), (len(goal_sites), 3)) or not np.isin(axes, (0, 1)).all():
            raise UserError("goal_axes must be 0 or 1 for the x, y and z of each goal: mend it")
        if not np.broadcast_to(axes, (len(goal_sites), 3)).any(1).all():
            raise UserError("a goal has no axis that counts: put a 1 in each row of goal_axes")
        self.mujoco = mujoco
        self.model = model
        self.scratch = mujoco.MjData(model)
        self.sites = np.array([sites.index(name) for name in goal_sites], int)
        self.origins = {goal: sites.index(name) for goal, name in enumerate(goal_origins) if name}
        self.axes = axes.astype(bool)
        self.state_splits = np.cumsum([1, model.nq, model.nv])
        ranges = np.where(model.actuator_ctrllimited[:, None], model.actuator_ctrlrange, [-1.0, 1.0])
        self.ctrl_middle = ranges.mean(1)
        self.ctrl_reach = np.ptp(ranges, axis=1) / 2

    def to_ctrl(self, action: np.ndarray) -> np.ndarray:
        return self.ctrl_middle + self.ctrl_reach * action.clip(-1, 1)

    def to_action(self, ctrl: np.ndarray) -> np.ndarray:
        return (ctrl - self.ctrl_middle) / self.ctrl_reach

    def visit(self, states: np.ndarray) -> Iterator[Any]:
        """One MjData, set to each state in turn."""
        data = self.scratch
        for clock, qpos, qvel, act in zip(*np.split(states, self.state_splits, axis=1), strict=True):
            data.time = clock[0]
            data.qpos = qpos
            data.qvel = qvel
            data.act = act
            data.qacc_warmstart = 0  # or a result would depend on the state before it
            yield data

    def step(self, states: np.ndarray, actions: np.ndarray, substeps: int) -> np.ndarray:
        after = np.empty_like(states)
        for row, (data, ctrl) in enumerate(zip(self.visit(states), self.to_ctrl(actions), strict=True)):
            data.ctrl = ctrl
            self.mujoco.mj_step(self.model, data, substeps)
            after[row] = state_of(data)
        return after

    def observe(self, states: np.ndarray, goals: np.ndarray) -> Scene:
        """Goals are [N, G, 3]. All else follows from the states, as positions are a substep old after `mj_step`."""
        found = {name: np.empty((len(states), *np.shape(getattr(self.scratch, name)))) for name in self.FIELDS}
        for row, data in enumerate(self.visit(states)):
            self.mujoco.mj_fwdPosition(self.model, data)
            self.mujoco.mj_fwdVelocity(self.model, data)
            for name, column in found.items():
                column[row] = getattr(data, name)
        sites = found["site_xpos"][:, self.sites]
        errors = goals - sites
        for goal, origin in self.origins.items():
            errors[:, goal] += found["site_xpos"][:, origin]
        return Scene(found, sites, errors * self.axes)


def state_of(data: Any) -> np.ndarray:
    return np.concatenate([[data.time], data.qpos, data.qvel, data.act])
