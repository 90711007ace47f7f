"""The environment that stored episodes came from, as the settings of a run that learns from them."""

from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np

from solorl_tasks.episodes import Dataset
from solorl_tasks.naming import dm_domain
from solorl_tasks.observations import RENDER
from solorl_tasks.opening import REGISTRARS, registered_env

NO_ENV = "none"
GUESSED_REPEAT = 2  # other tools' usual one for dm_control, whose files do not tell it
RGB_OR_RENDER = "rgb-or-render"  # what a file without obs_keys shows: an observation that is RGB, or else the rendering


def observation_space(settings: dict[str, Any]) -> gym.Space:
    """That of the environment that the settings name."""
    with registered_env(SimpleNamespace(**dict(env_kwargs="{}", max_episode_steps=0, seed=0) | settings)) as env:
        space = env.observation_space
    return space


def settings_of_data(data: Dataset, flags: dict[str, Any]) -> dict[str, Any]:
    """Defaults under which an evaluation sees what the data shows. `flags` are the settings that were given."""
    # Other tools render in full.
    settings: dict[str, Any] = dict(render_size=data.obs_shape[1], cheap_render=False) if data.has_frames else {}
    settings |= data.about
    noted_id = settings.setdefault("env_id", NO_ENV)
    if noted_id.rpartition(":")[2] not in (NO_ENV, flags.get("env_id", noted_id).rpartition(":")[2]):
        settings |= dict(env_kwargs="{}", max_episode_steps=0)  # they were another environment's
    elif noted_id != NO_ENV and "env_id" in flags:  # the same one, perhaps with its module
        settings["env_id"] = flags["env_id"]
    is_known = noted_id in (NO_ENV, *gym.registry) or any(word in noted_id for word in REGISTRARS)
    if ":" in noted_id or not is_known:  # Gymnasium imports a module that an id names, which a file must not cause
        settings["env_id"] = NO_ENV
        if "env_id" not in flags:
            print(f"note: the data is from {noted_id}, which is used only if --env-id names it")
    if data.about and settings.get("obs_keys", RGB_OR_RENDER) == RGB_OR_RENDER:
        settings["obs_keys"] = ""
        env_id = (settings | flags)["env_id"]
        if data.has_frames and not data.vector_size:
            settings["sensors"] = ""
            if env_id != NO_ENV and not dm_domain(env_id):
                space = observation_space(settings | flags)
                settings["obs_keys"] = "" if space.dtype == np.uint8 and (space.shape or ())[2:] == (3,) else RENDER
    return settings
