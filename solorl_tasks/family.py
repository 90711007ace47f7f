"""What pearl.py asks of a family of tasks. docs/tasks.md shows how to add one."""

from typing import Any, ClassVar

import numpy as np
from torch import Tensor


class Family:
    """A task is a vector of P numbers, which the agent never sees. A family plays N episodes at once, each with a task.

    No checkpoint holds a family, so `reset` must set all that an episode depends on.
    """

    action_size: int  # actions lie between -1 and 1
    held_out = True  # false for a fixed list of tasks, which then serves for training and for testing
    defaults: ClassVar[dict[str, Any]] = {}  # of pearl.py's `Args`, for the fast preset
    paper_defaults: ClassVar[dict[str, Any]] = {}  # and for the paper preset. The built-in budgets are 500 iterations
    has_old_physics = False  # whether `use_old_physics` changes it
    # A family may set these two at each step, [N] each: whose episode it cut short, and whose has succeeded so far.
    truncated: np.ndarray = np.zeros(1, bool)
    succeeded: np.ndarray | None = None

    def draw_tasks(self, count: int, rng: np.random.RandomState) -> np.ndarray:
        """[count, P]"""
        raise NotImplementedError

    def reset(self, tasks: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Tasks, [N, P], to first observations, [N, O]."""
        raise NotImplementedError

    def step(self, action: np.ndarray, live: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Actions, [N, A], to observations, [N, O], rewards, [N] or [N, 1], and terminals, [N].

        `live`, [N], is false for the episodes that have ended. What is returned for those is ignored.
        """
        raise NotImplementedError

    def dense_reward(self, reward: np.ndarray) -> np.ndarray:
        """What the critics learn from, for the step just taken. Contexts and scores never see it."""
        return reward

    def draw(self) -> np.ndarray:
        """The first of the N episodes, as an RGB frame."""
        raise NotImplementedError

    def draw_paths(self, tasks: np.ndarray, paths: np.ndarray, title: str) -> np.ndarray | None:
        """An RGB picture of an episode on each of these tasks, from its observations, [N, T, O], if there is one."""
        return None

    def use_old_physics(self) -> None:
        """Goes back to the dynamics of the first releases, for their runs and buffers."""

    def close(self) -> None:
        pass


def as_array(values: Any) -> np.ndarray:
    """A copy of an array, or of a torch tensor on any device."""
    return np.array(values.numpy(force=True) if isinstance(values, Tensor) else values)


def unit_vectors(angles: np.ndarray) -> np.ndarray:
    return np.stack([np.cos(angles), np.sin(angles)], axis=1)
