"""Any Gymnasium goal environment as a world for skewfit.py, from state or from pixels."""

import copy
import importlib
import inspect
import json
import math
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np

from common import UserError
from common.video import choose_renderer
from solorl_tasks.checked import layer_of, quieten_dm_control, raised_by_libraries, without_tensors
from solorl_tasks.goal_camera import MazeFromAbove, is_picture, resized, sides
from solorl_tasks.goal_episodes import acted
from solorl_tasks.goal_vetting import (
    own_time_limit,
    refuse_moving_goal,
    refuse_shown_goal,
    success_reports,
)
from solorl_tasks.goal_world import World
from solorl_tasks.naming import keyword_arguments
from solorl_tasks.observations import is_image
from solorl_tasks.vetting import (
    IGNORES_ITS_SEED,
    alike,
    global_seed,
    refuse_faint_frames,
    refuse_learning_wrapper,
    refuse_running_statistics,
    some_observations,
    trial,
)

KEYS = ("achieved_goal", "observation", "desired_goal")
SEED, AGE, SUCCESS, IS_TEST, PHASE, FIRST_PART = range(6)  # columns of a state. The parts of an observation follow
RUNNING, PAST_ITS_END, STOPPED, STUCK = range(4)  # phases. A stuck episode was to go on past its end, and could not
NO_LIMIT = -1  # for gym.make


def is_gymnasium(env_id: str) -> bool:
    return bool(re.search(r"-v\d+$|:", env_id))


def world_of(env_id: str, worlds: dict[str, type[World]]) -> type[World]:
    """`worlds` has the script's own, by name."""
    if not (env_id in worlds or is_gymnasium(env_id)):
        raise UserError(f"unknown task {env_id!r}: try {', '.join(worlds)}, or a Gymnasium goal environment's id")
    return worlds.get(env_id, GoalEnvs)


@contextmanager
def keeping_tracebacks() -> Iterator[None]:
    """An environment's OSError would pass for a fault of the run directory, which is shown in one line."""
    try:
        yield
    except OSError as error:
        raise RuntimeError("the environment failed") from error


class Repeatable(gym.Wrapper):
    """Seeds whatever a reset may draw from, gives arrays for tensors, and gives the environment a copy of an action."""

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        gym.Env.reset(self.unwrapped, seed=seed)  # in case it does not pass the seed on
        with global_seed(seed):
            return without_tensors(self.env.reset(seed=seed))

    def step(self, action: Any) -> Any:
        return without_tensors(self.env.step(copy.deepcopy(action)))

    def render(self) -> Any:
        return without_tensors(self.env.render())


