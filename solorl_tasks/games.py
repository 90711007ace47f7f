"""Opens Gymnasium environments with discrete actions, with what is particular to MinAtar, MiniGrid and Atari.

`args` is a script's settings. Besides those that `open_env` reads, it has encoder_type, image_size, sticky_actions and
total_timesteps.
"""

from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np

from common import UserError
from solorl_tasks.checked import Checked, layer_of
from solorl_tasks.naming import as_env_kwargs, keyword_arguments
from solorl_tasks.observations import RENDER, Senses, parts_of, sees_camera
from solorl_tasks.opening import FALLBACK_TIME_LIMIT, open_env
from solorl_tasks.suites import LITERAL, suite_of

ATARI_REPEAT = 4
VIDEO_SIZE = 240


def sticky_schedule(args: Any) -> dict[int, float]:
    """The chance of a repeated action, by the step from which it holds."""
    with suppress(ValueError, OverflowError):
        entries = [entry.rpartition(":") for entry in args.sticky_actions.split(",")]
        schedule = dict(sorted((int(float(step or 0)), float(chance)) for step, _, chance in entries))
        if len(schedule) == len(entries) and min(schedule) == 0 and all(0 <= p <= 1 for p in schedule.values()):
            return schedule
    raise UserError("--sticky-actions takes a chance from 0 to 1, or a schedule from step 0, as in 0:0.1,2e5:0.5")


def sticky_chance(args: Any, step: int) -> float:
    return [chance for start, chance in sticky_schedule(args).items() if start <= step][-1]


class StickyActions(gym.Wrapper):
    """Gymnasium's own wrapper draws from the environment's generator, which MinAtar and Atari do not seed."""

    chance = 0.0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self.rng = np.random.default_rng([seed or 0, 1])
        self.last_action = None
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if self.last_action is None or self.rng.random() >= self.chance:
            self.last_action = action
        return self.env.step(self.last_action)


def make_sticky(env: gym.Env, chance: float) -> None:
    if layer := layer_of(env, StickyActions):  # bsuite has none
        layer.chance = chance


class Lives(gym.Wrapper):
    """Adds to Atari's info whether this step `lost_life`."""

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**options)
        self.lives = info["lives"]
        return obs, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        lost_life = info["lives"] < self.lives
        self.lives = info["lives"]
        return obs, reward, terminated, truncated, info | dict(lost_life=lost_life)


def suite_options(env_id: str, family: str) -> dict[str, Any]:
    """Imports a suite, and returns the arguments that turn off its own sticky actions and frame skip."""
    try:
        if family == "minatar":
            from minatar.gym import register_envs

            if "MinAtar/Breakout-v0" not in gym.registry:
                register_envs()
            return dict(sticky_action_prob=0.0)
        if family == "minigrid":
            import minigrid.wrappers  # noqa: F401 (to name the extra, if it is missing)
        if family == "atari":
            import ale_py
            import cv2  # noqa: F401 (the preprocessing needs it)

            ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
            return dict(frameskip=1, repeat_action_probability=0.0)
    except ImportError as error:
        raise UserError(f'{env_id} needs {error.name}: pip install -e ".[{family}]"') from error
    return {}


def open_game(args: Any) -> gym.Env:
    """With its own observations and actions, sticky as at the run's last step, and for Atari preprocessed."""
    family = suite_of(args)
    options = suite_options(args.env_id, family) | keyword_arguments(args.env_kwargs)
    keys = "" if args.obs_keys == LITERAL else args.obs_keys
    settings = SimpleNamespace(**vars(args) | dict(env_kwargs=as_env_kwargs(options), obs_keys=keys))
    camera_size = args.image_size if asks_for_pixels(args) else 0
    env: gym.Env = StickyActions(open_env(settings, camera_size, old_limit=FALLBACK_TIME_LIMIT))
    make_sticky(env, sticky_chance(args, args.total_timesteps))
    if family == "atari":
        skips = env.get_wrapper_attr("_frameskip") != 1
        if skips or len(env.observation_space.shape or ()) < 2 or asks_for_render(args):
            raise UserError("Atari's preprocessing skips frames and reads the screen: drop --env-kwargs or --obs-keys")
        no_ops = 0 if any(sticky_schedule(args).values()) else 30
        env = gym.wrappers.AtariPreprocessing(env, no_ops, ATARI_REPEAT, grayscale_newaxis=True)
        env = Checked(env, FALLBACK_TIME_LIMIT)  # a run records the spaces of the outermost one
    return Lives(env) if hasattr(env.unwrapped, "ale") else env


