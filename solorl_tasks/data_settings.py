"""The environment that stored episodes came from, as the settings of a run that learns from them."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np

from common import UserError
from solorl_tasks.episodes import Dataset, EpisodeFile
from solorl_tasks.naming import dm_domain
from solorl_tasks.observations import RENDER
from solorl_tasks.opening import REGISTRARS, registered_env

NO_ENV = "none"
GUESSED_REPEAT = 2  # other tools' usual one for dm_control, whose files do not tell it
CONTROL_STEPS = 1000  # in an episode of dm_control
LONGEST_REPEAT = 10  # shorter episodes than this gives are taken for fragments
RGB_OR_RENDER = "rgb-or-render"  # what a file without obs_keys shows: an observation that is RGB, or else the rendering


def spaces_named(settings: dict[str, Any]) -> tuple[gym.Space, gym.Space]:
    """The observations and the actions of the environment that the settings name."""
    with registered_env(SimpleNamespace(**dict(env_kwargs="{}", max_episode_steps=0, seed=0) | settings)) as env:
        spaces = env.observation_space, env.action_space
    return spaces


def needs_clipping(files: list[EpisodeFile], settings: dict[str, Any]) -> bool:
    """Whether actions were stored before the environment clipped them. With other bounds, they may be in its units."""
    if settings["env_id"] == NO_ENV or not any(file.overshoots for file in files):
        return False
    _, space = spaces_named(settings)
    return isinstance(space, gym.spaces.Box) and bool((space.low == -1).all() and (space.high == 1).all())


def repeat_of(data: Dataset, env_id: str) -> int:
    """The one that the files note, or else, in dm_control, the one that the length of their episodes shows."""
    if "action_repeat" in data.about or not dm_domain(env_id):
        return data.about.get("action_repeat", 1)
    steps = 1
    for file in data.files:
        starts = np.flatnonzero(file.scalars("is_first").numpy())
        steps = max(steps, int(np.diff([0, *starts, file.rows]).max()) - 1)
    repeat, rest = divmod(CONTROL_STEPS, steps)
    return repeat if not rest and repeat <= LONGEST_REPEAT else GUESSED_REPEAT


def repeat_in(folder: str | None, env_id: str) -> int | None:
    """As `repeat_of`, for the data of an earlier run. None if that is no longer there."""
    try:
        return repeat_of(Dataset(Path(folder)), env_id) if folder else None
    except UserError:
        return None


def is_resumed(args: Any) -> bool:
    """A run that has begun goes on as it was, whatever a new one would be refused for."""
    return bool(args.run_dir) and Path(args.run_dir, "metrics.jsonl").exists()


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
    if dm_domain(env_id := (settings | flags)["env_id"]):
        settings["action_repeat"] = repeat_of(data, env_id)
    if data.about and settings.get("obs_keys", RGB_OR_RENDER) == RGB_OR_RENDER:
        settings["obs_keys"] = ""
        if data.has_frames and not data.vector_size:
            settings["sensors"] = ""
            if env_id != NO_ENV and not dm_domain(env_id):
                space, _ = spaces_named(settings | flags)
                settings["obs_keys"] = "" if space.dtype == np.uint8 and (space.shape or ())[2:] == (3,) else RENDER
    return settings
