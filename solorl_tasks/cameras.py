"""Environments as genrl.py sees them: through cameras alone, and an episode at a time."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common import UserError
from solorl_tasks.episodes import Rows, write_episode
from solorl_tasks.naming import dm_domain
from solorl_tasks.observations import Senses
from solorl_tasks.opening import REGISTRARS, open_env
from solorl_tasks.shapes import MORPH_GOALS
from solorl_tasks.stand_in import StandIn

ENV_OPTIONS = ("env_kwargs", "max_episode_steps", "obs_keys", "action_repeat")
NOTED_SETTINGS = ("env_id", *ENV_OPTIONS, "image_size", "render_size", "cheap_render", "old_env")  # in episodes


def plain_id(env_id: str) -> str:
    """Without a module that would be imported for it anyway."""
    module, _, name = env_id.rpartition(":")
    return name if module in REGISTRARS.values() else env_id


def dynamics(env_id: str) -> str:
    """The same for tasks that differ only in their reward."""
    return dm_domain(env_id) or ("morph" if env_id in MORPH_GOALS else plain_id(env_id))


def open_with_camera(args: Any, camera_size: int, cheap: bool) -> gym.Env:
    """`open_env`, for a script that cannot fall back on states."""
    try:
        return open_env(args, camera_size, cheap)
    except UserError as error:
        fix = ": GenRL needs a camera, which --obs-keys may name, or else a render(), as --capture-video does"
        error.args = (re.sub(r": [^:]*--encoder-type.*", fix, str(error)),)
        raise


class Cameras(Senses):
    """Refuses an observation that has more than images."""

    def __init__(self, env: gym.Env, keys: str, in_a_row: bool = False) -> None:
        super().__init__(env, keys, True, in_a_row)
        if self.vectors:
            cause = f"GenRL grounds its prompts in frames alone, and cannot see {', '.join(self.vectors)}"
            raise UserError(f"{cause}: leave that out with --obs-keys {','.join(self.cameras)}")


class Actions(NamedTuple):
    """An agent's actions: from -1 to 1, or one-hot."""

    size: int
    discrete: bool

    @classmethod
    def of(cls, env: gym.Env) -> "Actions":
        return cls(gym.spaces.flatdim(env.action_space), isinstance(env.action_space, gym.spaces.MultiBinary))

    def random(self, count: int, device: torch.device | None = None) -> Tensor:
        """Uniform, [count, size]."""
        draws = torch.rand(count, self.size, device=device)
        return F.one_hot(draws.argmax(-1), self.size).float() if self.discrete else 2 * draws - 1


class FrameStandIn(StandIn):
    """For the policy of a run that had only data: it takes a frame, and acts as the data does."""

    def __init__(self, actions: Actions) -> None:
        size = actions.size
        self.action_space = gym.spaces.Discrete(size) if actions.discrete else gym.spaces.Box(-1, 1, (size,))
        self.observation_space = gym.spaces.Text(1)
        self.shown = ""
        self.frame = np.zeros((8, 8, 3), np.uint8)


class Episode:
    """One in progress, with the action and the reward that led to each frame. `env` observes tensors, [3, H, W]."""

    def __init__(self, env: gym.Env, seed: int) -> None:
        self.env = env
        self.frames: list[Tensor] = [env.reset(seed=seed)[0]]
        self.actions = [torch.zeros(Actions.of(env).size)]
        self.rewards = [0.0]
        self.terminated = False
        self.done = False
        self.succeeded: bool | None = None

    def step(self, action: Tensor) -> None:
        frame, reward, self.terminated, truncated, info = self.env.step(action.numpy())
        self.frames.append(frame)
        self.actions.append(action)
        self.rewards.append(float(reward))
        self.done = self.terminated or truncated
        self.succeeded = info.get("succeeded")

    def save(self, path: Path, args: Any) -> None:
        row = torch.arange(len(self.frames))
        rows = Rows(
            obs=dict(image=torch.stack(self.frames)),
            action=torch.stack(self.actions),
            reward=torch.tensor(self.rewards),
            is_first=row == 0,
            is_terminal=(row == row[-1]) & self.terminated,
        )
        write_episode(path, rows, {name: getattr(args, name) for name in NOTED_SETTINGS})
