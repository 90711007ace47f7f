"""Meta-World's ML1 (Yu et al., 2019, https://arxiv.org/abs/1910.10897): one skill of an arm, with a hidden goal."""

import importlib.util
import pickle
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np

from common import UserError
from common.video import choose_renderer
from solorl_tasks.gym_family import GymFamily


class Reach(GymFamily):
    """A task is the benchmark's vector of the object's and the goal's places. A subclass may name another skill."""

    skill = "reach-v3"
    defaults: ClassVar = GymFamily.defaults | dict(
        num_train_tasks=50, num_test_tasks=50, horizon=500, total_timesteps=500_000, eval_every=250_000,
        hidden_dim=64, learning_rate=2e-3, tau=0.05, gamma=0.8, alpha=0.03, kl_weight=1e-4,
        # One episode's rewards do not place a goal in three dimensions, so contexts keep all of theirs.
        clear_context=False, prior_steps=1_000, posterior_steps=1_000, extra_steps=0, tasks_per_iteration=4,
        updates_per_iteration=1_200,
        prior_episodes=10, trial_steps=5_500,  # the benchmark's protocol: ten episodes to adapt, and then the score
    )  # fmt: skip
    paper_defaults: ClassVar = dict(
        total_timesteps=4_700_000, eval_every=500_000, initial_steps=4_000, tasks_per_iteration=15, prior_steps=750,
        extra_steps=750, latent_size=7, context_size=64, reward_scale=10.0,
    )  # fmt: skip

    def __init__(self) -> None:
        if not importlib.util.find_spec("metaworld"):
            raise UserError("ML1 needs Meta-World: pip install --no-deps metaworld")
        choose_renderer(required=False)
        import metaworld

        self.metaworld = metaworld
        super().__init__()

    def make(self) -> gym.Env:
        return self.metaworld.ALL_V3_ENVIRONMENTS[self.skill](render_mode="rgb_array", camera_name="corner")

    def draw_tasks(self, count: int, rng: np.random.RandomState) -> np.ndarray:
        """The benchmark's 50 training goals, and then its 50 test goals. It pickles each as it draws it."""
        benchmark = self.metaworld.ML1(self.skill, seed=int(rng.randint(2**31 - 1)))
        if count > len(tasks := benchmark.train_tasks + benchmark.test_tasks):
            raise UserError(f"ML1 has {len(tasks)} goals in all: lower --num-train-tasks or --num-test-tasks")
        return np.stack([pickle.loads(task.data)["rand_vec"] for task in tasks[:count]])

    def set_task(self, env: Any, task: np.ndarray) -> None:
        data = pickle.dumps(dict(env_cls=type(env), rand_vec=task, partially_observable=True))
        env.set_task(self.metaworld.Task(self.skill, data))
