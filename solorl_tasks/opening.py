"""Turns an id into a well-behaved Gymnasium environment.

`args` is a script's settings. These are read: env_id, env_kwargs, max_episode_steps, obs_keys, capture_video, seed,
and old_frames if it is there.
"""

import copy
import importlib
import importlib.util
import math
import sys
from dataclasses import replace
from difflib import get_close_matches
from numbers import Real
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from common import UserError
from common.video import choose_renderer
from solorl_tasks.checked import Checked, layer_of, raised_by_libraries
from solorl_tasks.naming import dm_domain, keyword_arguments
from solorl_tasks.observations import RENDER, Senses, chosen_sources, is_image, parts_of, rgb_frame
from solorl_tasks.small_cameras import with_camera

FALLBACK_TIME_LIMIT = 1000
REGISTRARS = dict(dm_control="shimmy", ALE="ale_py", MiniGrid="minigrid", BabyAI="minigrid", NoFrameskip="ale_py")


def open_env(args: Any, camera_size: int, cheap: bool = True, fallback_limit: int = FALLBACK_TIME_LIMIT) -> gym.Env:
    """The environment as it was written, checked and with a time limit. A `camera_size` of 0 means from state."""
    try:
        env = registered_env(args)
        sources = chosen_sources(env.observation_space, args.obs_keys, pixels=camera_size > 0)
        sees_render = bool(sources - parts_of(env.observation_space).keys())
        renders = sees_render or args.capture_video
        if renders and env.render_mode != "rgb_array":
            env.close()
            if "rgb_array" not in env.metadata.get("render_modes", ()):
                raise UserError(f"{args.env_id} draws no frames: use --encoder-type state, without --capture-video")
            env = registered_env(args, render_mode="rgb_array")
        env = Checked(env, fallback_limit)
        if renders:
            env = with_camera(env, camera_size if sees_render else 0, cheap, getattr(args, "old_frames", False))
        env.reset(seed=0)  # most faults show in a first step, so take one before a run begins
        if renders:
            rgb_frame(env.render(), RENDER)
        env.step(neutral(env.action_space))
    except OSError as error:
        raise RuntimeError("the environment failed") from error
    except (gym.error.Error, ImportError, TypeError, ValueError) as error:
        if isinstance(error, gym.error.Error) or raised_by_libraries(error):
            raise UserError(f"cannot make {args.env_id}: {error}") from error
        raise
    return env


def neutral(space: gym.Space) -> Any:
    """The member of a space that is nearest to zero."""
    match space:
        case gym.spaces.Dict():
            return {key: neutral(part) for key, part in space.spaces.items()}
        case gym.spaces.Tuple():
            return tuple(map(neutral, space.spaces))
        case gym.spaces.Box():
            return np.zeros_like(space.low).clip(space.low, space.high)
    return copy.copy(space.start) if hasattr(space, "start") else space.sample()


def uses_mujoco(env_id: str) -> bool:
    return bool(dm_domain(env_id)) or (env_id in gym.registry and "mujoco" in str(gym.spec(env_id).entry_point))


def registered_env(args: Any, **options: Any) -> gym.Env:
    """`gym.make`, once the id's package is imported. MuJoCo takes its renderer on import, so that is chosen first."""
    options = keyword_arguments(args.env_kwargs) | options
    module, _, name = args.env_id.rpartition(":")
    is_gymnasiums = name in gym.registry and str(gym.spec(name).entry_point).startswith("gymnasium.envs.")
    renderer = choose_renderer(required=False) if uses_mujoco(name) or not is_gymnasiums else None
    if module and "" not in sys.path:
        sys.path.append("")  # the current folder, which Python searches only under `python -m`
    if module := module or next((package for word, package in REGISTRARS.items() if word in name), ""):
        if not importlib.util.find_spec(module.split(".")[0]):
            raise UserError(f"{args.env_id} needs the module {module}: install it, or run from its folder")
        importlib.import_module(module)
    if domain := dm_domain(args.env_id):
        if name not in gym.registry:
            tasks = [env_id for env_id in gym.registry if dm_domain(env_id) == domain]
            raise UserError(f"unknown task {name}: try {', '.join(tasks or get_close_matches(name, gym.registry))}")
        if renderer is None:  # or its escape task opens a GL context at every reset
            importlib.import_module("dm_control.suite.quadruped").Physics.contexts = None
        if domain == "lqr":  # it draws its model when it is built
            options = dict(random=args.seed) | options
        for key in [key for key in options if not key.endswith(("_kwargs", "render_mode", "visualize_reward"))]:
            options.setdefault("render_kwargs" if key == "camera_id" else "task_kwargs", {})[key] = options.pop(key)
    return gym.make(name, args.max_episode_steps or None, disable_env_checker=True, **options)


class Look(NamedTuple):
    space: gym.Space  # of observations
    step_seconds: float | None  # if the environment tells
    is_dm_control: bool


def first_look(args: Any) -> Look:
    """What a script's defaults may follow."""
    with open_env(replace(args, obs_keys="", capture_video=False), camera_size=0) as env:
        space, base = env.observation_space, env.unwrapped
        seconds = getattr(base, "dt", None)
    is_known = isinstance(seconds, Real) and 0 < float(seconds) < math.inf
    return Look(space, seconds if is_known else None, type(base).step.__module__ == "shimmy.dm_control_compatibility")


def step_seconds(env: gym.Env) -> float:
    """How long a step of the environment lasts, for a video's frame rate."""
    return getattr(env.unwrapped, "dt", None) or 1 / env.metadata.get("render_fps", 30)


def announce(env: gym.Env) -> None:
    """Prints what the agent sees, and what was decided for the environment."""
    senses, checked = layer_of(env, Senses), layer_of(env, Checked)
    seen = senses.cameras + senses.vectors
    for name in seen:
        space = " ".join(str(senses.parts[name][1]).split())[:80] if name in senses.parts else "the rendered frame"
        print(f"sees {name}: {space}, as {'pixels' if name in senses.cameras else 'numbers'}")
        if not senses.cameras and is_image(senses.parts[name][1]):
            print(f"note: {name} looks like an image: to see it as one, use --encoder-type pixel")
    if unseen := [name for name in senses.parts if name not in seen]:
        print(f"does not see {', '.join(unseen)}")
    if 0 < checked.added_limit < getattr(env.unwrapped, "_step_limit", math.inf):  # dm_control's own
        print(f"episodes are cut at {checked.added_limit:,} steps, as the id has no limit: see --max-episode-steps")
    if env.render_mode and any(hasattr(env.unwrapped, name) for name in ("physics", "mujoco_renderer")):
        print(f"renderer: {choose_renderer(required=False)}")
