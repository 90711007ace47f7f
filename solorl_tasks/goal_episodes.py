"""Plays many episodes of a world, at once if it can, and checks what the world returns."""

from collections.abc import Callable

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
        self.world = world
        self.length = world.length(start)  # T, once they are over
        self.state_list = [world.begin(start)]
        require_finite_output(world, "state", self.state_list[0], 0)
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


Play = Callable[[Episodes, Tensor], None]  # plays episodes to their end, for these observations of their goals


def in_turns(world: World, start: np.ndarray, play: Callable[[Episodes, slice], None]) -> Episodes:
    """Has all the episodes played together, or else one after another. `play` is told their rows of `start`."""
    size = len(start) if world.side_by_side else 1
    turns = []
    for first in range(0, len(start), size):
        rows = slice(first, first + size)
        turns.append(Episodes(world, start[rows]))
        play(turns[-1], rows)
    episodes = turns[0]
    if len(turns) > 1:
        episodes.state_list = [*np.concatenate([turn.states for turn in turns]).swapaxes(0, 1)]
        episodes.action_list = [*np.concatenate([turn.actions for turn in turns]).swapaxes(0, 1)]
        episodes.obs_list = []
    return episodes


def played(world: World, start: np.ndarray, goal_obs: Tensor, play: Play) -> Episodes:
    """Whole episodes, each for its goal."""
    return in_turns(world, start, lambda episodes, rows: play(episodes, goal_obs[rows]))


def examined(world: World, start: np.ndarray, goals: np.ndarray, play: Play) -> tuple[np.ndarray, np.ndarray]:
    """The states of an evaluation's episodes, [N, T + 1, S], and the goals that they were played for, [N, S]."""

    def play_for_own_goals(episodes: Episodes, rows: slice) -> None:
        play(episodes, observe(world, world.goals_for(episodes.state_list[0], goals[rows]), name="goal"))

    states = in_turns(world, start, play_for_own_goals).states
    return states, world.goals_for(states[:, 0], goals)


def acted(world: World, start: np.ndarray, actions: np.ndarray) -> Episodes:
    """Episodes of these actions, [N, T, A]."""

    def act(episodes: Episodes, rows: slice) -> None:
        for action in actions[rows].swapaxes(0, 1):
            episodes.step(action)

    return in_turns(world, start, act)


def random_episodes(world: World, start: np.ndarray, rng: np.random.Generator) -> Episodes:
    """Whole episodes of uniform actions."""
    actions = rng.uniform(-1, 1, (len(start), world.length(start), world.action_size))
    return acted(world, start, actions.astype(np.float32))
