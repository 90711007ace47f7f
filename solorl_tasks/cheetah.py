"""PEARL's cheetahs, which run at a hidden speed or in a hidden direction."""

from typing import Any, ClassVar

import numpy as np

from solorl_tasks.mujoco_family import TWO_DIRECTIONS, Body


class CheetahVel(Body):
    gym_id = "HalfCheetah-v5"
    defaults: ClassVar = Body.defaults | dict(total_timesteps=300_000)
    paper_defaults: ClassVar = dict(total_timesteps=2_700_000, updates_per_iteration=2_000, context_size=100)

    def draw_tasks(self, count: int, rng: np.random.RandomState) -> np.ndarray:
        return rng.uniform(0, 3, (count, 1))

    def observe(self, data: Any) -> np.ndarray:
        return np.concatenate([data.qpos[1:], data.qvel, data.body("torso").xpos])

    def reward(self, data: Any, velocity: np.ndarray, task: np.ndarray) -> float:
        return -abs(velocity[0] - task[0]) - 0.05 * data.ctrl @ data.ctrl


class CheetahDir(CheetahVel):
    held_out = False
    defaults: ClassVar = TWO_DIRECTIONS
    paper_defaults: ClassVar = dict(
        total_timesteps=5_004_000, prior_steps=1_000, extra_steps=1_000, updates_per_iteration=2_000, meta_batch=4,
        num_eval_trials=4,
    )  # fmt: skip

    def draw_tasks(self, count: int, rng: np.random.RandomState) -> np.ndarray:
        return np.array([[-1.0], [1.0]])

    def reward(self, data: Any, velocity: np.ndarray, task: np.ndarray) -> float:
        return velocity[0] * task[0] - 0.05 * data.ctrl @ data.ctrl
