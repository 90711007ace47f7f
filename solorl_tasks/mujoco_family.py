"""What PEARL's MuJoCo families share."""

from typing import Any, ClassVar

import gymnasium as gym
import numpy as np

from solorl_tasks.family import Family
from solorl_tasks.mujoco_notices import without_notices


class Body(Family):
    """Gymnasium's MuJoCo models and first states, with PEARL's observations, rewards and terminals."""

    gym_id: str
    frame_skip = 5
    defaults: ClassVar = dict(
        num_train_tasks=100, num_test_tasks=30, horizon=200, total_timesteps=500_000, eval_every=50_000,
        initial_steps=1_000, tasks_per_iteration=5, prior_steps=200, extra_steps=400, num_eval_trials=1,
        trial_steps=600, prior_episodes=2, posterior_steps=0, updates_per_iteration=1_000, gamma=0.97, tau=0.02,
        reward_scale=1.0, alpha=0.1, kl_weight=0.01, latent_size=5, hidden_dim=128, num_layers=2, context_size=64,
        meta_batch=16, batch_size=16, learning_rate=1e-3,
    )  # fmt: skip

    def __init__(self) -> None:
        self.sims: list[Any] = []
        self.provide(1)
        self.action_size = self.sims[0].model.nu

    def make_sim(self) -> Any:
        options: dict[str, Any] = dict(render_mode="rgb_array", width=256, height=256, frame_skip=self.frame_skip)
        with without_notices():
            return gym.make(self.gym_id, **options).unwrapped

    def provide(self, count: int) -> None:
        self.sims += [self.make_sim() for _ in range(len(self.sims), count)]

    def reset(self, tasks: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        self.provide(len(tasks))
        self.tasks = tasks
        sims = self.sims[: len(tasks)]
        for sim, task in zip(sims, tasks, strict=True):
            self.set_task(sim, task)
            sim.reset(seed=int(rng.integers(2**31)))
        self.obs = np.stack([self.observe(sim.data) for sim in sims])
        return self.obs

    def step(self, action: np.ndarray, live: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        self.obs = self.obs.copy()
        reward = np.zeros(len(live))
        terminal = np.zeros_like(live)
        low, high = self.sims[0].model.actuator_ctrlrange.T
        controls = low + (action + 1) / 2 * (high - low)
        for index in np.flatnonzero(live):
            sim = self.sims[index]
            before = np.array(self.position(sim))
            sim.do_simulation(controls[index], self.frame_skip)
            reward[index] = self.reward(sim.data, (self.position(sim) - before) / sim.dt, self.tasks[index])
            self.obs[index] = self.observe(sim.data)
            terminal[index] = not self.healthy(sim.data)
        return self.obs, reward, terminal

    def set_task(self, sim: Any, task: np.ndarray) -> None:
        """For tasks that change the dynamics."""

    def position(self, sim: Any) -> np.ndarray:
        """The point whose velocity `reward` is given."""
        return sim.data.qpos[:1]

    def observe(self, data: Any) -> np.ndarray:
        raise NotImplementedError

    def reward(self, data: Any, velocity: np.ndarray, task: np.ndarray) -> float:
        raise NotImplementedError

    def healthy(self, data: Any) -> bool:
        return True

    def draw(self) -> np.ndarray:
        return self.sims[0].render()

    def close(self) -> None:
        for sim in self.sims:
            sim.close()


# The defaults of a family whose only tasks are forward and backward.
TWO_DIRECTIONS = Body.defaults | dict(
    total_timesteps=200_000, eval_every=20_000, initial_steps=2_000, tasks_per_iteration=4, meta_batch=4, batch_size=48,
    updates_per_iteration=600, num_eval_trials=5,
)  # fmt: skip
