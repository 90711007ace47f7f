"""Lets one trained agent of a stack play a user's environment, as its evaluation does."""

from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from solorl_tasks.opening import neutral
from solorl_tasks.seeded import EVAL_STREAM
from solorl_tasks.stand_in import Policy, StandIn
from solorl_tasks.suites import evaluation_seed, seed_of


class StandInFor(StandIn):
    """Takes its spaces from an environment, since a run of several ids records none."""

    def __init__(self, env: gym.Env) -> None:
        self.observation_space = env.observation_space
        self.action_space = env.action_space
        self.shown = neutral(env.observation_space)


class GreedyPolicy(Policy):
    """Stacks frames, and takes a random action with the chance `args.eval_epsilon`, which may be changed.

    The network returns the number of the best action, [1], and each action's value, [1, A].
    """

    def __init__(self, network: Any, env: gym.Env, args: Any) -> None:
        self.first_seed = seed_of(args, args.env_id, EVAL_STREAM)
        self.rng = np.random.default_rng(self.first_seed)
        super().__init__(network, env, SimpleNamespace(**vars(args)))
        self.rng = np.random.default_rng(self.first_seed)  # its trial decision has drawn from the first

    def reset(self, seed: int | None = None) -> None:
        """An evaluation has one generator for all its episodes, so only the first one's seed restarts it."""
        super().reset(seed)
        self.frames: list[dict[str, np.ndarray]] = []
        if seed == evaluation_seed(self.args, 0):
            self.rng = np.random.default_rng(self.first_seed)

    def decide(self, obs: Any) -> Any:
        self.frames = [*self.frames[1:], obs] if self.frames else [obs] * self.args.frame_stack
        self.inputs = tuple(torch.from_numpy(np.array([[frame[key] for frame in self.frames]])) for key in obs)
        best, values = self.network(*self.inputs)
        return self.rng.integers(values.shape[1]) if self.rng.random() < self.args.eval_epsilon else best.item()
