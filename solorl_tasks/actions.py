"""Turns an agent's actions into an environment's own."""

import math
from typing import Any

import gymnasium as gym
import numpy as np

from common import UserError

MOST_COMBINATIONS = 4096
WHO_TAKES_WHAT = "rad_sac.py takes continuous ones, c51_bsuite.py discrete ones, and dreamer.py either"

Countable = gym.spaces.Discrete | gym.spaces.MultiDiscrete | gym.spaces.MultiBinary


class UnitActions(gym.ActionWrapper):
    """Maps flat actions in [-1, 1] onto the bounds. An unbounded side lies 2 from the other, or at -1 and 1."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        box = env.action_space
        if not isinstance(box, gym.spaces.Box) or box.dtype.kind != "f":
            raise UserError(f"this script cannot take {box} as actions. {WHO_TAKES_WHAT}")
        has_low, has_high = box.low > -1e9, box.high < 1e9  # dm_control writes "unbounded" as 1e10
        self.low = np.where(has_low, box.low, np.where(has_high, box.high - 2, -1))
        self.high = np.where(has_high, box.high, self.low + 2)
        self.action_space = gym.spaces.Box(-1, 1, (box.low.size,), np.float32)

    def action(self, action: np.ndarray) -> np.ndarray:
        scaled = self.low + (action.reshape(self.low.shape) + 1) / 2 * (self.high - self.low)
        return scaled.clip(self.low, self.high).astype(self.low.dtype)


class Choices(gym.ActionWrapper):
    """Numbers the actions from 0. Each combination of several axes or buttons is one choice."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.own: Any = env.action_space
        if not isinstance(self.own, Countable):
            raise UserError(f"this script cannot take {self.own} as actions. {WHO_TAKES_WHAT}")
        if isinstance(self.own, gym.spaces.MultiBinary):
            self.counts = [2] * math.prod(self.own.shape)
        else:
            self.counts = np.ravel(self.own.n if isinstance(self.own, gym.spaces.Discrete) else self.own.nvec).tolist()
        self.count = math.prod(self.counts)
        if self.count > MOST_COMBINATIONS and len(self.counts) > 1:
            fix = f"offer at most {MOST_COMBINATIONS:,}"
            raise UserError(f"{self.own} has {self.count:,} combinations, and each would be one choice: {fix}")
        self.action_space = gym.spaces.Discrete(self.count)

    def action(self, action: Any) -> Any:
        if isinstance(self.own, gym.spaces.Discrete):
            return int(self.own.start) + int(action)
        digits = np.reshape(np.unravel_index(action, self.counts), self.own.shape)
        return (digits + getattr(self.own, "start", 0)).astype(self.own.dtype)


class OneHotActions(Choices):
    """Takes the choice as a one-hot vector."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.action_space = gym.spaces.MultiBinary(self.count)

    def action(self, action: np.ndarray) -> Any:
        return super().action(action.argmax())
