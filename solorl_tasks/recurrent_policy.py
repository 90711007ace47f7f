"""Plays a trained policy that has a memory, and draws its latent state."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch

from solorl_tasks.stand_in import Policy


class RecurrentPolicy(Policy):
    """The agent's `inputs(obs, memory, generator)` are its network's, whose first outputs are the action and state."""

    def __init__(self, agent: Any, env: gym.Env) -> None:
        self.agent = agent
        self.generator = torch.Generator()
        super().__init__(agent, env, agent.args)

    def reset(self, seed: int | None = None) -> None:
        """The seed is that of the latent states' noise. Without one, the stream goes on."""
        super().reset()
        self.memory: Any = None
        if seed is not None:
            self.generator.manual_seed(int(seed))

    def decide(self, obs: Any) -> np.ndarray:
        self.inputs = self.agent.inputs(obs, self.memory, self.generator)
        action, state, _ = self.network(*self.inputs)
        self.memory = (state, action)
        return action[0].numpy()
