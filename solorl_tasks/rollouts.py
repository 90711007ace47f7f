"""Plays episodes of a family, and returns their transitions as rows of float32."""

from collections.abc import Callable

import numpy as np
import torch

from common import UserError
from solorl_tasks.checked_family import CheckedFamily
from solorl_tasks.transitions import Episodes

Frames = list[np.ndarray] | None


def play(
    env: CheckedFamily,
    tasks: np.ndarray,
    policy: Callable[[np.ndarray], np.ndarray],
    rng: np.random.Generator,
    frames: Frames = None,
) -> Episodes:
    """One episode on each task, [N, P], all at once. A list of frames gets those of the first."""
    obs = env.reset(tasks, rng)
    live = np.ones(len(tasks), bool)
    returns = np.zeros(len(tasks))
    rows: list[np.ndarray] = []
    valid = []
    while live.any() and len(rows) < env.horizon:
        action = policy(obs)
        if not np.isfinite(action[live]).all():  # or the family would be blamed for what follows
            raise UserError("an action is not finite: lower the learning rate")
        next_obs, reward, dense_reward, terminated, truncated = env.step(action, live)
        row = np.column_stack([obs, action, reward, next_obs, dense_reward, terminated])
        rows.append(np.where(live[:, None], row, 0).astype(np.float32))
        valid.append(live)
        returns += np.where(live, reward, 0)
        if frames is not None and live[0]:
            frames.append(env.draw())
        obs = next_obs
        live = live & ~np.logical_or(terminated, truncated)
    return Episodes(torch.from_numpy(np.stack(rows, 1)), torch.from_numpy(np.stack(valid, 1)), returns, env.successes())
