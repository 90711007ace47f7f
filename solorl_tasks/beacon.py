"""A robot that needs two senses: only its camera shows the beacon, and only its joints show where its hand is."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict


class Beacon(gym.Env):
    action_space = Box(-1, 1, (2,))
    observation_space = Dict(camera=Box(0, 255, (40, 40, 3), np.uint8), joints=Box(-1, 1, (2,)))

    def __init__(self, brightness: int = 255) -> None:
        self.brightness = brightness

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.hand, self.beacon = self.np_random.uniform(-0.75, 0.75, (2, 2)).astype(np.float32)
        return self.observe(), {}

    def step(self, action: np.ndarray) -> Any:
        self.hand = (self.hand + 0.15 * action).clip(-1, 1)
        distance = float(np.linalg.norm(self.hand - self.beacon))
        return self.observe(), -distance, False, False, {"is_success": distance < 0.2}

    def observe(self) -> dict[str, np.ndarray]:
        camera, (row, column) = np.zeros((40, 40, 3), np.uint8), np.rint(20 + 20 * self.beacon).astype(int)
        camera[row - 3 : row + 3, column - 3 : column + 3] = self.brightness
        return dict(camera=camera, joints=self.hand)


gym.register("Beacon-v0", f"{__name__}:Beacon", max_episode_steps=20)
