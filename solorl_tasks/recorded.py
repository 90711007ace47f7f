"""Keeps the episode that is being played, so that it can be stored or filmed."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch
import torch.nn.functional as F
from torch import Tensor

from common.video import write_video
from solorl_tasks.episodes import ABOUT_TYPES, Rows, write_episode
from solorl_tasks.opening import step_seconds
from solorl_tasks.seeded import Seeded, episode_seed
from solorl_tasks.small_cameras import VIDEO_SIZE


@dataclass
class Episode:
    """Each list has an entry for the reset, and one for each step."""

    seed: int
    observations: list[dict[str, Tensor]]  # frame stacks, [1, K, ...] each
    actions: list[Tensor]  # those that led to the observations, [A] each
    rewards: list[float]
    terminated: bool = False
    succeeded: bool | None = None

    def start(self, length: int) -> tuple[dict[str, Tensor], Tensor]:
        """The first observations and actions, time first and with a batch of one."""
        first = self.observations[:length]
        obs = {key: torch.stack([each[key] for each in first]) for key in first[0]}
        return obs, torch.stack(self.actions[:length])[:, None]

    def save(self, path: Path, args: Any) -> None:
        """`args` is a script's settings. The file notes those of the environment."""
        stacks, actions = self.start(len(self.actions))
        obs = {key: stack[:, 0, -1] for key, stack in stacks.items()}
        row = torch.arange(len(actions))
        rows = Rows(obs, actions[:, 0], torch.tensor(self.rewards), row == 0, (row == row[-1]) & self.terminated)
        write_episode(path, rows, {name: value for name, value in vars(args).items() if name in ABOUT_TYPES})

    def film(self, env: gym.Env, path: Path, action_repeat: int) -> None:
        """Plays it again, since drawing every episode in case it is wanted would take far longer."""
        env.reset(seed=self.seed)
        frames: list[Any] = []
        for action in self.actions[1:]:
            env.step(action.numpy())
            frames.append(env.render())
        write_video(path, frames, fps=1 / (step_seconds(env) * action_repeat))


class Recorded(Seeded):
    """Has the `episode` in progress. A reset starts another, and leaves the last one to whoever holds it."""

    def reset(self, **_: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = super().reset()
        seed = episode_seed(self.run_seed, self.stream, self.number)
        self.episode = Episode(seed, [obs], [torch.zeros(gym.spaces.flatdim(self.action_space))], [0.0])
        return obs, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = super().step(action)
        self.episode.observations.append(obs)
        self.episode.actions.append(torch.tensor(action))
        self.episode.rewards.append(reward)
        self.episode.terminated = terminated
        self.episode.succeeded = self.succeeded
        return obs, reward, terminated, truncated, info


def film_best_and_worst(episodes: list[Episode], env: gym.Env, video: Path, action_repeat: int) -> Episode:
    """Returns the best. The files' names are `video`'s, with -best and -worst."""
    best, worst = (extreme(episodes, key=lambda episode: sum(episode.rewards)) for extreme in (max, min))
    best.film(env, video.with_stem(f"{video.stem}-best"), action_repeat)
    worst.film(env, video.with_stem(f"{video.stem}-worst"), action_repeat)
    return best


def write_open_loop(video: Path, frames: Tensor) -> None:
    """Enlarges pairs of frames, [T, 3, H, 2 * W]. The file's name is `video`'s, with -open-loop."""
    enlarged = F.interpolate(frames, (VIDEO_SIZE, 2 * VIDEO_SIZE)).permute(0, 2, 3, 1).numpy()
    write_video(video.with_stem(f"{video.stem}-open-loop"), list(enlarged), fps=10)
