"""Plays many episodes of a world at once, and checks what the world returns."""

import numpy as np
import torch
from torch import Tensor

from common import UserError
from solorl_tasks.goal_world import World


def require_finite_output(world: World, name: str, values: np.ndarray | Tensor, step: int) -> None:
    if not np.isfinite(np.asarray(values)).all():
        when = f"at step {step} of an episode"
        raise UserError(f"the {name} from {type(world).__name__} is not finite {when}: mend the world")


def observe(world: World, state: np.ndarray, step: int = 0, name: str = "state") -> Tensor:
    """The state is checked too, since a frame of bytes would hide a NaN."""
    require_finite_output(world, name, state, step)
    obs = world.observe(state)
    require_finite_output(world, "observation", obs, step)
    return obs


class Episodes:
    """N episodes, of T steps so far. Nothing is rendered until an observation is asked for."""

    def __init__(self, world: World, start: np.ndarray) -> None:
        require_finite_output(world, "state", start, 0)
        self.world = world
        self.state_list = [start]
        self.action_list: list[np.ndarray] = []
        self.obs_list: list[Tensor] = []

    def step(self, action: np.ndarray) -> None:
        self.action_list.append(action)
        self.state_list.append(self.world.step(self.state_list[-1], action))
        require_finite_output(self.world, "state", self.state_list[-1], len(self.action_list))

    def observed(self) -> list[Tensor]:
        for step in range(len(self.obs_list), len(self.state_list)):
            self.obs_list.append(observe(self.world, self.state_list[step], step))
        return self.obs_list

    @property
    def newest_obs(self) -> Tensor:
        """[N, *obs_shape]"""
        return self.observed()[-1]

    @property
    def obs(self) -> Tensor:
        """[N, T + 1, *obs_shape]"""
        return torch.stack(self.observed(), 1)

    @property
    def actions(self) -> Tensor:
        """[N, T, A]"""
        return torch.from_numpy(np.stack(self.action_list, 1))

    @property
    def states(self) -> np.ndarray:
        """[N, T + 1, S], only ever for judging."""
        return np.stack(self.state_list, 1)


def random_episodes(world: World, start: np.ndarray, rng: np.random.Generator) -> Episodes:
    """Whole episodes of uniform actions."""
    episodes = Episodes(world, start)
    actions = rng.uniform(-1, 1, (len(start), world.args.horizon, world.action_size)).astype(np.float32)
    for action in actions.swapaxes(0, 1):
        episodes.step(action)
    return episodes
