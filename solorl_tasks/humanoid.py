"""PEARL's humanoid, which walks in a hidden direction."""

from typing import Any, ClassVar

import numpy as np

from solorl_tasks.family import unit_vectors
from solorl_tasks.mujoco_family import Body


class HumanoidDir(Body):
    gym_id = "Humanoid-v5"
    # At the other bodies' rates its critics diverge, probably because its observations hold raw forces.
    defaults: ClassVar = Body.defaults | dict(total_timesteps=250_000, gamma=0.99, learning_rate=3e-4, tau=0.005)
    paper_defaults: ClassVar = dict(total_timesteps=2_700_000)

    def draw_tasks(self, count: int, rng: np.random.RandomState) -> np.ndarray:
        return unit_vectors(rng.uniform(0, 2 * np.pi, count))

    def position(self, sim: Any) -> np.ndarray:
        return np.average(sim.data.xipos[:, :2], axis=0, weights=sim.model.body_mass)

    def observe(self, data: Any) -> np.ndarray:
        parts = data.qpos[2:], data.qvel, data.cinert, data.cvel, data.qfrc_actuator, data.cfrc_ext
        return np.concatenate(parts, axis=None)

    def reward(self, data: Any, velocity: np.ndarray, task: np.ndarray) -> float:
        impact = min(5e-7 * np.square(data.cfrc_ext).sum(), 10)
        return 1.25 * velocity @ task + 5 - 0.1 * data.ctrl @ data.ctrl - impact

    def healthy(self, data: Any) -> bool:
        return 1 <= data.qpos[2] <= 2
