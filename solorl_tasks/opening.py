"""Turns an id into a well-behaved Gymnasium environment.

`args` is a script's settings. These are read: env_id, env_kwargs, max_episode_steps, obs_keys, capture_video, seed,
and old_env if it is there.
"""

import copy
import importlib
import importlib.util
import math
import sys
from collections.abc import Callable
from difflib import get_close_matches
from numbers import Real
from types import SimpleNamespace
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from common import UserError
from common.video import choose_renderer, render_on
from solorl_tasks import looks
from solorl_tasks.checked import Checked, layer_of, quieten_dm_control, raised_by_libraries
from solorl_tasks.naming import LOOK_KEYS, TRAINED_CAMERA, as_env_kwargs, dm_domain, keyword_arguments
from solorl_tasks.observations import (
    RENDER,
    Senses,
    chosen_sources,
    grid_columns,
    is_image,
    parts_of,
    rgb_frame,
    seen_cameras,
    sees_camera,
)
from solorl_tasks.small_cameras import with_camera
from solorl_tasks.suites import suite

FALLBACK_TIME_LIMIT = 10_000
USUAL_TIME_LIMIT = 1000  # dm_control's, and the first releases' fallback
REGISTRARS = dict(dm_control="shimmy", ALE="ale_py", MiniGrid="minigrid", BabyAI="minigrid", NoFrameskip="ale_py")


def open_env(args: Any, camera_size: int, cheap: bool = True, old_limit: int = USUAL_TIME_LIMIT) -> gym.Env:
    """The environment as it was written, checked and with a time limit. A `camera_size` of 0 means from state."""
    old_env = getattr(args, "old_env", False)
    try:
        env = registered_env(args)
        sources = chosen_sources(env.observation_space, args.obs_keys, pixels=camera_size > 0)
        sees_render = bool(sources - parts_of(env.observation_space).keys())
        if isinstance(env, looks.Looks) and env.changes_anything and not sees_render:
            fix = "--obs-keys render" if camera_size else "--encoder-type pixel"
            raise UserError(f"changed looks reach only an agent that sees the rendered frame: train one with {fix}")
        renders = sees_render or args.capture_video
        if renders and env.render_mode != "rgb_array":
            env.close()
            if "rgb_array" not in env.metadata.get("render_modes", ()):
                raise UserError(f"{args.env_id} draws no frames: use --encoder-type state, without --capture-video")
            env = registered_env(args, render_mode="rgb_array")
        is_endless = getattr(env.unwrapped, "_step_limit", 0) == math.inf  # dm_control's lqr
        env = Checked(env, old_limit if old_env else USUAL_TIME_LIMIT if is_endless else FALLBACK_TIME_LIMIT)
        if renders:
            env = with_camera(env, camera_size if sees_render else 0, cheap, old_env)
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
    trained_camera = options.pop(TRAINED_CAMERA, None)
    changed_looks = {key: options.pop(key) for key in LOOK_KEYS if key in options and dm_domain(args.env_id)}
    module, _, name = args.env_id.rpartition(":")
    is_gymnasiums = name in gym.registry and str(gym.spec(name).entry_point).startswith("gymnasium.envs.")
    render_on(getattr(args, "device", "cpu"))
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
    if name.startswith("Meta-World/"):  # whose 50 goals are drawn when it is built
        options = dict(seed=args.seed % 2**32) | options
    env = gym.make(name, args.max_episode_steps or None, disable_env_checker=True, **options)
    quieten_dm_control()
    base: Any = env.unwrapped
    if trained_camera is not None and hasattr(base, "render_kwargs"):
        base.render_kwargs = dict(camera_id=trained_camera) | base.render_kwargs
    if changed_looks:
        return looks.Looks(env, **changed_looks)
    return SeededMetaWorld(env) if type(env.unwrapped).__module__.startswith("metaworld.") else env


class SeededMetaWorld(gym.Wrapper):
    """Meta-World ignores the seed of `reset`, and has a method for it instead."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self.env.get_wrapper_attr("seed")(seed)
        return self.env.reset(seed=seed, options=options)


def is_well_known(env_id: str) -> bool:
    """Whether it is one of the suites that the tests cover, and so needs no trial. "none" and bsuite's ids are too."""
    name = env_id.rpartition(":")[2]
    maker = str(gym.spec(name).entry_point) if name in gym.registry else ""
    if maker and gym.spec(name).additional_wrappers:
        return False
    is_a_suites = dm_domain(env_id) or suite(env_id) in ("minatar", "minigrid", "atari")
    if is_a_suites or maker.startswith("gymnasium.envs."):
        return True
    return not (maker or suite(env_id) == "gymnasium" or name.startswith("Meta-World/"))


def plain_env(args: Any) -> gym.Env:
    """Without a camera of ours."""
    options = keyword_arguments(args.env_kwargs)
    unchanged = {key: value for key, value in options.items() if key not in LOOK_KEYS or not dm_domain(args.env_id)}
    settings = dict(obs_keys="", capture_video=False, env_kwargs=as_env_kwargs(unchanged))
    return open_env(SimpleNamespace(**vars(args) | settings), camera_size=0)


class Look(NamedTuple):
    space: gym.Space  # of observations
    step_seconds: float | None  # if the environment tells
    is_dm_control: bool

    def sizes(self, args: Any, *names: str) -> dict[str, int]:
        """These settings, which are sides of the frame, made large enough for each camera to have its own."""
        columns = grid_columns(len(seen_cameras(self.space, args.obs_keys)))
        return {name: columns * getattr(args, name) for name in names if columns > 1}


def first_look(args: Any) -> Look:
    """What a script's defaults may follow."""
    with plain_env(args) as env:
        space, base = env.observation_space, env.unwrapped
        seconds = getattr(base, "dt", None)
    is_known = isinstance(seconds, Real) and 0 < float(seconds) < math.inf
    return Look(space, seconds if is_known else None, type(base).step.__module__ == "shimmy.dm_control_compatibility")


def frame_defaults(args: Any) -> dict[str, int]:
    """An --image-size with room for each of the cameras."""
    return {} if is_well_known(args.env_id) else first_look(args).sizes(args, "image_size")


def control_defaults(settle: Callable[[dict[str, Any]], Any], typed: dict[str, Any]) -> dict[str, Any]:
    """rad_sac.py's: to see all of the observation, and to decide no more than about 30 times in a simulated second."""
    args = settle(typed)
    look = first_look(args)
    is_visual = look.is_dm_control or sees_camera(look.space, args.obs_keys)
    defaults: dict[str, Any] = dict(encoder_type="pixel" if is_visual else "state", action_repeat=1)
    if look.step_seconds:
        defaults["action_repeat"] = min(8, max(1, round(1 / 30 / look.step_seconds)))
    if look.step_seconds and not look.is_dm_control:
        defaults["gamma"] = 0.99  # about three seconds ahead: with half of that, Hopper learns to dive forward
        if defaults["action_repeat"] == 1 and args.preset != "paper":
            # Held for such long steps, random actions turn HalfCheetah over, and it learns to run on its back.
            # An update at every step leaves time to explore first, without which it runs on its nose.
            defaults |= dict(random_hold=1, init_temperature=1.0)
    asks_for_crop = typed.keys() >= {"pre_transform_image_size", "image_size"} and "crop" in args.data_augs
    if (defaults | typed)["encoder_type"] == "pixel" and not look.is_dm_control and not asks_for_crop:
        defaults["data_augs"] = "translate"  # a crop hides the border, where a camera may show what matters
    if "pre_transform_image_size" not in typed:
        defaults |= look.sizes(settle(defaults | typed), "image_size")
    return defaults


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
