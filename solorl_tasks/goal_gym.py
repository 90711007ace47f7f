"""Any Gymnasium goal environment as a world for skewfit.py, from state or from pixels."""

import importlib
import inspect
import math
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np

from common import UserError
from common.video import choose_renderer
from solorl_tasks.goal_camera import MazeFromAbove, is_picture, resized
from solorl_tasks.goal_world import World

KEYS = ("achieved_goal", "observation", "desired_goal")
SEED, AGE, SUCCESS, FIRST_PART = range(4)  # columns of a state. The parts of an observation follow


def is_gymnasium(env_id: str) -> bool:
    return bool(re.search(r"-v\d+$|:", env_id))


@contextmanager
def keeping_tracebacks() -> Iterator[None]:
    """An environment's OSError would pass for a fault of the run directory, which is shown in one line."""
    try:
        yield
    except OSError as error:
        raise RuntimeError("the environment failed") from error


class GoalEnvs(World):
    """The agent observes `achieved_goal`, which its goals are about, followed by `observation`. Or else a frame.

    A state is a record of one of N live environments. So it can be stepped only in the batch that it came in, and only
    once, unless it starts an episode: those are rebuilt from their seeds.
    """

    defaults: ClassVar = dict(
        fast=dict(encoder_type="state", total_timesteps=240_000, eval_every=60_000),
        paper=dict(encoder_type="state"),
        debug=dict(encoder_type="state"),
    )
    needs_rescaling = True

    @keeping_tracebacks()
    def __init__(self, args: Any) -> None:
        super().__init__(args)
        self.frame_size = args.image_size if args.encoder_type == "pixel" else 0
        if args.capture_video and not self.frame_size:
            raise UserError("a goal environment is filmed only from pixels: add --encoder-type pixel")
        with make(args.env_id) as env:
            self.time_limit = (env.spec and env.spec.max_episode_steps) or args.horizon
        self.action_repeat = math.ceil(self.time_limit / args.horizon)
        # An episode must last for the whole horizon. Success counts only within the task's own limit.
        self.make = partial(make, args.env_id, args.horizon * self.action_repeat + 1)
        self.spaces: Any = env.observation_space
        box = env.action_space
        if not (isinstance(self.spaces, gym.spaces.Dict) and self.spaces.keys() >= set(KEYS)):
            raise UserError(f"{args.env_id} is no goal environment: give it a Dict observation of {', '.join(KEYS)}")
        if not all(isinstance(self.spaces[key], gym.spaces.Box) for key in KEYS):
            raise UserError(f"{args.env_id} has an observation of other spaces than Box: flatten each of its parts")
        if not (isinstance(box, gym.spaces.Box) and box.dtype.kind == "f" and box.is_bounded()):
            raise UserError(f"{args.env_id} has the actions {box}: give it a bounded Box of floats")
        self.goal_size, rest_size, desired_size = (gym.spaces.flatdim(self.spaces[key]) for key in KEYS)
        if desired_size != self.goal_size:
            raise UserError(f"{args.env_id} has {self.goal_size} numbers in achieved_goal: give desired_goal as many")
        self.box = box
        self.action_size = box.low.size
        self.extra_size = 0 if self.frame_size else rest_size
        self.has_camera = is_picture(self.spaces["observation"].shape or ())
        self.make = partial(self.make, frame_size=0 if self.has_camera else self.frame_size)
        self.envs = [self.make()]
        starts = self.start(100, np.random.default_rng(0))
        places = np.concatenate([self.position(starts), starts[:, -self.goal_size :]])[:, :2]
        self.low = places.min(0)  # of the grid that coverage is judged on
        self.span = np.ptp(places, axis=0).clip(1e-6)
        state = starts[:1]
        for _ in range(args.horizon):  # most faults show in a first episode, so play one before a run begins
            state = self.step(state, np.zeros((1, self.action_size), np.float32))

    def record(self, env: gym.Env, obs: Any, seed: float, age: float, success: float) -> np.ndarray:
        if self.frame_size:
            frame = obs["observation"] if self.has_camera else env.render()
            obs = dict(obs, observation=resized(frame, self.frame_size))
        return np.concatenate([[seed, age, success], *(np.ravel(obs[key]) for key in KEYS)])

    @keeping_tracebacks()
    def start(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """A success of -1 means that the environment has not reported any."""
        env = self.envs[0]
        seeds = rng.integers(2**31, size=count).tolist()
        return np.stack([self.record(env, env.reset(seed=seed)[0], seed, 0, -1) for seed in seeds])

    @keeping_tracebacks()
    def step(self, state: np.ndarray, action: np.ndarray) -> np.ndarray:
        if not state[:, AGE].any():
            self.envs += [self.make() for _ in range(len(self.envs), len(state))]
            for env, seed in zip(self.envs, state[:, SEED], strict=False):
                env.reset(seed=int(seed))
        moved = []
        for env, (seed, age, success), unit_action in zip(self.envs, state[:, :FIRST_PART], action, strict=False):
            control = scaled(unit_action, self.box.low, self.box.high)
            for _ in range(self.action_repeat):
                obs, _, terminated, truncated, info = env.step(control)
                if (age := age + 1) <= self.time_limit:
                    success = max([success, *(np.any(info[key]) for key in info.keys() & {"success", "is_success"})])
                if (terminated or truncated) and age < self.args.horizon * self.action_repeat:
                    # Ending at the task's goal would show that goal to training.
                    problem = f"{self.args.env_id} ended an episode after {age:.0f} steps"
                    raise UserError(f"{problem}: register it so that only max_episode_steps ends one")
            moved.append(self.record(env, obs, seed, age, success))
        return np.stack(moved)

    def evaluation(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The task's own starts and goals. No frame shows those goals reached, so pixels take other episodes' ends."""
        rng = np.random.default_rng(0)  # the same for every seed
        starts = self.start(count, rng)
        if not self.frame_size:
            goals = starts.copy()
            self.position(goals)[:] = starts[:, -self.goal_size :]
            return starts, goals
        goals = self.start(count, rng)
        for action in rng.uniform(-1, 1, (self.args.horizon, count, self.action_size)):
            goals = self.step(goals, action)
        return starts, goals

    def position(self, state: np.ndarray) -> np.ndarray:
        return state[..., FIRST_PART : FIRST_PART + self.goal_size]

    def features(self, state: np.ndarray) -> np.ndarray:
        return state[..., FIRST_PART : -self.goal_size]

    def draw(self, state: np.ndarray, size: int) -> np.ndarray:
        values = self.features(state)[:, self.goal_size :].astype(np.uint8)
        frames = values.reshape(-1, self.frame_size, self.frame_size, 3)
        return frames if size == self.frame_size else np.stack([resized(frame, size) for frame in frames])

    def coordinates(self, state: np.ndarray) -> np.ndarray:
        """The first two numbers of `achieved_goal`. A goal of one number lies on the diagonal."""
        places = (2 * (self.position(state)[..., :2] - self.low) / self.span - 1).clip(-1, 1)
        return np.broadcast_to(places, (*places.shape[:-1], 2))

    def succeeded(self, states: np.ndarray, goals: np.ndarray) -> np.ndarray | None:
        if not self.frame_size:
            return states[:, -1, SUCCESS] > 0 if (states[:, -1, SUCCESS] >= 0).any() else None
        # What the environment reports is about its own goal. A sparse reward can judge another.
        if not (reward := getattr(self.envs[0].unwrapped, "compute_reward", None)):
            return None
        shape = self.spaces["achieved_goal"].shape
        rewards = []
        try:
            for places, goal in zip(self.position(states[:, 1:]), self.position(goals), strict=True):
                rewards.append([reward(place.reshape(shape), goal.reshape(shape), {}) for place in [goal, *places]])
        except (KeyError, NotImplementedError):  # it needs a step's `info`, or is a stub
            return None
        table = np.reshape(rewards, (len(goals), -1))  # [N, 1 + T]
        hits = (table[:, 1:] == table[:, :1]) & (states[:, 1:, AGE] <= self.time_limit)
        return hits.any(1) if len(np.unique(table)) == 2 else None

    def close(self) -> None:
        for env in self.envs:
            env.close()


def scaled(action: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """From a flat action between -1 and 1 to one between the bounds."""
    return (low + (action.reshape(low.shape) + 1) / 2 * (high - low)).clip(low, high).astype(low.dtype)


def make(env_id: str, time_limit: int | None = None, frame_size: int = 0) -> gym.Env:
    """From my_module:MyEnv-v0, or from the name of one of gymnasium-robotics' tasks. With a frame size, it renders."""
    module, _, name = env_id.rpartition(":")
    if name not in gym.registry:
        choose_renderer(required=False)  # MuJoCo takes it on import
        sys.path += [""] * ("" not in sys.path)  # the current folder, which Python searches only under `python -m`
        module = module or "gymnasium_robotics"
        if not all(part.isidentifier() for part in module.split(".")):
            raise UserError(f"{module} is no module's name: run from its folder, with my_module:MyEnv-v0")
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):
                raise  # it is one that the user's module imports
            raise UserError(f"{env_id} needs the module {module}: install it, or give my_module:MyEnv-v0") from None
    try:
        env = gym.make(name, time_limit, disable_env_checker=True)
    except gym.error.Error as error:
        raise UserError(f"cannot make {env_id}: {error}") from error
    except AssertionError as error:
        if not str(gym.spec(name).entry_point).startswith("gymnasium_robotics."):
            raise
        raise UserError(f"{env_id} does not run on this MuJoCo: take a maze, or an older MuJoCo") from error
    return rendering(env, name, time_limit, frame_size) if frame_size else env


def rendering(env: gym.Env, name: str, time_limit: int | None, frame_size: int) -> gym.Env:
    """The same task, with a `render()` that gives frames."""
    if (module := type(env.unwrapped).__module__).startswith("gymnasium_robotics."):
        if ".maze." not in module:
            raise UserError(f"{name} draws its goal, which training must not see: take a maze, or drop --encoder-type")
        choose_renderer(required=True)
        return MazeFromAbove(env, frame_size)
    if type(env.unwrapped).render is gym.Env.render:
        raise UserError(f"{name} cannot be seen from pixels: give it a render(), or drop --encoder-type")
    takes_a_mode = inspect.signature(type(env.unwrapped)).parameters.keys() & {"render_mode", "kwargs"}
    if not (takes_a_mode and "rgb_array" in env.metadata.get("render_modes", ())):
        return env
    env.close()
    return gym.make(name, time_limit, disable_env_checker=True, render_mode="rgb_array")
