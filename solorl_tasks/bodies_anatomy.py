"""Reads the limbs and actuators of any MuJoCo model in one way, whatever its transmissions.

N is the number of states, and A of actuators.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from solorl_tasks.bodies_robot import Arrays, Robot


def join(*parts: np.ndarray) -> np.ndarray:
    """Concatenates features, [..., size], after broadcasting their other axes."""
    shape = np.broadcast_shapes(*(part.shape[:-1] for part in parts))
    return np.concatenate([np.broadcast_to(part, (*shape, part.shape[-1])) for part in parts], -1, dtype=np.float32)


class Mount(NamedTuple):
    """Where an actuator acts."""

    body: int
    place: int  # an index into the joints, the sites and the bodies, joined
    kind: int  # 0 for a joint, 1 for a tendon, 2 for any other transmission
    limits: Sequence[float] = (0, 0)  # of its length over its gear; equal if it has none
    turns: bool = False  # whether its length is an angle


def mount(robot: Robot, actuator: int) -> Mount:
    model = robot.model
    types = robot.mujoco.mjtTrn
    target = model.actuator_trnid[actuator, 0]
    transmission = types(model.actuator_trntype[actuator])
    if transmission in (types.mjTRN_JOINT, types.mjTRN_JOINTINPARENT):
        turns = model.jnt_type[target] == robot.mujoco.mjtJoint.mjJNT_HINGE
        return Mount(model.jnt_bodyid[target], target, 0, model.jnt_range[target] * model.jnt_limited[target], turns)
    if transmission == types.mjTRN_BODY:
        return Mount(target, model.njnt + model.nsite + target, 2)
    if transmission != types.mjTRN_TENDON:
        return Mount(model.site_bodyid[target], model.njnt + target, 2)
    path = model.tendon_adr[target] + np.arange(model.tendon_num[target])
    limits = model.tendon_range[target] * model.tendon_limited[target]
    if model.wrap_type[path[0]] == robot.mujoco.mjtWrap.mjWRAP_JOINT:
        joint = model.wrap_objid[path[np.abs(model.wrap_prm[path]).argmax()]]
        return Mount(model.jnt_bodyid[joint], joint, 1, limits)
    # A muscle may be written from either end, and it moves the body that is further from the root.
    site = max(model.wrap_objid[path[[-1, 0]]], key=lambda site: model.site_bodyid[site])
    return Mount(model.site_bodyid[site], model.njnt + site, 1, limits)


class Anatomy:
    """Its parts are the limb that each actuator moves, in `ctrl` order, and then each other limb and loose object."""

    def __init__(self, robot: Robot) -> None:
        self.model = model = robot.model
        mounts = [mount(robot, actuator) for actuator in range(model.nu)]
        hosts, self.places, self.kinds, limits, self.turns = map(np.array, zip(*mounts, strict=True))  # [A, ...]
        self.low, self.high = limits.T
        self.is_limited = self.high > self.low
        self.is_servo = model.actuator_biastype > 0
        gear_sizes = np.linalg.norm(model.actuator_gear, axis=1).clip(1e-8)
        self.gears = np.where(model.actuator_gear[:, 0] < 0, -gear_sizes, gear_sizes)  # [A]
        self.gear_directions = model.actuator_gear / gear_sizes[:, None]  # [A, 6]
        self.strengths = np.abs(gear_sizes * model.actuator_gainprm[:, 0]) * robot.ctrl_reach  # [A]

        is_limb = np.isin(model.body_rootid, model.body_rootid[hosts])
        self.goal_bodies = model.site_bodyid[robot.sites]
        matters = is_limb | (model.body_treeid >= 0)  # scenery cannot move
        matters[self.goal_bodies] = True
        matters[hosts] = False
        self.bodies = np.concatenate([hosts, np.flatnonzero(matters)])  # [parts]
        self.root = model.body_rootid[hosts].min()
        self.is_limb = is_limb[self.bodies, None]  # [parts, 1]; false for an object
        self.inertias = np.column_stack([model.body_mass, model.body_inertia])[self.bodies]  # [parts, 4]

        sizes = np.zeros((model.nbody, 3))
        np.maximum.at(sizes, model.geom_bodyid, model.geom_size)
        self.sizes = sizes[self.bodies]  # [parts, 3]
        depths = np.zeros(model.nbody)
        for body in range(1, model.nbody):
            depths[body] = depths[model.body_parentid[body]] + 1
        self.depths = depths[:, None] / depths[is_limb].max()  # of every body in the tree, where the last limb has 1

        rest = robot.mujoco.MjData(model)
        robot.mujoco.mj_kinematics(model, rest)
        extents = np.linalg.norm(rest.geom_xpos - rest.xpos[self.root], axis=1) + model.geom_rbound
        self.scale = extents[is_limb[model.geom_bodyid]].max(initial=0) or 1.0  # how far the limbs reach at rest

    def relative(self, points: np.ndarray, data: Arrays) -> np.ndarray:
        """Points, [N, any, 3], as seen from the root and in units of the scale."""
        return (points - data["xpos"][:, self.root, None]) / self.scale

    def velocities(self, data: Arrays) -> tuple[np.ndarray, np.ndarray]:
        """The linear and angular velocity of each part, [N, parts, 3]."""
        # `cvel` lists the angular one first, and its linear one is that of the whole tree's centre of mass.
        spin, drift = np.split(data["cvel"][:, self.bodies], 2, axis=-1)
        lever = data["xipos"][:, self.bodies] - data["subtree_com"][:, self.model.body_rootid[self.bodies]]
        return drift + np.cross(spin, lever), spin

    def actuator_states(self, data: Arrays) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The length, speed and activation of each actuator, [N, A], as if it had no gear."""
        activation = np.pad(data["act"], ((0, 0), (0, 1)))[:, self.model.actuator_actadr]  # -1 stands for none
        return data["actuator_length"] / self.gears, data["actuator_velocity"] / self.gears, activation

    def travel(self, lengths: np.ndarray) -> np.ndarray:
        """From -1 to 1 between an actuator's limits. Without any, its length, or 0 for an angle, which has no bound."""
        within = (2 * lengths - self.low - self.high) / (self.high - self.low + ~self.is_limited)
        return np.where(self.is_limited, within, lengths * ~self.turns)

    def actuator_frames(self, data: Arrays) -> tuple[np.ndarray, np.ndarray]:
        """Where each actuator acts, and about or along which axis, [N, A, 3]."""
        anchors = np.concatenate([data["xanchor"], data["site_xpos"], data["xipos"]], axis=1)
        axes = np.concatenate([data["xaxis"], data["site_xmat"][..., 2::3], data["xmat"][..., 2::3]], axis=1)
        return anchors[:, self.places], axes[:, self.places]
