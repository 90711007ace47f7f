"""Which parts of an observation dreamer.py sees, and in what order, so that they match stored episodes."""

from typing import Any

import gymnasium as gym

from common import UserError
from solorl_tasks.checked import Checked, layer_of
from solorl_tasks.naming import dm_domain
from solorl_tasks.observations import RENDER, is_image, parts_of, sees_camera
from solorl_tasks.opening import first_look


def listed(names: str) -> list[str]:
    return names.replace(",", " ").split()


def in_sensor_order(env: gym.Env) -> gym.Env:
    """dm_control's sensors keep their own order, as in ExORL's data. Gymnasium sorts them."""
    checked = layer_of(env, Checked)  # whose spaces a run records
    if isinstance(space := checked.observation_space, gym.spaces.Dict) and hasattr(env.unwrapped, "observation_spec"):
        keys = dict.fromkeys([*env.unwrapped.observation_spec(), *space.spaces])
        checked.observation_space = gym.spaces.Dict([(key, space[key]) for key in keys if key in space.spaces])
    return env


def observed_keys(space: gym.Space, args: Any) -> str:
    """--obs-keys, followed by --sensors. From pixels, the sensors are seen beside the usual frames."""
    sensors, keys, parts = listed(args.sensors), listed(args.obs_keys), parts_of(space)
    for sensor in sensors:
        if not any(f"{name}.".startswith(f"{sensor}.") for name in parts):
            raise UserError(f"the environment has no sensor {sensor!r}: give --sensors some of {', '.join(parts)}")
    if sensors and not keys and args.encoder_type == "pixel":
        keys = [name for name, (_, part) in parts.items() if is_image(part)] or [RENDER]
    return ",".join(keys + sensors)


def seen_defaults(args: Any) -> dict[str, Any]:
    """Pixels, if a camera is among what the agent would observe, and a frame with room for each camera."""
    if dm_domain(args.env_id):  # which is slow to open, and has no camera in its observation
        return dict(encoder_type="pixel") if RENDER in listed(args.obs_keys) else {}
    look = first_look(args)
    is_visual = sees_camera(look.space, args.obs_keys or args.sensors)
    return look.sizes(args, "image_size") | (dict(encoder_type="pixel") if is_visual else {})
