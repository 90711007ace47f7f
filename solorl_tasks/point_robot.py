"""PEARL's point robots, with dense and with sparse rewards."""

from typing import ClassVar

import numpy as np
from PIL import Image, ImageDraw

from solorl_tasks.family import Family, unit_vectors


class PointRobot(Family):
    """A point on a plane is paid minus its distance from a hidden goal."""

    action_size = 2
    defaults: ClassVar = dict(horizon=20, gamma=0.5)  # the best move does not depend on later ones
    paper_defaults: ClassVar = dict(
        total_timesteps=1_016_000, initial_steps=200, prior_steps=200, extra_steps=200, updates_per_iteration=1_000,
        num_eval_trials=20, context_size=64, reward_scale=100.0,
    )  # fmt: skip

    def draw_tasks(self, count: int, rng: np.random.RandomState) -> np.ndarray:
        return rng.uniform(-1, 1, (count, 2))

    def reset(self, tasks: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        self.goals = tasks
        self.position = rng.uniform(-1, 1, tasks.shape)
        return self.position

    def step(self, action: np.ndarray, live: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        self.position = self.position + 0.1 * action
        self.distance = np.linalg.norm(self.position - self.goals, axis=1)
        return self.position, -self.distance, np.zeros_like(live)

    def draw(self) -> np.ndarray:
        return self.draw_paths(self.goals[:1], self.position[:1, None], "point and goal")

    def draw_paths(self, tasks: np.ndarray, paths: np.ndarray, title: str) -> np.ndarray:
        """Goals, [N, 2], as rings, and paths, [N, T, 2], as lines that end in a dot."""
        image = Image.new("RGB", (400, 400), "white")
        pen = ImageDraw.Draw(image)
        pen.rectangle((60, 60, 340, 340), fill="gainsboro")  # from -1 to 1
        scale = np.array([140, -140])
        for number, (goal, path) in enumerate(zip(200 + scale * tasks, 200 + scale * paths, strict=True)):
            colour = f"hsl({360 * number // len(tasks)}, 80%, 40%)"
            pen.circle(goal.tolist(), 9, outline=colour, width=2)
            pen.line(path.ravel().tolist(), colour, width=2)
            pen.circle(path[-1].tolist(), 4, fill=colour)
        pen.text((10, 10), title, "black", font_size=18)
        return np.asarray(image)


class SparsePointRobot(PointRobot):
    """The goals lie on a half circle, and pay only from nearby."""

    defaults: ClassVar = dict(
        total_timesteps=2_400_000, eval_every=400_000, initial_steps=200, prior_steps=100, posterior_steps=300,
        trial_steps=400, prior_episodes=5, latent_size=1, encoder_width=48, context_size=96, meta_batch=24,
        kl_weight=2e-3, alpha=0.05, gamma=0.6, skip_unrewarded=True, unrewarded_weight=3e-3, horizon=20,
    )  # fmt: skip
    paper_defaults: ClassVar = PointRobot.paper_defaults | dict(
        total_timesteps=5_016_000, tasks_per_iteration=10, prior_steps=100, posterior_steps=900, extra_steps=0,
        context_size=1024, gamma=0.9, kl_weight=1.0,
    )  # fmt: skip

    def draw_tasks(self, count: int, rng: np.random.RandomState) -> np.ndarray:
        return rng.permutation(unit_vectors(np.linspace(0, np.pi, count)))

    def reset(self, tasks: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        self.goals = tasks
        self.position = np.zeros_like(tasks)
        return self.position

    def step(self, action: np.ndarray, live: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        obs, _, terminal = super().step(action, live)
        return obs, (1 - self.distance) * (self.distance <= 0.2), terminal

    def dense_reward(self, reward: np.ndarray) -> np.ndarray:
        return -self.distance
