"""The checks on every step of a user's environment."""

import copy
import math
import re
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from common import UserError

OLD_API = "the environment has the old Gym API: port it, or wrap it in shimmy's GymV21CompatibilityV0"
LIBRARIES = {
    "solorl_tasks",
    "common",
    "importlib",
    "gymnasium",
    "shimmy",
    "dm_control",
    "ale_py",
    "minigrid",
    "minatar",
}


def quieten_dm_control() -> None:
    """Call it once an environment is built. Importing dm_control's composer has Python repeat every deprecation.

    With NumPy 2.5, dm_control meets one at every step, and torch has a dozen when it compiles.
    """
    if "dm_control.composer" in sys.modules:
        warnings.filterwarnings("ignore", category=DeprecationWarning, module=r"(dm_control|torch)\.")


def layers(env: Any) -> list[Any]:
    """Its wrappers from the outside in, and then the environment itself."""
    return [env, *layers(env.env)] if isinstance(env, gym.Wrapper) else [env]


def layer_of(env: gym.Env, kind: type) -> Any:
    return next((layer for layer in layers(env) if isinstance(layer, kind)), None)


def raised_by_libraries(error: BaseException | None) -> bool:
    """Whether none of a user's own code lies on the way to this error."""
    if error is None:
        return True
    packages = {
        frame.f_globals.get("__name__", "").split(".")[0] for frame, _ in traceback.walk_tb(error.__traceback__)
    }
    return packages <= LIBRARIES and raised_by_libraries(error.__cause__)


def in_own_context(renderer: Any, free: bool = False) -> None:
    """Gymnasium's renderer draws, and frees its buffers, in whichever GL context is current: perhaps another's."""
    viewer: Any = getattr(renderer, "viewer", None)
    if hasattr(viewer, "opengl_context"):
        viewer.make_context_current()
        if free:
            viewer.con.free()
            renderer.viewer = None


def without_tensors(value: Any) -> Any:
    """Some simulators give torch's tensors, which may be on a GPU."""
    if isinstance(value, dict):
        return {key: without_tensors(part) for key, part in value.items()}
    if type(value) is tuple:
        return tuple(map(without_tensors, value))
    return value.numpy(force=True) if isinstance(value, torch.Tensor) else value


class Checked(gym.Wrapper):
    """Gives episodes a limit, rewards as finite floats, arrays for tensors, and the environment a copy of each action.

    Once the environment has reported on success, `info["succeeded"]` says whether this episode has had one.
    """

    def __init__(self, env: gym.Env, fallback_limit: int) -> None:
        ends_itself = any(hasattr(env.unwrapped, name) for name in ("ale", "gen_obs_grid"))  # Atari, MiniGrid
        has_limit = ends_itself or (env.spec and env.spec.max_episode_steps) or layer_of(env, gym.wrappers.TimeLimit)
        super().__init__(env if has_limit else gym.wrappers.TimeLimit(env, fallback_limit))
        self.added_limit = 0 if has_limit else fallback_limit
        self.episode_steps = 0
        self.success: dict[str, bool] = {}

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        self.episode_steps = 0
        self.success = {}
        match self.call(self.env.reset, **options):
            case tuple((obs, dict() as info)):
                return obs, info
        raise UserError(f"reset does not return an observation and a dict, so {OLD_API}")

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.episode_steps += 1
        if len(result := self.call(self.env.step, copy.deepcopy(action))) != 5:
            raise UserError(OLD_API)
        obs, reward, terminated, truncated, info = result
        if reward is None or np.size(reward) != 1 or not math.isfinite(reward := float(np.asarray(reward).item())):
            when = f"at step {self.episode_steps} of an episode"
            raise UserError(f"the reward is {reward} {when}: give one finite number")
        for key in info.keys() & {"success", "is_success"}:
            self.success = dict(succeeded=bool(np.any(info[key])) or self.success.get("succeeded", False))
        return obs, reward, bool(terminated), bool(truncated), info | self.success

    def render(self) -> Any:
        in_own_context(getattr(self.unwrapped, "mujoco_renderer", None))
        return self.call(self.env.render)

    def close(self) -> None:
        in_own_context(getattr(self.unwrapped, "mujoco_renderer", None), free=True)
        super().close()

    def call(self, method: Callable[..., Any], *values: Any, **options: Any) -> Any:
        try:
            return without_tensors(method(*values, **options))
        except OSError as error:  # which would pass for a fault of the run directory, and lose its traceback
            raise RuntimeError("the environment failed") from error
        except (TypeError, ValueError) as error:  # Gymnasium's own wrappers meet the old API first
            if raised_by_libraries(error) and re.search("expected 5, got 4|argument '(seed|options)'", str(error)):
                raise UserError(f"{error}, so {OLD_API}") from None
            raise