def steps_per_action(args: Any) -> int:
    """On Atari, steps count frames."""
    return ATARI_REPEAT if suite_of(args) == "atari" else 1


def asks_for_render(args: Any) -> bool:
    return RENDER in args.obs_keys.replace(",", " ").split()


def asks_for_pixels(args: Any) -> bool:
    return args.encoder_type == "pixel" or (args.encoder_type == "auto" and asks_for_render(args))


def observed(env: gym.Env, args: Any) -> Senses:
    """Observes a grid's "image", or "cameras" and any "vector" beside them, or only a "vector"."""
    space, parts = env.observation_space, parts_of(env.observation_space)
    literal = args.obs_keys == LITERAL
    if suite_of(args) == "atari":
        return Grid(env, "observation", literal)
    if asks_for_pixels(args) or (args.encoder_type == "auto" and sees_camera(space, args.obs_keys)):
        return Senses(env, args.obs_keys, pixels=True, in_a_row=args.old_env)
    if parts.keys() == {"image", "direction", "mission"} and args.obs_keys in ("", "image", LITERAL):
        return Grid(env, "image", literal, pixel_range=10)  # MiniGrid's view, of small codes
    if len(space.shape or ()) == 3:
        return Grid(env, "observation", literal)
    return Senses(env, ",".join(parts) if literal else args.obs_keys, pixels=False)


class Grid(Senses):
    """Observes a board, or Atari's screen, as an "image", [C, H, W]: cell for cell, and with its own values."""

    def __init__(self, env: gym.Env, key: str, literal: bool, pixel_range: int = 0) -> None:
        super().__init__(env, key, pixels=False)
        self.cameras = [key]
        self.vectors = []
        space: Any = self.parts[key][1]
        first, middle, last = space.shape
        channels_first = not literal and (first < min(middle, last) or first != middle == last)
        self.axes = (0, 1, 2) if channels_first else (2, 0, 1)
        self.shape = tuple(space.shape[axis] for axis in self.axes)
        in_bytes = space.dtype == np.uint8 and (literal or np.max(getattr(space, "high", 0)) == 255)
        self.pixel_range = pixel_range or (255 if in_bytes else 1)
        signed = space.dtype == np.int8 and not literal
        self.dtype = np.float32 if space.dtype.itemsize > 1 else np.int8 if signed else np.uint8
        self.observation_space = gym.spaces.Dict(image=gym.Space(self.shape, self.dtype))

    def observation(self, observation: Any) -> dict[str, Any]:
        (name,) = self.cameras
        grid, expected = self.read(name, observation), self.parts[name][1].shape
        if grid.shape != expected:
            fix = "make them agree, or on Atari play the script's user_env(policy.args)"
            raise UserError(f"{name} has the shape {grid.shape}, and not {expected}: {fix}")
        return dict(image=grid.transpose(self.axes).astype(self.dtype, order="C"))


def pixel_range(env: gym.Env) -> int:
    """What a network should divide this environment's "image" by."""
    return grid.pixel_range if (grid := layer_of(env, Grid)) else 255


def video_frame(env: gym.Env) -> np.ndarray:
    frame: Any = env.render()
    scale = max(1, VIDEO_SIZE // max(frame.shape))  # MinAtar gives ten by ten cells
    return frame.repeat(scale, 0).repeat(scale, 1)
