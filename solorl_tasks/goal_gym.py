"""Any Gymnasium goal environment as a world for skewfit.py, from state."""

import importlib.util
import math
import sys
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np

from common.video import choose_renderer
from solorl_tasks.goal_world import Settings, World, WorldError

KEYS = ("achieved_goal", "observation", "desired_goal")
SEED, AGE, SUCCESS, FIRST_PART = range(4)  # columns of a state. The three parts of an observation follow


class GoalEnvs(World):
    """The agent observes `achieved_goal`, which its goals are about, followed by `observation`.

    A state is a record of one of N live environments. So it can be stepped only in the batch that it came in, and only
    once, unless it starts an episode: those are rebuilt from their seeds.
    """

    defaults: ClassVar = dict(
        fast=dict(encoder_type="state", total_timesteps=240_000, eval_every=60_000),
        paper=dict(encoder_type="state"),
        debug=dict(encoder_type="state"),
    )

    def __init__(self, args: Settings) -> None:
        super().__init__(args)
        if args.encoder_type != "state" or args.capture_video:
            raise WorldError("a goal environment is seen from state only: drop --encoder-type and --capture-video")
        self.envs = [env := make(args.env_id)]
        self.spaces: Any = env.observation_space
        box = env.action_space
        if not (isinstance(self.spaces, gym.spaces.Dict) and self.spaces.keys() >= set(KEYS)):
            raise WorldError(f"{args.env_id} is no goal environment: give it a Dict observation of {', '.join(KEYS)}")
        if not (isinstance(box, gym.spaces.Box) and box.dtype.kind == "f" and box.is_bounded()):
            raise WorldError(f"{args.env_id} has the actions {box}: give it a bounded Box of floats")
        self.goal_size, self.extra_size, desired_size = (gym.spaces.flatdim(self.spaces[key]) for key in KEYS)
        if desired_size != self.goal_size:
            raise WorldError(f"{args.env_id} has {self.goal_size} numbers in achieved_goal: give desired_goal as many")
        self.box, self.action_size = box, box.low.size
        self.action_repeat = math.ceil(((env.spec and env.spec.max_episode_steps) or 1) / args.horizon)
        self.ended: list[bool] = []
        starts, goals = self.evaluation(100, np.random.default_rng(0))
        places = self.position(np.concatenate([starts, goals]))[:, :2]
        self.low, self.span = places.min(0), np.ptp(places, axis=0).clip(1e-6)  # of the grid that coverage is judged on

    def record(self, obs: Any, seed: float, age: float, success: float) -> np.ndarray:
        parts: Any = [gym.spaces.flatten(self.spaces[key], obs[key]) for key in KEYS]
        return np.concatenate([[seed, age, success], *parts])

    def start(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """A success of -1 means that the environment has not reported any."""
        seeds = rng.integers(2**31, size=count).tolist()
        return np.stack([self.record(self.envs[0].reset(seed=seed)[0], seed, 0, -1) for seed in seeds])

    def step(self, state: np.ndarray, action: np.ndarray) -> np.ndarray:
        """An episode that has ended stays in its last state."""
        if not state[:, AGE].any():
            self.envs += [make(self.args.env_id) for _ in range(len(self.envs), len(state))]
            self.ended = [False] * len(state)
            for env, seed in zip(self.envs, state[:, SEED], strict=False):
                env.reset(seed=int(seed))
        state, low, high = state.copy(), self.box.low, self.box.high
        controls = (low + (action.reshape(-1, *low.shape) + 1) / 2 * (high - low)).clip(low, high).astype(low.dtype)
        for index in np.flatnonzero(np.logical_not(self.ended)):
            seed, age, success = state[index, :FIRST_PART]
            for _ in range(self.action_repeat):
                obs, _, terminated, truncated, info = self.envs[index].step(controls[index])
                success = max([success, *(bool(np.any(info[key])) for key in info.keys() & {"success", "is_success"})])
                if terminated or truncated:
                    self.ended[index] = True
                    break
            state[index] = self.record(obs, seed, age + 1, success)
        return state

    def evaluation(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The task's own starts and goals, which are the same for every seed."""
        starts = self.start(count, np.random.default_rng(0))
        goals = starts.copy()
        self.position(goals)[:] = starts[:, -self.goal_size :]
        return starts, goals

    def position(self, state: np.ndarray) -> np.ndarray:
        return state[..., FIRST_PART : FIRST_PART + self.goal_size]

    def features(self, state: np.ndarray) -> np.ndarray:
        return state[..., FIRST_PART : -self.goal_size]

    def coordinates(self, state: np.ndarray) -> np.ndarray:
        """The first two numbers of `achieved_goal`. A goal of one number lies on the diagonal."""
        places = (2 * (self.position(state)[..., :2] - self.low) / self.span - 1).clip(-1, 1)
        return np.broadcast_to(places, (*places.shape[:-1], 2))

    def succeeded(self, last_state: np.ndarray) -> np.ndarray | None:
        return last_state[:, SUCCESS] > 0 if (last_state[:, SUCCESS] >= 0).any() else None

    def close(self) -> None:
        for env in self.envs:
            env.close()


def make(env_id: str) -> gym.Env:
    """From my_module:MyEnv-v0, or from the name of one of gymnasium-robotics' tasks."""
    module, _, name = env_id.rpartition(":")
    if name not in gym.registry:
        choose_renderer(required=False)  # MuJoCo takes it on import
        sys.path += [""] * ("" not in sys.path)  # the current folder, which Python searches only under `python -m`
        if not importlib.util.find_spec((module := module or "gymnasium_robotics").split(".")[0]):
            raise WorldError(f"{env_id} needs the module {module}: install it, or give my_module:MyEnv-v0")
        importlib.import_module(module)
    try:
        return gym.make(name, disable_env_checker=True)
    except gym.error.Error as error:
        raise WorldError(f"cannot make {env_id}: {error}") from error