class GoalEnvs(World):
    """The agent observes `achieved_goal`, which its goals are about, followed by `observation`. Or else a frame.

    A state is a record of a live environment. So it can be stepped only in the batch that it came in, and only once,
    unless it starts an episode: those are begun anew from their seeds. It keeps the goal that its reset gave.

    One copy plays the episodes in turn, since copies may share a simulator, and a hundred may not fit in memory.
    Gymnasium-Robotics' mazes do neither, and play side by side.
    """

    defaults: ClassVar = dict(
        fast=dict(encoder_type="state", total_timesteps=240_000, eval_every=60_000),
        paper=dict(encoder_type="state"),
        debug=dict(encoder_type="state"),
    )
    needs_rescaling = True
    takes_options = True

    @keeping_tracebacks()
    def __init__(self, args: Any) -> None:
        super().__init__(args)
        self.frame_size = args.image_size if args.encoder_type == "pixel" else 0
        if args.capture_video and not self.frame_size:
            raise UserError("a goal environment is filmed only from pixels: add --encoder-type pixel")
        self.is_new_run = not stored_actions(args)
        self.envs: list[gym.Env] = []
        self.begun = np.zeros(0)  # the states that the copies are in, if they have just been reset
        with ExitStack() as on_failure, global_seed(0):
            on_failure.callback(self.close)
            self.envs.append(self.new_copy())
            self.read_spaces(self.envs[0])
            self.side_by_side = is_maze(self.envs[0])
            self.check_repeats()
            self.set_clock(self.envs[0])
            if self.frame_size:
                self.check_frames(self.envs[0])
            starts = self.start(100, np.random.default_rng(0))
            places = np.concatenate([self.position(starts), self.task_goal(starts)])[:, :2]
            self.low = places.min(0)  # of the grid that coverage is judged on
            self.span = np.ptp(places, axis=0).clip(1e-6)
            self.check_episode(starts[:1])
            on_failure.pop_all()

    def new_copy(self) -> gym.Env:
        """It has no TimeLimit of Gymnasium's, since `advance` keeps the time."""
        return Repeatable(make(self.args.env_id, NO_LIMIT, self.frame_size, self.args.env_kwargs))

    def read_spaces(self, env: Any) -> None:
        args = self.args
        self.spaces: Any = env.observation_space
        box = env.action_space
        if not all(isinstance(self.spaces[key], gym.spaces.Box) for key in KEYS):
            raise UserError(f"{args.env_id} has an observation of other spaces than Box: flatten each of its parts")
        if not (isinstance(box, gym.spaces.Box) and box.dtype.kind == "f" and box.is_bounded()):
            raise UserError(f"{args.env_id} has the actions {box}: give it a bounded Box of floats")
        self.goal_size, rest_size, desired_size = (gym.spaces.flatdim(self.spaces[key]) for key in KEYS)
        if desired_size != self.goal_size:
            raise UserError(f"{args.env_id} has {self.goal_size} numbers in achieved_goal: give desired_goal as many")
        if self.is_new_run and not self.frame_size and any(is_image(self.spaces[key], 16) for key in KEYS):
            raise UserError(f"{args.env_id} observes an image, which would pass for numbers: add --encoder-type pixel")
        if self.is_new_run and not self.frame_size and args.latent_size < self.goal_size:
            cause = f"a latent of {args.latent_size} numbers cannot tell goals of {self.goal_size} apart"
            raise UserError(f"{cause}: give --latent-size {self.goal_size}")
        self.box = box
        self.action_size = box.low.size
        self.extra_size = 0 if self.frame_size else rest_size
        self.has_camera = has_camera(env)
        self.resets_itself = layer_of(env, gym.wrappers.Autoreset) is not None

    def check_repeats(self) -> None:
        env = self.envs[0]
        refuse_running_statistics(env)
        first = trial(env)
        repeats = alike(first, trial(env))
        if not repeats:
            refuse_learning_wrapper(env, self.new_copy)
        self.envs.pop().close()
        self.envs.append(self.new_copy())
        if not (repeats and alike(first, trial(self.envs[0]))):  # a constructor may draw too
            print(IGNORES_ITS_SEED)

    def set_clock(self, env: gym.Env) -> None:
        args = self.args
        self.time_limit = args.max_episode_steps or registered_limit(args.env_id) or own_time_limit(env)
        self.action_repeat = math.ceil(self.time_limit / args.horizon)
        if args.eval_only:  # the policy learned what its actions do when held for that long, whatever the limit is now
            self.action_repeat = stored_actions(args).get("repeat", self.action_repeat)

    def check_frames(self, env: gym.Env) -> None:
        frame = self.frame_of(env, env.reset(seed=0)[0])
        self.camera_sides = sides(frame)
        refuse_faint_frames("a frame", [self.frame_of(env, obs) for obs in some_observations(env)])
        if not layer_of(env, MazeFromAbove):
            refuse_shown_goal(env, self.frame_of, self.frame_size)

    def check_episode(self, start: np.ndarray) -> None:
        """Most faults show in a first episode, so play one before a run begins."""
        refuse_moving_goal(self.envs[0], self.time_limit)
        states = acted(self, start, np.zeros((1, self.args.horizon, self.action_size), np.float32)).states[0]
        last = states[-1]
        fitting = math.ceil(self.time_limit / self.action_repeat)
        # Replay would take the rest of each episode for actions that do nothing.
        if last[PHASE] == STUCK and last[AGE] >= self.time_limit and fitting < self.args.horizon and self.is_new_run:
            cause = f"{self.args.env_id} cannot go on past its {self.time_limit} steps, which --horizon does not divide"
            raise UserError(f"{cause}: give --horizon {fitting}")

    def frame_of(self, env: gym.Env, obs: Any) -> Any:
        return obs["observation"] if self.has_camera else env.render()

    def parts(self, env: gym.Env, obs: Any) -> np.ndarray:
        if self.frame_size:
            obs = dict(obs, observation=resized(self.frame_of(env, obs), self.frame_size))
        return np.concatenate([np.ravel(obs[key]) for key in KEYS])

    def first_state(self, env: gym.Env, seed: float, is_test: float = False) -> np.ndarray:
        """A success of -1 means that the environment has not reported any."""
        obs, _ = env.reset(seed=int(seed))
        return np.concatenate([[float(seed), 0, -1, is_test, RUNNING], self.parts(env, obs)])

    @keeping_tracebacks()
    def start(self, count: int, rng: np.random.Generator) -> np.ndarray:
        self.begun = np.zeros(0)
        return np.stack([self.first_state(self.envs[0], seed) for seed in rng.integers(2**31, size=count)])

    @keeping_tracebacks()
    def begin(self, start: np.ndarray) -> np.ndarray:
        self.envs += [self.new_copy() for _ in range(len(self.envs), len(start))]
        pairs = zip(self.envs, start, strict=False)
        self.begun = np.stack([self.first_state(env, state[SEED], state[IS_TEST]) for env, state in pairs])
        return self.begun

    @keeping_tracebacks()
    def step(self, state: np.ndarray, action: np.ndarray) -> np.ndarray:
        if not state[:, AGE].any() and state is not self.begun:
            state = self.begin(state)
        self.begun = np.zeros(0)
        return np.stack([self.advance(*episode) for episode in zip(self.envs, state, action, strict=False)])

    def advance(self, env: gym.Env, state: np.ndarray, action: np.ndarray) -> np.ndarray:
        """Holds one action of one episode. Once that has stopped, its state stays as it is."""
        state = state.copy()
        control = scaled(action, self.box.low, self.box.high)
        for steps_left in reversed(range(self.action_repeat)):
            phase = state[PHASE]
            if phase in (STOPPED, STUCK):
                break
            result = env.step(control) if phase == RUNNING else self.step_past_end(env, control, state)
            if result is None:
                state[PHASE] = STUCK
                break
            obs, _, terminated, truncated, info = result
            state[AGE] += 1
            if phase == RUNNING:
                reports = success_reports(info)
                state[SUCCESS] = max([state[SUCCESS], *reports])
                state[PHASE] = self.next_phase(state, bool(terminated), bool(truncated), reports)
            elif state[IS_TEST] and (truncated or state[AGE] >= self.time_limit):
                state[PHASE] = STOPPED
            if state[PHASE] != phase or not steps_left:
                state[FIRST_PART : -self.goal_size] = self.parts(env, obs)[: -self.goal_size]
        return state

    def next_phase(self, state: np.ndarray, terminated: bool, truncated: bool, reports: list[bool]) -> int:
        """Training plays on where it can: stopping at the task's goal would show that goal to it."""
        is_late = truncated or state[AGE] >= self.time_limit
        if not (terminated or is_late):
            return RUNNING
        has_failed = not is_late and reports and not any(reports)
        # From pixels a test has a goal of its own, so reaching the task's does not end it.
        ends_a_test = state[IS_TEST] and (is_late or not self.frame_size)
        return STOPPED if has_failed or ends_a_test else PAST_ITS_END

    def step_past_end(self, env: gym.Env, control: np.ndarray, state: np.ndarray) -> Any:
        """Gymnasium leaves open what that does. None if the environment refuses, breaks down or starts anew."""
        if self.resets_itself:
            return None
        try:
            result = env.step(control)
        except Exception:
            return None
        is_whole = all(np.isfinite(result[0][key]).all() for key in KEYS)
        has_its_goal = np.array_equal(np.ravel(result[0]["desired_goal"]), self.task_goal(state))
        return result if is_whole and has_its_goal else None

    def length(self, start: np.ndarray) -> int:
        return math.ceil(self.time_limit / self.action_repeat) if start[:, IS_TEST].any() else self.args.horizon

    def evaluation(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The task's own starts and goals. No frame shows those goals reached, so pixels take other episodes' ends."""
        rng = np.random.default_rng(0)  # the same for every seed
        starts = self.start(count, rng)
        starts[:, IS_TEST] = True
        if not self.frame_size:
            return starts, self.goals_for(starts, starts)
        others = self.start(count, rng)
        actions = rng.uniform(-1, 1, (self.args.horizon, count, self.action_size))
        return starts, acted(self, others, actions.swapaxes(0, 1)).state_list[-1]

    def goals_for(self, state: np.ndarray, goals: np.ndarray) -> np.ndarray:
        if self.frame_size:
            return goals
        own = state.copy()
        self.position(own)[:] = self.task_goal(state)
        return own

    def task_goal(self, state: np.ndarray) -> np.ndarray:
        return state[..., -self.goal_size :]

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
        table = np.reshape(without_tensors(tuple(map(tuple, rewards))), (len(goals), -1))  # [N, 1 + T]
        return (table[:, 1:] == table[:, :1]).any(1) if len(np.unique(table)) == 2 else None

    def close(self) -> None:
        for env in self.envs:
            env.close()


def scaled(action: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """From a flat action between -1 and 1 to one between the bounds."""
    return (low + (action.reshape(low.shape) + 1) / 2 * (high - low)).clip(low, high).astype(low.dtype)


def stored_actions(args: Any) -> dict[str, Any]:
    """What `record_world` kept for the run that is resumed or evaluated, if any."""
    path = Path(args.run_dir or "", "actions.json")
    return json.loads(path.read_bytes()) if args.run_dir and path.exists() else {}


def has_camera(env: Any) -> bool:
    return is_picture(env.observation_space["observation"].shape or ())


def is_maze(env: gym.Env) -> bool:
    return type(env.unwrapped).__module__.startswith("gymnasium_robotics.envs.maze.")


def registered_limit(env_id: str) -> int | None:
    """An id without a version stands for the newest."""
    name = registered_name(env_id)
    specs = [spec for key, spec in gym.registry.items() if name in (key, key.rpartition("-v")[0])]
    return max(specs, key=lambda spec: spec.version or 0).max_episode_steps if specs else None


def registered_name(env_id: str) -> str:
    """From my_module:MyEnv-v0, or from the name of a task of Gymnasium-Robotics or panda-gym. It imports the module."""
    module, _, name = env_id.rpartition(":")
    if name not in gym.registry:
        choose_renderer(required=False)  # MuJoCo takes it on import
        sys.path += [""] * ("" not in sys.path)  # the current folder, which Python searches only under `python -m`
        module = module or ("panda_gym" if name.startswith("Panda") else "gymnasium_robotics")
        if not all(part.isidentifier() for part in module.split(".")):
            raise UserError(f"{module} is no module's name: run from its folder, with my_module:MyEnv-v0")
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):
                raise  # it is one that the user's module imports
            raise UserError(f"{env_id} needs the module {module}: install it, or give my_module:MyEnv-v0") from None
    return name


def make(env_id: str, time_limit: int | None = None, frame_size: int = 0, env_kwargs: str = "{}") -> gym.Env:
    """With a frame size, it renders, unless its observation is a frame."""
    name = registered_name(env_id)
    options = keyword_arguments(env_kwargs)
    try:
        env = gym.make(name, time_limit, disable_env_checker=True, **options)
    except (gym.error.Error, TypeError) as error:
        if isinstance(error, gym.error.Error) or raised_by_libraries(error):
            raise UserError(f"cannot make {env_id}: {error}") from error
        raise
    except AssertionError as error:
        if not str(gym.spec(name).entry_point).startswith("gymnasium_robotics."):
            raise
        raise UserError(f"{env_id} does not run on this MuJoCo: take a maze, or an older MuJoCo") from error
    quieten_dm_control()
    if not (isinstance(env.observation_space, gym.spaces.Dict) and env.observation_space.keys() >= set(KEYS)):
        env.close()
        raise UserError(f"{env_id} is no goal environment: give it a Dict observation of {', '.join(KEYS)}")
    return rendering(env, name, time_limit, frame_size, options) if frame_size and not has_camera(env) else env


def rendering(env: gym.Env, name: str, time_limit: int | None, frame_size: int, options: dict[str, Any]) -> gym.Env:
    """The same task, with a `render()` that gives frames."""
    if type(env.unwrapped).__module__.startswith("gymnasium_robotics."):
        if not is_maze(env):
            raise UserError(f"{name} draws its goal, which training must not see: take a maze, or drop --encoder-type")
        choose_renderer(required=True)
        return MazeFromAbove(env, frame_size)
    if type(env.unwrapped).render is gym.Env.render:
        raise UserError(f"{name} cannot be seen from pixels: give it a render(), or drop --encoder-type")
    takes_a_mode = inspect.signature(type(env.unwrapped)).parameters.keys() & {"render_mode", "kwargs"}
    if not (takes_a_mode and "rgb_array" in env.metadata.get("render_modes", ())):
        return env
    env.close()
    return gym.make(name, time_limit, disable_env_checker=True, **options | dict(render_mode="rgb_array"))
