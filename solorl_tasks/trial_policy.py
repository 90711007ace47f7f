"""Lets a trained agent of pearl.py play a user's own trials, with no family at hand."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from common import UserError
from solorl_tasks.family import as_array


def as_row(name: str, values: Any, size: int) -> Tensor:
    """A copy, [1, size]."""
    row = as_array(values).astype(np.float32).reshape(1, -1)  # None becomes NaN
    if row.size != size or not np.isfinite(row).all():
        raise UserError(f"the policy needs a finite {name} of size {size}, not {values}: call policy(obs, reward)")
    return torch.from_numpy(row)


class TrialPolicy:
    """Plays one episode at a time, and infers the task from the earlier episodes of its trial.

    `network` is the torch module that decides, and `inputs` its latest arguments: an observation and z.
    """

    def __init__(self, agent: Any, obs_size: int, action_size: int) -> None:
        self.network = agent.eval().requires_grad_(False)
        self.encoder = agent.encoder
        self.args = agent.args
        self.obs_size = obs_size
        self.row_size = 2 * obs_size + action_size + 1  # observation, action, reward and next observation
        self.inputs = (torch.zeros(1, obs_size), torch.zeros(1, self.args.latent_size))
        self.new_trial()

    def new_trial(self, seed: int | np.random.Generator | None = None) -> None:
        """Forgets the context, as a new task requires. The seed fixes the draws of z."""
        self.rng = np.random.default_rng(seed)
        self.episodes = 0
        self.context = torch.zeros(1, 0, self.row_size)
        self.z: Tensor | None = None
        self.unfinished: tuple[Tensor, Tensor] | None = None  # the observation and the action that await a reward

    def reset(self) -> None:
        """Starts an episode of the same trial, with a new z."""
        if self.unfinished:
            raise UserError("the context lacks the last step: call policy.end_episode(obs, reward) after each episode")
        if self.episodes < self.args.prior_episodes:
            self.z = self.network.prior_z(1, self.rng)
        else:
            self.z = self.network.posterior_z(self.context, self.rng)

    def __call__(self, obs: Any, reward: Any = None) -> np.ndarray:
        """The reward is the one that came with this observation, so an episode's first call ignores it."""
        if self.z is None:
            raise UserError("no episode has started: call policy.reset() before each")
        self.remember(obs, reward)
        self.inputs = (as_row("observation", obs, self.obs_size), self.z)
        action = self.network(*self.inputs)
        self.unfinished = (self.inputs[0], action)
        return action.numpy().reshape(*np.shape(obs)[:-1], -1).copy()

    def end_episode(self, obs: Any, reward: Any) -> None:
        """Takes what the episode's last step returned."""
        if self.unfinished:
            self.remember(obs, reward)
            self.episodes += 1
        self.z = None

    def remember(self, obs: Any, reward: Any) -> None:
        """Completes the last action's transition, if there is one."""
        if self.unfinished:
            row = [*self.unfinished, as_row("reward", reward, 1), as_row("observation", obs, self.obs_size)]
            self.context = torch.cat([self.context, torch.cat(row, dim=1)[None]], dim=1)
            self.unfinished = None
