"""Any Gymnasium goal environment as a world for skewfit.py, from state or from pixels."""

import importlib
import inspect
import math
import sys
from functools import partial
from typing import Any, ClassVar, cast

import gymnasium as gym
import numpy as np

from common.video import choose_renderer
from solorl_tasks.goal_camera import MazeFromAbove, is_picture, resized
from solorl_tasks.goal_world import Settings, World, WorldError

KEYS = ("achieved_goal", "observation", "desired_goal")
SEED, AGE, SUCCESS, FIRST_PART = range(4)  # columns of a state. The parts of an observation follow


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

    def __init__(self, args: Settings) -> None:
        super().__init__(args)
        self.frame_size = args.image_size if args.encoder_type == "pixel" else 0
        if args.capture_video and not self.frame_size:
            raise WorldError("a goal environment is filmed only from pixels: add --encoder-type pixel")
        with make(args.env_id) as env:
            self.time_limit = (env.spec and env.spec.max_episode_steps) or args.horizon
        self.action_repeat = math.ceil(self.time_limit / args.horizon)
        # An episode must last for the whole horizon. Success counts only within the task's own limit.
        self.make = partial(make, args.env_id, args.horizon * self.action_repeat + 1)
        self.spaces, box = cast(Any, env.observation_space), env.action_space
        if not (isinstance(self.spaces, gym.spaces.Dict) and self.spaces.keys() >= set(KEYS)):
            raise WorldError(f"{args.env_id} is no goal environment: give it a Dict observation of {', '.join(KEYS)}")
        if not all(isinstance(self.spaces[key], gym.spaces.Box) for key in KEYS):
            raise WorldError(f"{args.env_id} has an observation of other spaces than Box: flatten each of its parts")
        if not (isinstance(box, gym.spaces.Box) and box.dtype.kind == "f" and box.is_bounded()):
            raise WorldError(f"{args.env_id} has the actions {box}: give it a bounded Box of floats")
        self.goal_size, rest_size, desired_size = (gym.spaces.flatdim(self.spaces[key]) for key in KEYS)
        if desired_size != self.goal_size:
            raise WorldError(f"{args.env_id} has {self.goal_size} numbers in achieved_goal: give desired_goal as many")
        self.box, self.action_size = box, box.low.size
        self.extra_size = 0 if self.frame_size else rest_size
        self.has_camera = is_picture(self.spaces["observation"].shape or ())
        self.make = partial(self.make, frame_size=0 if self.has_camera else self.frame_size)
        self.envs = [self.make()]
        if self.goal_size > args.latent_size:
            print(f"note: a goal has {self.goal_size} numbers, so a larger --latent-size may be needed")
        starts = self.start(100, np.random.default_rng(0))
        places = np.concatenate([self.position(starts), starts[:, -self.goal_size :]])[:, :2]
        self.low, self.span = places.min(0), np.ptp(places, axis=0).clip(1e-6)  # of the grid that coverage is judged on

    def record(self, env: gym.Env, obs: Any, seed: float, age: float, success: float) -> np.ndarray:
        if self.frame_size:
            frame = obs["observation"] if self.has_camera else env.render()
            obs = dict(obs, observation=resized(frame, self.frame_size))
        return np.concatenate([[seed, age, success], *(np.ravel(obs[key]) for key in KEYS)])

    def start(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """A success of -1 means that the environment has not reported any."""
        env, seeds = self.envs[0], rng.integers(2**31, size=count).tolist()
        return np.stack([self.record(env, env.reset(seed=seed)[0], seed, 0, -1) for seed in seeds])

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
                    raise WorldError(f"{problem}: register it so that only max_episode_steps ends one")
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
        shape, rewards = self.spaces["achieved_goal"].shape, []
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
            raise WorldError(f"{module} is no module's name: run from its folder, with my_module:MyEnv-v0")
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):
                raise  # it is one that the user's module imports
            raise WorldError(f"{env_id} needs the module {module}: install it, or give my_module:MyEnv-v0") from None
    try:
        env = gym.make(name, time_limit, disable_env_checker=True)
    except gym.error.Error as error:
        raise WorldError(f"cannot make {env_id}: {error}") from error
    except AssertionError as error:
        if not str(gym.spec(name).entry_point).startswith("gymnasium_robotics."):
            raise
        raise WorldError(f"{env_id} does not run on this MuJoCo: take a maze, or an older MuJoCo") from error
    return rendering(env, name, time_limit, frame_size) if frame_size else env


def rendering(env: gym.Env, name: str, time_limit: int | None, frame_size: int) -> gym.Env:
    """The same task, with a `render()` that gives frames."""
    if (module := type(env.unwrapped).__module__).startswith("gymnasium_robotics."):
        if ".maze." not in module:
            raise WorldError(f"{name} draws its goal, which training must not see: take a maze, or drop --encoder-type")
        try:
            choose_renderer(required=True)
        except ValueError as error:
            raise WorldError(str(error)) from error
        return MazeFromAbove(env, frame_size)
    if type(env.unwrapped).render is gym.Env.render:
        raise WorldError(f"{name} cannot be seen from pixels: give it a render(), or drop --encoder-type")
    takes_a_mode = inspect.signature(type(env.unwrapped)).parameters.keys() & {"render_mode", "kwargs"}
    if not (takes_a_mode and "rgb_array" in env.metadata.get("render_modes", ())):
        return env
    env.close()
    return gym.make(name, time_limit, disable_env_checker=True, render_mode="rgb_array")
