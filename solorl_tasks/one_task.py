"""One bsuite or Gymnasium id for one agent: opening it, its training episodes, and playing it with a trained network.

`args` is a script's settings.
"""

import math
from collections import deque
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np

from solorl_tasks.bsuite import BsuiteEnv, check_task_settings, requested_ids
from solorl_tasks.bsuite_scores import score_folder, write_csv
from solorl_tasks.checked import Checked, layer_of
from solorl_tasks.games import Lives, make_sticky, open_game, steps_per_action, sticky_chance
from solorl_tasks.opening import FALLBACK_TIME_LIMIT
from solorl_tasks.seeded import EVAL_STREAM, TRAIN_STREAM, Seeded
from solorl_tasks.stand_in import Policy
from solorl_tasks.suites import episode_seed, evaluation_seed, seed_of, suite_of


def open_task(args: Any, stream: int) -> gym.Env:
    """With its own observations and actions. Only bsuite needs the stream, since it takes no seed at a reset."""
    if suite_of(args) != "bsuite":
        return open_game(args)
    check_task_settings(args)
    (env_id,) = requested_ids(args.env_id)
    return Checked(Rewindable(BsuiteEnv(env_id, args, stream)), FALLBACK_TIME_LIMIT)


class Rewindable(gym.Wrapper):
    """Saves bsuite in mid-episode. Once loaded, it shows that episode again, for the wrappers around it to catch up."""

    def __init__(self, task: BsuiteEnv) -> None:
        super().__init__(task)
        self.task = task
        self.shown: list[tuple[np.ndarray, float]] = []  # this episode's observations and rewards
        self.to_show: deque[tuple[np.ndarray, float]] = deque()

    def reset(self, **_: Any) -> tuple[Any, dict[str, Any]]:
        self.shown = [self.to_show.popleft() if self.to_show else (self.task.reset()[0], 0.0)]
        return self.shown[0][0], {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, reward, terminated = (*self.to_show.popleft(), False) if self.to_show else self.task.step(action)[:3]
        self.shown.append((obs, float(reward)))
        return obs, reward, terminated, False, {}

    def state_dict(self) -> dict[str, Any]:
        return self.task.state_dict() | dict(shown=[(obs.tolist(), reward) for obs, reward in self.shown])

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.task.load_state_dict(state)
        self.to_show = deque((np.array(obs, np.float32), reward) for obs, reward in state["shown"])


class Episodes(Seeded):
    """`Seeded`, with the id's own seeds, the schedule of sticky actions, and bsuite's budget, file and score."""

    def __init__(self, env: gym.Env, args: Any) -> None:
        super().__init__(env, args.seed)
        self.args = args
        self.bsuite = layer_of(env, Rewindable)
        self.has_lives = layer_of(env, Lives) is not None
        self.budget = self.bsuite.task.num_episodes if self.bsuite else math.inf  # in episodes
        self.repeat = steps_per_action(args)
        self.earlier_steps = 0  # of the run, before this episode
        self.length = 0

    def reset(self, **_: Any) -> tuple[Any, dict[str, Any]]:
        self.number += 1
        self.earlier_steps += self.length
        self.actions = []
        self.total = 0.0
        self.length = 0
        self.done = False
        make_sticky(self.env, sticky_chance(self.args, self.earlier_steps))
        self.obs, info = self.env.reset(seed=episode_seed(self.args, TRAIN_STREAM, self.number))
        return self.obs, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        result = super().step(action)
        self.length = self.repeat * len(self.actions)
        self.lost_life = self.has_lives and result[-1]["lost_life"]
        return result

    def save(self, folder: Path) -> dict[str, Any]:
        bsuite = self.bsuite and self.bsuite.state_dict()
        return super().save(folder) | dict(earlier_steps=self.earlier_steps, bsuite=bsuite)

    def load(self, folder: Path, saved: dict[str, Any]) -> None:
        if self.bsuite:
            self.bsuite.load_state_dict(saved["bsuite"])
        self.earlier_steps = saved["earlier_steps"]
        self.length = 0
        super().load(folder, saved)

    def write_csv(self, folder: Path) -> None:
        """Call it when an episode has ended. It writes bsuite's file if its recorder has logged this episode."""
        if self.bsuite and (task := self.bsuite.task).rows[-1]["episode"] == self.number + 1:
            write_csv(folder, task.env_id, task.rows)

    def bsuite_score(self, folder: Path) -> dict[str, float]:
        """Its tags, if this is a bsuite id."""
        if not self.bsuite:
            return {}
        env_id = self.bsuite.task.env_id
        return score_folder(folder, [env_id], [env_id.split("/")[0]])


class GreedyPolicy(Policy):
    """Takes the network's first output, or as evaluation does a random action with the chance `args.eval_epsilon`."""

    def __init__(self, network: Any, env: gym.Env, args: Any) -> None:
        self.rng = np.random.default_rng(0)  # for the trial decision
        super().__init__(network, env, SimpleNamespace(**vars(args)))  # whose eval_epsilon a user may set
        self.reset(evaluation_seed(args, 0))

    def reset(self, seed: int | None = None) -> None:
        """An evaluation has one generator for all its episodes, so only the first one's seed restarts it."""
        super().reset(seed)
        if seed == evaluation_seed(self.args, 0):
            self.rng = np.random.default_rng(seed_of(self.args, self.args.env_id, EVAL_STREAM))

    def decide(self, obs: Any) -> int:
        self.inputs = tuple(obs.values())
        if self.rng.random() < self.args.eval_epsilon:
            return int(self.rng.integers(gym.spaces.flatdim(self.env.action_space)))
        return int(self.network(*self.inputs)[0])
