"""PEARL's ants, which walk in a hidden direction or to a hidden goal."""

from typing import Any, ClassVar

import numpy as np

from solorl_tasks.family import unit_vectors
from solorl_tasks.mujoco_family import TWO_DIRECTIONS, Body


class Ant(Body):
    gym_id = "Ant-v5"

    def position(self, sim: Any) -> np.ndarray:
        return sim.data.body("torso").xpos[:2]

    def contact_cost(self, data: Any) -> float:
        return 5e-4 * np.square(data.cfrc_ext.clip(-1, 1)).sum()


class AntDir(Ant):
    held_out = False
    defaults: ClassVar = TWO_DIRECTIONS | dict(total_timesteps=300_000, alpha=0.05)
    paper_defaults: ClassVar = dict(total_timesteps=2_504_000, meta_batch=4, num_eval_trials=4)

    def draw_tasks(self, count: int, rng: np.random.RandomState) -> np.ndarray:
        return np.array([[1.0, 0.0], [-1.0, 0.0]])

    def observe(self, data: Any) -> np.ndarray:
        return np.concatenate([data.qpos[2:], data.qvel])

    def reward(self, data: Any, velocity: np.ndarray, task: np.ndarray) -> float:
        return velocity @ task + 1 - 0.5 * data.ctrl @ data.ctrl - self.contact_cost(data)

    def healthy(self, data: Any) -> bool:
        return 0.2 <= data.qpos[2] <= 1 and bool(np.isfinite(self.observe(data)).all())


class AntGoal(Ant):
    defaults: ClassVar = Body.defaults | dict(
        num_train_tasks=150, total_timesteps=1_500_000, eval_every=100_000, initial_steps=400, clear_context=False,
        extra_steps=600, updates_per_iteration=600, context_size=32, alpha=0.05, policy_average=1_000,
    )  # fmt: skip
    paper_defaults: ClassVar = dict(total_timesteps=2_800_000, meta_batch=10, kl_weight=1.0)

    def draw_tasks(self, count: int, rng: np.random.RandomState) -> np.ndarray:
        turns, areas = rng.uniform(size=(count, 2)).T
        return unit_vectors(2 * np.pi * turns) * 3 * np.sqrt(areas[:, None])

    def observe(self, data: Any) -> np.ndarray:
        return np.concatenate([data.qpos, data.qvel, data.cfrc_ext.clip(-1, 1).ravel()])

    def reward(self, data: Any, velocity: np.ndarray, task: np.ndarray) -> float:
        distance = np.abs(data.body("torso").xpos[:2] - task).sum()
        return -distance - 0.1 * data.ctrl @ data.ctrl - self.contact_cost(data)
