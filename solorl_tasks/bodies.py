"""What the families of bodies for bc_transformer.py share. bodies_suites.py names them.

N states of a model with A actuators have G goals each. A state, [S], is time, qpos, qvel and act, joined.
"""

from typing import ClassVar

import numpy as np

from solorl_tasks.bodies_robot import Robot, Scene

VARIANTS = ("missing", "mass", "size")
WORLD = """<mujoco><option timestep="0.01" integrator="implicitfast"/>{defaults}
<worldbody><light pos="0 0 4" castshadow="false"/>
<geom type="plane" size="9 9 1" rgba=".8 .8 .8 1" friction="0.1" contype="1" conaffinity="1"/>{bodies}</worldbody>
<actuator>{actuators}</actuator></mujoco>"""


class Family:
    """A body with some number of limbs, and a task for it. Subclasses write its XML, its starts and its expert."""

    sizes: range
    tasks: ClassVar[dict[str, tuple[str, ...]]]  # the sites that have goals
    origins: ClassVar[dict[str, str]] = {}  # for a task whose goals move, the site that they are measured from
    radius: float  # a goal is reached from this near
    horizon: int
    substeps = 5
    version = 1  # raise it after an edit that shows only late in an episode, or cached recordings would hide that

    def __init__(self, size: int, variant: str | None, task: str) -> None:
        self.size = size
        self.lacks_a_limb = variant == "missing"
        self.task = task
        self.masses = np.resize([0.5, 1, 3] if variant == "mass" else 1, size)
        self.lengths = np.resize([0.8, 1, 1.25] if variant == "size" else 1, size)

    def xml(self) -> str:
        raise NotImplementedError

    def draw(self, robot: Robot, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Starting states, [count, S], and goals, [count, G, 3]."""
        raise NotImplementedError

    def expert(self, robot: Robot, scene: Scene) -> np.ndarray:
        """[N, A]"""
        raise NotImplementedError


def at_rest(robot: Robot, qpos: np.ndarray) -> np.ndarray:
    return np.pad(qpos, ((0, 0), (1, robot.model.nv)))


def cross(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The vertical part of the cross product."""
    return first[..., 0] * second[..., 1] - first[..., 1] * second[..., 0]


def shrink(vectors: np.ndarray, softness: float) -> np.ndarray:
    """Long vectors to about unit length, and short ones toward zero."""
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + softness)
