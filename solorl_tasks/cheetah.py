"""PEARL's cheetahs, which run at a hidden speed or in a hidden direction."""

from typing import Any

import numpy as np

from solorl_tasks.mujoco_family import TWO_DIRECTIONS, Body


class CheetahVel(Body):
    gym_id, defaults = "HalfCheetah-v5", Body.defaults | dict(total_timesteps=300_000)

    def draw_tasks(self, count: int, rng: np.random.RandomState) -> np.ndarray:
        return rng.uniform(0, 3, (count, 1))

    def observe(self, data: Any) -> np.ndarray:
        return np.concatenate([data.qpos[1:], data.qvel, data.body("torso").xpos])

    def reward(self, data: Any, velocity: np.ndarray, task: np.ndarray) -> float:
        return -abs(velocity[0] - task[0]) - 0.05 * data.ctrl @ data.ctrl


class CheetahDir(CheetahVel):
    held_out, defaults = False, TWO_DIRECTIONS

    def draw_tasks(self, count: int, rng: np.random.RandomState) -> np.ndarray:
        return np.array([[-1.0], [1.0]])

    def reward(self, data: Any, velocity: np.ndarray, task: np.ndarray) -> float:
        return velocity[0] * task[0] - 0.05 * data.ctrl @ data.ctrl
